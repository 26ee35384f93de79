"""Kernels keep to a small stack, to a device's argument slots and to its local memory. Only the first test runs one."""
import subprocess, sys
from unittest import mock
import pytest
from tinygrad import Context, Device, Tensor, Variable
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import round_up
from tinygrad.uop.ops import Ops
from test.loop_helpers import delta_rule, loop_kernels
from test.scan_helpers import add, has_local, kernels, scan_kernels, programs
from test.scan_models import large_attention, large_mamba, with_gradients

empty = Tensor.empty
on_cpu, on_gpu = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="needs a CPU"), pytest.mark.skipif(not has_local(), reason="needs local memory")

def array_bytes(call, space): return sum(round_up(u.nbytes(), 16) for u in call.src[0].toposort() if u.op is Ops.BUFFER and u.addrspace is space)

@on_cpu
def test_threads_with_a_small_stack():
  code = """
import threading
from tinygrad import Tensor, TinyJit
@TinyJit
def gradient(q, k, v, g):
  S = Tensor.associative_scan((g[..., None], k[..., None] * v[..., None, :]), lambda l, r: (l[0] * r[0], r[0] * l[1] + r[1]), 1)[1]
  return (q[..., None] * S).sum(-2).gradient(q, k, v, g, gradient=v)
xs = [Tensor.ones(4, 128, 64).realize() for _ in range(4)]
threading.stack_size(128 * 1024)
for _ in range(2): grads = gradient(*xs)
(thread := threading.Thread(target=gradient, args=xs)).start()
thread.join()
print(grads[0][0, -1, 0].item())"""
  done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, check=True)
  assert float(done.stdout) == 64 * 128 and "Traceback" not in done.stderr

def readout(model): return with_gradients(*model(256)[1::-1])
LARGE = {
  "attention": lambda: readout(large_attention),
  "mamba": lambda: readout(large_mamba),
  "delta rule": lambda: delta_rule(Tensor.scan, *[empty(2, 9, 256) for _ in "qkv"], empty(2, 256, 256)),
  "many leaves": lambda: Tensor.associative_scan([empty(99, 2**14, dtype="int64") for _ in range(12)], lambda l, r: [*map(add, l, r)]),
}

@on_cpu
@pytest.mark.parametrize("name", LARGE)
def test_arrays_take_half_of_a_small_stack(name):
  calls = scan_kernels(*LARGE[name]())
  assert calls and max(array_bytes(call, AddrSpace.REG) for call in calls) <= 68 * 2**10

@pytest.mark.skipif(Device.DEFAULT == "WEBGPU", reason="passes a Variable as a uniform")
@pytest.mark.parametrize("scan", [lambda x: x.cumsum(0), lambda x: x.cummax(0)[0].sum(1), lambda x: x.scan(lambda h, x: (h * x, h), empty(16))[1]])
@pytest.mark.parametrize("count", [5, 6, 7])
def test_a_variable_takes_an_argument_slot(scan, count):
  n = Variable("n", 1, 9999).bind(9)
  with Context(MAX_KERNEL_BUFFERS=8): calls = kernels(scan(sum(empty(9999, 16)[:n] for _ in range(count))).contiguous())
  assert max(len(call.src[1:]) + len(call.src[0].variables()) for call in calls) <= 8

def normalized(size): return empty(3, size).scan(lambda h, x: ((h - h.mean()) * h.max() + x, None), empty(size))[0]

@on_gpu
@pytest.mark.parametrize("spare", [0, 2, 3, 5, 8, 16])
def test_local_arrays_are_padded(spare):
  with mock.patch.object(Device.default.renderer, "shared_max", 4096), Context(SCACHE=0): calls = loop_kernels(normalized(1024 - spare))
  assert all(array_bytes(call, AddrSpace.LOCAL) <= 4096 for call in calls) and (calls or spare < 16)

@pytest.mark.skipif(type(Device.default.renderer).__name__ != "WGSLRenderer", reason="needs WGSL")
def test_webgpu_has_16_kb():
  assert loop_kernels(normalized(4000)) and not loop_kernels(normalized(4200))
  assert max(array_bytes(call, AddrSpace.LOCAL) for call in scan_kernels(empty(16, 256, 128, 128).cumsum(1).sum(-1))) <= 2**14

@on_gpu
@pytest.mark.parametrize("program", [lambda: [empty(300, 64, 64).cumsum(0).sum(1)], LARGE["mamba"]], ids=["cumsum", "mamba"])
def test_arrays_that_are_indexed_at_run_time_build(program):
  assert any("steps" in call.src[0].src[0].arg.name for call in programs(*program()))
