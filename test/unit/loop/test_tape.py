"""A CPU launches the kernels of a TinyJit, and repeated ones, from a loop in C."""
import os, subprocess, sys
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, GlobalCounters, Tensor, TinyJit, Variable
from tinygrad.engine.realize import runtime_cache
from tinygrad.runtime.ops_cpu import CPUProgram
from tinygrad.runtime.support import player
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.schedule.loop import plan
from test.scan_helpers import same, to_numpy, to_tensor, uniform

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="needs a CPU")

def layers(x, n=None): return ((x * 2).contiguous()[:n].sum(0).contiguous() + x).contiguous().relu().realize()

def captured(fn, *args):
  jit = TinyJit(fn)
  for _ in range(2): jit(*args)
  return jit

def counted(run):
  GlobalCounters.reset()
  return to_numpy(run()), GlobalCounters.kernel_count, GlobalCounters.global_ops, GlobalCounters.global_mem

def test_python_launches_nothing_and_the_counters_agree():
  jit = captured(layers, x := to_tensor(uniform(8, 4)).realize())
  with Context(JIT=2): want = counted(lambda: jit(x))
  with mock.patch.object(CPUProgram, "__call__", side_effect=AssertionError): np.testing.assert_equal(counted(lambda: jit(x)), want)

def test_new_inputs_and_variables():
  jit = TinyJit(layers)
  for n in 3, 8, 1, 5, 5:
    x = uniform(8, 4, seed=n)
    same(jit(to_tensor(x).realize(), Variable("n", 1, 8).bind(n)), np.maximum(2 * x[:n].sum(0) + x, 0))

def test_buffers_that_were_freed():
  jit = captured(layers, x := to_tensor(uniform(8, 4)).realize())
  want = to_numpy(jit(x))
  jit.captured.free_intermediates()
  others = [Tensor.full(size, 7.).contiguous().realize() for size in (4, 32, 32, 32)]
  same(jit(x), want)
  assert all((to_numpy(t) == 7).all() for t in others)

def test_an_unused_input_on_another_device():
  xs = to_tensor(uniform(8, 4)).realize(), Tensor([1.], device="PYTHON").realize()
  same(captured(lambda x, _: layers(x), *xs)(*xs), to_numpy(layers(xs[0])))

def test_it_keeps_its_kernels_alive():
  jit = captured(lambda x: (x * 1.2345).realize(), x := to_tensor(uniform(8)).realize())
  runtime_cache.clear()
  same(jit(x), uniform(8) * 1.2345)

def test_threads_share_many_steps_after_a_copy():
  w, h = np.roll(np.eye(512, dtype=np.float32), 1, 1), np.arange(512, dtype=np.float32)[None]
  with Context(NUM_CPU_THREADS=3), mock.patch.object(CPUProgram, "__call__", side_effect=AssertionError):
    last = Tensor.arange(5000).scan(lambda h, _: (h @ to_tensor(w) + 1, None), to_tensor(h))[0].realize()
  np.testing.assert_array_equal(to_numpy(last), np.roll(h, 5000) + 5000)

def test_its_atomics_need_no_library_on_arm(): assert ClangCompiler(["arm64", "apple-m1"]).compile(player._SOURCE).count(b"__aarch64_") == 0

def repeated_sums(x):
  def step(h, row): return row.scan(lambda total, v: (total + v, None), h)[0], h
  with mock.patch.object(plan, "fits_a_kernel", return_value=False), Context(SCACHE=0): return x.scan(step, 0.)[1].realize()

def test_nested_repeats():
  x = to_tensor(uniform(5, 3)).realize()
  with Context(JIT=2): want = counted(lambda: repeated_sums(x))
  np.testing.assert_equal(counted(lambda: repeated_sums(x)), want)
  same(to_tensor(want[0]), np.cumsum([0, *uniform(5, 3).sum(1)[:-1]]))

def test_the_call_after_an_interrupt_starts_afresh():
  jit = captured(repeated_sums, x := to_tensor(uniform(5, 3)).realize())
  want, (loop, _) = to_numpy(jit(x)), player._loop()
  def interrupted(state, leads):
    state.length -= 3
    loop(state, leads)
    raise KeyboardInterrupt
  with mock.patch.object(player, "_loop", return_value=(interrupted, None)), pytest.raises(KeyboardInterrupt): jit(x)
  same(jit(x), want)

def test_it_needs_no_helper():
  x = to_tensor(uniform(2**20)).realize()
  with Context(NUM_CPU_THREADS=4), mock.patch.object(player, "start_helper") as start:
    same(captured(lambda x: (x * 2).realize(), x)(x), uniform(2**20) * 2)
  assert start.call_count == 3

SHARED_STEPS = """
import os, signal, threading
from tinygrad import Tensor
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
w = Tensor.eye(1024).roll(1, 1).clone().realize()
def rolled(steps): return Tensor.arange(steps).scan(lambda h, _: (h @ w, None), Tensor.arange(1024.).clone()[None])[0][0, 0].item()
assert rolled(200) == 824
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(3)
try: rolled(10**8)
except KeyboardInterrupt: assert rolled(200) == 824 and threading.active_count() > 1
else: raise AssertionError
"""

@pytest.mark.skipif(sys.platform != "linux", reason="pins itself to a core")
def test_more_threads_than_cores_and_ctrl_c():
  subprocess.run([sys.executable, "-c", SHARED_STEPS], env=os.environ | {"NUM_CPU_THREADS": "8"}, check=True, timeout=120)
