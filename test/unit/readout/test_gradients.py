"""The gradient of a scan that is only read out recomputes the states."""
import numpy as np
import pytest
import torch
from tinygrad import Context, Device, Tensor, Variable
from test.loop_helpers import loop_kernels
from test.loop_schedules import kernel_schedules, scheduled
from test.scan_helpers import add, affine, compare, devices, gates, has_local, kernels, sectors_per_warp, segmented, uniform, work_items
from test.scan_models import READOUTS, SIZES, amax, attention, attention_inputs, bytes_written, large_attention, large_mamba
from test.scan_models import mamba, mamba_inputs, resumed, tensors, with_gradients
from test import scan_models

scan = Tensor.associative_scan
STATES = 2 * 21 * 8 * 16

def check(program, *arrays, states):
  # WebGPU's 8 buffers to a kernel are too few for some of these, which then store their states
  scan_models.check(program, *arrays, states=np.inf if Device.DEFAULT == "WEBGPU" else states, order=1)

@pytest.mark.parametrize("name", READOUTS)
def test_readouts(name): check(lambda *args: READOUTS[name](*attention(*args)), *attention_inputs(), states=STATES)

@pytest.mark.parametrize("n,keys,values", SIZES)
@pytest.mark.parametrize("reverse", [False, True])
def test_sizes(n, keys, values, reverse):
  check(resumed(reverse), *attention_inputs(n, keys, values), uniform(2, keys, values), states=2 * n * keys * values)

# these two store their states
def test_maximum(): compare(lambda scan, *xs: amax(attention(scan, *xs)[1], -1) * xs[0], *attention_inputs())
def test_exclusive(): compare(lambda *args: READOUTS["matmul"](*attention(*args, initial=(1, 0), exclusive=True)), *attention_inputs())

@pytest.mark.skipif(Device.DEFAULT == "WEBGPU", reason="has too few buffers to a kernel")
@pytest.mark.parametrize("schedule", kernel_schedules())
def test_tiles_that_overlap_and_split_every_axis(schedule):
  with scheduled(schedule): compare(lambda *args: READOUTS["sum over keys"](*attention(*args)).square(), *attention_inputs(35, 7, 10))

def test_a_readout_whose_gradient_needs_it():
  check(lambda *args: READOUTS["sum over keys"](*attention(*args)).square(), *attention_inputs(35, 70, 67), states=2 * 35 * 70 * 67)

def test_scalar_gate(): check(lambda *args: READOUTS["matmul"](*attention(*args)), *attention_inputs(gate=1), states=STATES)

@pytest.mark.parametrize("reverse", [False, True])
def test_sum(reverse):
  def program(scan, q, k, v): return (q[..., None] * scan(k[..., None] * v[..., None, :], add, 1, reverse)).sum(-2)
  check(program, *attention_inputs(150)[:3], states=2 * 150 * 8 * 16)

def test_resets():
  def program(scan, starts, q, k, v): return (q[..., None] * scan((starts, k[..., None] * v[..., None, :]), segmented, 1)[1]).sum(-2)
  check(program, uniform(2, 21, 1, 1) > .6, *attention_inputs()[:3], states=STATES)

def test_mamba(): check(mamba, *mamba_inputs(40, 43, 16), uniform(2, 43, 16), states=2 * 40 * 43 * 16)
def test_second_order(): compare(mamba, *mamba_inputs(19, 8, 4), order=2)

def test_two_layers():
  def program(scan, u, dt, *xs): return mamba(scan, hidden := mamba(scan, u, dt, *xs)[0].tanh(), dt * hidden * hidden, *xs)
  check(program, *mamba_inputs(20, 16, 8), states=2 * 20 * 16 * 8)

def test_two_layers_with_the_same_gates(): compare(lambda scan, u, *xs: mamba(scan, mamba(scan, u, *xs)[0], *xs), *mamba_inputs(20, 16, 8))

def test_next_segment_starts_from_the_last_step():
  def program(scan, q, *xs):
    state = attention(scan, q, *xs)[1][:, -1]
    return READOUTS["matmul"](*attention(scan, q, *xs, initial=(1, state)))
  compare(program, *attention_inputs())

@pytest.mark.parametrize("length", [1, 14, 40])
def test_variable_length(length):
  xs = tensors(mamba_inputs(40, 16, 8))
  def results(n):
    y, last = mamba(scan, *[x if x.ndim == 2 else x[:, :n] for x in xs])
    return (loss:=y.square().sum() + last.sum()), *loss.gradient(*xs)
  got, want = results(Variable("n", 1, 40).bind(length)), results(length)
  Tensor.realize(*got, *want)
  for a, b in zip(got, want): np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=1e-3, atol=1e-4)

def test_sharded_batch():
  compare(mamba, *mamba_inputs(20, 16, 8), place=lambda t: t.shard(devices(2), None if t.ndim == 2 or t.shape[0] != 2 else 0))

def test_few_buffers_to_a_kernel():
  with Context(MAX_KERNEL_BUFFERS=8):
    xs = tensors(mamba_inputs(20, 16, 8))
    assert max(len(call.src[1:]) for call in kernels(*with_gradients(mamba(scan, *xs)[0], xs))) <= 8
    compare(lambda *args: mamba(*args)[0], *mamba_inputs(20, 16, 8))

@pytest.mark.skipif(Device.DEFAULT == "WEBGPU", reason="has too few buffers to a kernel")
@pytest.mark.parametrize("model", [large_attention, large_mamba])
@pytest.mark.parametrize("n", [1024, 2**15 + 1])
def test_memory(model, n):
  xs, y, states = model(n)
  assert bytes_written(*with_gradients(y, xs)) < .5 * states

@pytest.mark.skipif(not has_local() or Device.DEFAULT == "WEBGPU", reason="needs local memory, and more buffers to a kernel than WebGPU has")
@pytest.mark.parametrize("heads,n,keys,values", [(1, 2**16, 64, 64), (8, 4099, 128, 32), (4, 8192, 48, 200), (512, 256, 32, 32)])
@pytest.mark.parametrize("seeded", [False, True])
def test_items_are_many_and_touch_neighbours(heads, n, keys, values, seeded):
  xs = [Tensor.empty(heads, n, size) for size in (keys, keys, values, keys)]
  y = READOUTS["sum over keys"](*attention(scan, *xs))
  results = [y, *y.gradient(*xs, gradient=Tensor.empty(y.shape))] if seeded else with_gradients(y, xs)
  calls = loop_kernels(*results)
  assert len(calls) >= 2
  for call in calls: assert work_items(call) >= 2**13 and sectors_per_warp(call, least=heads * n * min(keys, values)) <= 8

def test_several_selects_that_are_the_same_for_a_whole_tile():
  def program(scan, a, k, v):
    h = scan((a.expand(8, 5, 16, 16), k * v), affine, 1, True)[1]
    delayed = h.pad((None, (2, 0), None, None)) if isinstance(h, Tensor) else torch.nn.functional.pad(h, (0, 0, 0, 0, 2, 0))
    return ((h - delayed[:, :5]) * h)[:, 0]
  compare(program, gates(1, 5, 1, 16), uniform(8, 5, 16, 1), uniform(8, 5, 1, 16))
