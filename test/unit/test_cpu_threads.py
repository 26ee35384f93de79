"""The CPU device runs a kernel's THREAD launches concurrently."""
import os, subprocess, sys, threading
from unittest import mock
import pytest
from tinygrad import Context
from tinygrad.runtime.support import threads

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
