"""The CPU device runs a kernel's THREAD launches concurrently, if they are independent."""
import collections, os, subprocess, sys, threading, time
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, UOp, dtypes
from tinygrad.codegen.independence import mark_independent
from tinygrad.runtime import ops_cpu
from tinygrad.runtime.support import threads
from tinygrad.uop.ops import AxisType, KernelInfo, Ops

def idents(count, concurrently, meet=1):
  """Which thread ran each launch. A launch waits until `meet` of them are running."""
  ran, barrier = {}, threading.Barrier(meet, timeout=30)
  def run(tid):
    barrier.wait()
    assert tid not in ran
    ran[tid] = threading.get_ident()
  threads.launch(run, count, concurrently)
  assert sorted(ran) == list(range(count))
  return set(ran.values())

def test_launches_overlap():
  with Context(NUM_CPU_THREADS=3): assert len(idents(6, True, meet=3)) == 3

@pytest.mark.parametrize("cores,concurrently", [(1, True), (4, False)])
def test_stays_on_the_calling_thread(cores, concurrently):
  with Context(NUM_CPU_THREADS=cores): assert idents(64, concurrently) == {threading.get_ident()}

@pytest.mark.parametrize("seconds,worth_it", [(50e-6, False), (1e-3, True)])
def test_short_kernels_wake_no_thread_next_time(seconds, worth_it):
  with mock.patch.object(threads, "time", mock.Mock(perf_counter=iter([0, seconds]).__next__)):
    assert threads.launch(lambda _: None, 2, False) is worth_it

@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_no_launch_outlives_its_call(error):
  running, finished, caller = threading.Event(), [], threading.get_ident()
  def run(tid):
    if threading.get_ident() == caller:
      assert running.wait(30)
      raise error
    running.set()
    time.sleep(.05)
    finished.append(tid)
  with Context(NUM_CPU_THREADS=2), pytest.raises(error): threads.launch(run, 1000, True)
  count = len(finished)
  time.sleep(.15)
  assert 0 < count == len(finished) < 999

def test_interrupt_while_waiting_still_waits():
  busy = mock.MagicMock(**{"__enter__.side_effect": [KeyboardInterrupt, KeyboardInterrupt, None], "__exit__.return_value": False})
  with pytest.raises(KeyboardInterrupt): threads._join(collections.deque(), [busy])
  assert busy.__enter__.call_count == 3

def test_error_in_a_helper_is_raised():
  barrier, caller = threading.Barrier(2, timeout=30), threading.get_ident()
  def run(_):
    barrier.wait()
    if threading.get_ident() != caller: raise ValueError("in a helper")
  with Context(NUM_CPU_THREADS=2), pytest.raises(ValueError, match="in a helper"): threads.launch(run, 2, True)

