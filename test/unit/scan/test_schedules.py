"""Tiles of lanes on threads, and chunks of a long axis."""
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, UOp, Variable
from tinygrad.engine.realize import estimate_uop
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.uop.ops import Ops
from test.scan_helpers import add, affine, compare, gates, h, kernels, scan_kernels, programs, same, uniform

scan, empty = Tensor.associative_scan, Tensor.empty

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

def test_unused_leaf_is_not_computed():
  a, b = empty(1000, 2**14), empty(1000, 2**14)
  one, both = programs(h(a, b))[0], programs(*scan((a, b), affine))[0]
  assert (len(one.src[0].arg.outs), len(both.src[0].arg.outs)) == (1, 2)
  assert estimate_uop(one).ops < estimate_uop(both).ops

@pytest.mark.skipif(not Device.default.renderer.has_threads, reason="needs threads")
def test_threads_follow_the_setting():
  def threads(count):
    with Context(NUM_CPU_THREADS=count): return programs(h(empty(1000, 2**12), empty(1000, 2**12)))[0].src[0].arg.global_size[0]
  assert [threads(count) for count in (4, 1, 2)] == [4, 1, 2]

@pytest.mark.parametrize("lanes,threads,count", [(1, 2, 3), (3, 2, 1), (3, 8, 3)])
def test_a_heavy_step_is_chunked_for_one_lane_or_idle_threads(lanes, threads, count):
  def fn(l, r): return affine(l[:2], r[:2]) + affine(l[2:], r[2:])
  n = Variable("n", 1, 2**20).bind(9)  # a fixed length may run in SIMD registers, which have a rule of their own
  with Context(NUM_CPU_THREADS=threads): assert len(scan_kernels(*scan([empty(lanes, 2**20)[:, :n] for _ in range(4)], fn, 1))) == count

@pytest.mark.parametrize("inner,count", [(1, 3), (2, 1)])
def test_a_light_step_is_chunked_only_if_no_lanes_hide_its_latency(inner, count):
  n = Variable("n", 1, 2**20).bind(9)
  with Context(NUM_CPU_THREADS=2): assert len(scan_kernels(empty(2**20, inner)[:n].associative_scan(lambda a, b: a * b))) == count

def test_low_limit():
  def program(scan, a, b, c): return scan((a * c, b + c), affine)
  def most_buffers(): return max(len(k.src) - 1 for k in kernels(*program(Tensor.associative_scan, empty(5), empty(5), empty(5))))
  assert most_buffers() == 5
  with Context(MAX_KERNEL_BUFFERS=4):
    assert most_buffers() == 4
    compare(program, gates(5), uniform(5), gates(5))

def test_more_leaves_than_arguments():
  xs = [uniform(3, seed=i) for i in range(40)]
  compare(lambda scan, *xs: scan(xs, lambda l, r: tuple(a + b for a, b in zip(l, r))), *xs, order=0)

def test_producer_of_many_buffers():
  xs = [Tensor.full((1000,), i).realize() for i in range(70)]
  same(sum(xs).associative_scan(add), np.arange(1, 1001) * sum(range(70)))

def test_chain_is_rebuilt_once():
  def rebuilds(count):
    x = empty(8, 600)
    for _ in range(count): x = x.associative_scan(add, 1).flip(1)
    with Context(SCACHE=0), mock.patch.object(UOp, "replace", autospec=True, side_effect=UOp.replace) as spy: kernels(x)
    return spy.call_count
  assert rebuilds(40) < 11 * rebuilds(4)

def test_frames_are_small_where_there_are_no_stack_probes():
  with mock.patch.object(Machine, "small_stack", True), Context(SCACHE=0): (call,) = scan_kernels(*scan((empty(99, 2**12),) * 2, affine))
  assert sum(u.max_numel() * u.element_size() for u in call.src[0].toposort() if u.op is Ops.BUFFER) <= 2048

# a shape on each side of each rule that picks a plan
@pytest.mark.parametrize("shape", [(2, 300, 7), (2, 300, 8), (1, 10922, 48), (1, 10923, 48), (1, 10923, 49), (3, 25000, 7), (4, 25000, 7),
                                   (5, 70, 1025)])
def test_affine_around_thresholds(shape): compare(lambda scan, a, b: scan((a, b), affine, 1, True)[1], gates(*shape), uniform(*shape))

def test_same_bits_every_run():
  a, b = Tensor(gates(2**19)).realize(), Tensor(uniform(2**19)).realize()
  assert len({Tensor.associative_scan((a, b), affine)[1].numpy().tobytes() for _ in range(3)}) == 1
