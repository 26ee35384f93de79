"""What the schedule of a Tensor.scan holds. It runs nothing, so it also serves back ends that only compile: DEV=NULL:CUDA:sm_90, say."""
import pytest
from tinygrad import Context, Device, Tensor
from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import AxisType, Ops
from test.loop_helpers import forward_algorithm, loop_kernels, rnn
from test.loop_schedules import scheduled
from test.scan_helpers import has_local, kernels, op_count, programs, work_items

empty, scan = Tensor.empty, Tensor.scan
on_cpu, on_gpu = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="needs a CPU"), pytest.mark.skipif(not has_local(), reason="needs local memory")

def nodes(call, op): return [u for u in call.src[0].toposort() if u.op is op]

@pytest.mark.parametrize("batch", [1, 8, 32, 1009])
def test_any_batch_is_one_kernel(batch): assert len(programs(*forward_algorithm(scan, empty(256, batch, 8), empty(batch, 8), empty(8, 8)))) == 1

def test_gradient_is_one_more_kernel():
  xs = empty(99, 4, 16), empty(4, 16), empty(16, 16)
  y = rnn(scan, *xs)[1]
  assert len(loop_kernels(y, *y.gradient(*xs, gradient=empty(y.shape)))) == 2

def test_elementwise_ops_before_and_after_run_in_the_kernel():
  assert len(kernels((rnn(scan, empty(99, 4, 16).exp(), empty(4, 16), empty(16, 16))[1] * empty(99, 1, 16)).relu())) == 1

def test_unused_leaves_are_not_computed():
  (total, _), _ = scan((empty(9, 4), empty(9, 4).sum(1)), lambda c, x: ((c[0] + x[0], c[1] * x[1]), c[0]), (empty(4), 1.))
  (call,) = kernels(total)
  assert len(call.src[1:]) == 3

def test_a_lookup_is_a_load():
  def ops(rows, ids): return op_count(ids.scan(lambda h, i, table=empty(rows, 8): (h * table[i], None), empty(4, 8))[0])
  assert ops(10**5, empty(99, 4, dtype="int32")) < 2 * ops(100, empty(99, 4, dtype="int32"))

def test_a_step_that_is_no_kernel_compiles_once_at_any_length():
  def step(h, x): return scan(x, lambda g, v: (g * v, None), h)[0], h
  def distinct(n): return len({call.src[0] for call in programs(empty(n, 4, 8).scan(step, empty(8))[1])})
  assert distinct(3) == distinct(300)

@on_cpu
def test_lanes_go_to_threads():
  with Context(NUM_CPU_THREADS=4): (call,) = kernels(rnn(scan, empty(256, 64, 32), empty(64, 32), empty(32, 32))[1])
  assert [r.vmax + 1 for r in nodes(call, Ops.RANGE) if r.arg[-1] is AxisType.THREAD] == [4]

@on_cpu
def test_a_large_state_is_not_on_the_stack():
  (call,) = kernels(rnn(scan, empty(3, 1, 4096), empty(1, 4096), empty(4096, 4096).T)[0])
  assert sum(u.nbytes() for u in nodes(call, Ops.BUFFER) if u.addrspace is AddrSpace.REG) <= 2**18

@on_gpu
@pytest.mark.parametrize("lanes,size,items", [(2**14, 4, 2**14), (2**12, 32, 2**15)], ids=["an item each", "a workgroup for 32"])
def test_lanes_go_to_work_items(lanes, size, items):
  (call,) = kernels(rnn(scan, empty(9, lanes, size), empty(lanes, size), empty(size, size))[1])
  assert work_items(call) == items and bool(nodes(call, Ops.BARRIER)) == (size == 32)

@on_gpu
def test_a_state_beyond_local_memory_repeats_kernels():
  assert not loop_kernels(empty(3, 2**17).scan(lambda h, x: (h + x.sum() * h.sum(), None), empty(2**17))[0])

def test_a_repeated_step_stores_a_reduce_that_it_broadcasts():
  def step(h, x): return h * x, (h * (h * (h * h).max(0)).mean(0)).mean(1)
  with scheduled("repeated"): ops = op_count(empty(5, 64).scan(step, empty(48, 64))[1])
  assert ops < 5 * 50 * 48 * 64

def test_a_repeated_step_keeps_to_the_argument_slots():
  with scheduled("repeated"), Context(MAX_KERNEL_BUFFERS=4):
    calls = kernels(Tensor.scan([empty(3, 8) for _ in range(6)], lambda h, xs: (h.usum(*xs), None), empty(8))[0])
  assert max(len(call.src[1:]) for call in calls) <= 4