@pytest.mark.skipif(not Device.default.renderer.has_threads, reason="needs CPU threads")
class TestIndependence:
  a = np.arange(2**21, dtype=np.int32).reshape(-1, 1024)

  def overlaps(self, *outs):
    """Whether the last kernel, which must have several launches, lets them overlap."""
    def launch(*args): return threads.launch(*args) or True
    with Context(NUM_CPU_THREADS=2), mock.patch.object(ops_cpu, "launch", side_effect=launch) as spy: Tensor.realize(*outs)
    _, count, overlap = spy.call_args.args
    assert count > 1
    return overlap

  @pytest.mark.parametrize("program", [lambda x: x + 1, lambda x: x.assign(x * 2), lambda x: x.T.contiguous(), lambda x: x[:1024] @ x[1024:],
                                       lambda x: x.sum(1), lambda x: x - x[-1]])
  def test_independent_launches_overlap(self, program): assert self.overlaps(program(Tensor(self.a.copy()).realize()))

  def test_subtract_own_row(self):
    x = Tensor(self.a.copy()).realize()
    x -= x[-1]
    assert not self.overlaps(x)
    np.testing.assert_array_equal(x.numpy(), self.a - self.a[-1])

  def test_shift_in_place(self):
    x, row = Tensor(self.a.copy()).realize(), Tensor(self.a[:1].copy()).realize()
    assert not self.overlaps(x.assign(x[1:].cat(row)))
    np.testing.assert_array_equal(x.numpy(), np.roll(self.a, -1, 0))

  def test_views_of_one_buffer(self):
    def kernel(out, x):
      i = UOp.range(out.shape[0], 0)
      return out[i].store(x[i]).end(i).sink(arg=KernelInfo())
    x = Tensor(self.a.flatten()).realize()
    front, back = x[:-1024].contiguous(), x[1024:].contiguous()
    assert not self.overlaps(front.custom_kernel(back, fxn=kernel)[0])
    np.testing.assert_array_equal(x.numpy()[:-1024], self.a.flatten()[1024:])

  @pytest.mark.parametrize("index,independent", [
    (lambda t, i, j: t * 64 + i * 8 + j, True), (lambda t, i, j: i * 16 + t * 8 + j, True),
    (lambda t, i, j: t * 32 + i * 8 + j, False), (lambda t, i, j: i * 15 + t * 8 + j, False), (lambda t, i, j: i * 8 + j + t // 2, False)])
  def test_proof(self, index, independent):
    t, i, j = UOp.range(2, 0, AxisType.THREAD), UOp.range(8, 1), UOp.range(8, 2)
    sink = UOp.placeholder((256,), dtypes.int, 0).index(index(t, i, j)).store(1).end(t, i, j).sink(arg=KernelInfo())
    assert mark_independent(sink, promised=False).arg.independent is independent
    assert not mark_independent(sink.replace(src=(*sink.src, UOp(Ops.CUSTOM, arg="f();"))), promised=False).arg.independent

  @pytest.mark.parametrize("accumulate", [False, True])
  def test_store_at_an_index_from_the_data(self, accumulate):
    def kernel(out, ids):
      slot = ids[i := UOp.range(ids.shape[0], 0)].cast(i.dtype) % 7
      return out[slot].store(out[slot] + 1 if accumulate else i.cast(dtypes.int)).end(i).sink(arg=KernelInfo())
    ids, out = np.arange(2**21, dtype=np.int32), Tensor.zeros(7, dtype=dtypes.int).realize()
    out = out.custom_kernel(Tensor(ids).realize(), fxn=kernel)[0]
    assert not self.overlaps(out)
    np.testing.assert_array_equal(out.numpy(), np.bincount(ids % 7) if accumulate else [ids[ids % 7 == slot][-1] for slot in range(7)])

def python(code, **env):
  prelude = """
import atexit, os, threading
from tinygrad import Tensor
def total(): return (Tensor.ones(2**20) + 1).contiguous().sum().item()
"""
  env = {**os.environ, "DEV": "CPU", "NUM_CPU_THREADS": "2", "PARALLEL": "0", **env}
  return subprocess.run([sys.executable, "-c", prelude + code], env=env, capture_output=True, text=True, timeout=120, check=True).stdout.split()

@pytest.mark.parametrize("env,count", [({}, "2"), ({"THREADS": "0"}, "1"), ({"NUM_CPU_THREADS": "1"}, "1")])
def test_flags(env, count): assert python("print(total(), threading.active_count())", **env) == ["2097152.0", count]

def test_interpreter_exit(): assert python("total(); atexit.register(lambda: print(total()))") == ["2097152.0"]

@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_child_gets_its_own_threads():
  code = """
from tinygrad.runtime.support.threads import launch
total()
if os.fork() == 0:
  barrier = threading.Barrier(2, timeout=30)
  launch(lambda _: barrier.wait(), 2, True)
  print(total(), flush=True)
  os._exit(0)
print(os.wait()[1], total())"""
  assert python(code) == ["2097152.0", "0", "2097152.0"]

@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_no_thread_is_left_at_a_fork():
  code = """
total()
os.register_at_fork(after_in_parent=lambda: print(threading.active_count()))
if os.fork() == 0: os._exit(0)
print(total())"""
  assert python(code) == ["1", "2097152.0"]

def test_each_launch_runs_once_among_many_threads():
  ran = []
  with Context(NUM_CPU_THREADS=8):
    for _ in range(200): threads.launch(ran.append, 1000, True)
  assert collections.Counter(ran) == dict.fromkeys(range(1000), 200)
