"""Builds the GPU kernels without running them, so it also serves back ends that only compile or render: DEV=NULL:WGSL, say."""
import pytest
from tinygrad import Context, Device, Tensor, Variable
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import prod
from tinygrad.uop.ops import Ops
from test.scan_helpers import add, affine, has_local, kernels, matmul, programs, sectors_per_warp
from test import scan_helpers

pytestmark = pytest.mark.skipif(not has_local(), reason="needs local memory")
empty = Tensor.empty

def work_items(prg): return prod(prg.arg.global_size) * prod(prg.arg.local_size)
def has_barrier(prg): return any(u.op is Ops.BARRIER for u in prg.src[1].src)
def global_traffic(prg):
  """Bytes that all work items load from and store to global memory, counting every access."""
  trips, total = [work_items(prg)], 0
  for u in prg.src[1].src:
    if u.op is Ops.RANGE: trips.append(trips[-1] * (u.vmax + 1))
    if u.op is Ops.END: trips.pop()
    if u.op in (Ops.LOAD, Ops.STORE) and u.src[0].addrspace is AddrSpace.GLOBAL: total += trips[-1] * u.src[0].max_numel() * 4
  return total

def test_few_lanes_use_workgroups():
  n = 2**24
  first, middle, last = (c.src[0] for c in programs(empty(n).associative_scan(add)))
  assert all(work_items(prg) >= 2**14 and has_barrier(prg) for prg in (first, last))
  assert 3 * n * 4 <= sum(map(global_traffic, (first, middle, last))) <= 3.1 * n * 4

def test_many_lanes_take_a_work_item_each():
  (call,) = programs(Tensor.associative_scan((empty(100, 2**15), empty(100, 2**15)), affine)[1])
  assert work_items(call.src[0]) == 2**15 and not has_barrier(call.src[0])

@pytest.mark.parametrize("before,after", [(1, 1), (7, 1), (2**14, 1), (2**19, 1), (1, 2), (300, 3), (1, 17), (2**12, 31), (1, 32), (9, 100),
                                          (1, 2**15)])
@pytest.mark.parametrize("fn,reverse", [(add, False), (Tensor.maximum, True)])
def test_items_are_many_and_touch_neighbours(before, after, fn, reverse):
  x = empty(before, 2**22 // (before * after) + 1, after)
  calls = kernels(x.associative_scan(fn, 1, reverse))
  # the middle one of three scans the totals
  for call in calls[0], calls[-1]: assert scan_helpers.work_items(call) >= 2**14 and sectors_per_warp(call, least=x.numel(), together=True) <= 8

@pytest.mark.parametrize("fn", [Tensor.maximum, Tensor.logaddexp])
def test_forward_and_backward_build(fn):
  y = (x := empty(2**20)).associative_scan(fn)
  assert len(programs(y, *y.gradient(x, gradient=empty(2**20)))) <= 7

def test_variable_length_builds():
  assert len(programs(empty(2**20)[:Variable("n", 1, 2**20).bind(9)].associative_scan(add))) == 3

def test_any_number_of_lanes_fits_the_grid():
  (call,) = programs(empty(3000, 3000, 5).associative_scan(add, 2))
  assert max(call.src[0].arg.global_size) <= 65535 and work_items(call.src[0]) >= 3000**2

def test_tree_builds(): assert len(programs(empty(4, 200, 200).associative_scan(matmul))) > 1

def test_no_kernel_passes_the_buffer_limit():
  with Context(MAX_KERNEL_BUFFERS=8): calls = programs(*Tensor.associative_scan([empty(2) for _ in range(5)], lambda l, r: [*map(add, l, r)]))
  assert max(len(c.src) - 1 for c in calls) <= 8

def accesses(y):
  (call,) = programs(y)
  return [u for u in call.src[0].src[1].src if u.op in (Ops.LOAD, Ops.STORE) and u.src[0].addrspace is AddrSpace.GLOBAL]

@pytest.mark.skipif(not Device.default.renderer.supports_float4, reason="has no vectors")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [4096, 1000])
def test_a_run_is_one_vector(length, reverse):
  assert [u.src[0].max_numel() for u in accesses(empty(600, length).associative_scan(add, 1, reverse))] == [4, 4]

@pytest.mark.skipif(Device.DEFAULT in ("CL", "WEBGPU") or not Device.default.renderer.supports_float4, reason="has no views, or no vectors")
@pytest.mark.parametrize("offset,width", [(4, 4), (1, 1), (2, 1)])
def test_only_an_aligned_view_is_read_in_vectors(offset, width):
  view = empty(2**20 + 8).realize()[offset:offset + 2**20].contiguous().realize()
  assert {u.src[0].max_numel() for u in accesses(view.reshape(1024, 1024).cumsum(1))} == {width}

def test_a_lane_is_loaded_ahead_of_its_stores():
  assert [u.op for u in accesses(Tensor.associative_scan((empty(96, 2**15), empty(96, 2**15)), affine)[1])] == [Ops.LOAD] * 16 + [Ops.STORE] * 8

@pytest.mark.skipif(Device.DEFAULT != "NULL" or not Device.default.renderer.supports_float4, reason="needs a pointer that is never read")
@pytest.mark.parametrize("pointer,width", [(4096, 4), (4100, 1)])
def test_only_an_aligned_pointer_is_read_in_vectors(pointer, width):
  assert {u.src[0].max_numel() for u in accesses(Tensor.from_blob(pointer, (1024, 1024), dtype="float32").cumsum(1))} == {width}
