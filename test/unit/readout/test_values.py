"""Reduces and last steps are computed in a scan's kernel."""
import math
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, TinyJit, dtypes
from tinygrad.schedule.loop import plan
from tinygrad.uop.ops import Ops
from test.loop_schedules import kernel_schedules, scheduled
from test.scan_helpers import add, affine, compare, gates, has_local, ints, kernels, mul, same, sectors_per_warp, supports, uniform, where
from test.scan_helpers import work_items
from test.scan_models import READOUTS, SIZES, amax, attention, attention_inputs, bytes_written, check, large_attention, large_mamba, largest_buffer
from test.scan_models import mamba, mamba_inputs, resumed, tensors

scan, empty = Tensor.associative_scan, Tensor.empty
STATES = 2 * 21 * 8 * 16

@pytest.mark.parametrize("name", READOUTS)
def test_readouts(name): check(lambda *args: READOUTS[name](*attention(*args)), *attention_inputs(), states=STATES, order=0)

def test_maximum(): check(lambda scan, *xs: amax(attention(scan, *xs)[1], -1) * xs[0], *attention_inputs(), states=STATES, order=0)

@pytest.mark.parametrize("n,keys,values", SIZES)
@pytest.mark.parametrize("reverse", [False, True])
def test_sizes(n, keys, values, reverse):
  check(resumed(reverse), *attention_inputs(n, keys, values), uniform(2, keys, values), states=2 * n * keys * values, order=0)

@pytest.mark.parametrize("fn,shape", [(add, (600, 16)), (add, (2**14, 24)), (mul, (600, 64)), (mul, (16, 600)), (mul, (2**14, 24))])
def test_gradient_of_a_maximum_that_was_realized_first(fn, shape):
  x, axis = Tensor(uniform(*shape, low=.99, high=1.01)).realize(), int(shape[1] in (24, 600))
  y = scan(x, fn, axis).max(1 - axis)
  gradient = y.sum().gradient(x)[0]
  y.realize()
  assert np.isfinite(gradient.numpy()).all()

def test_integers_are_divided_only_by_states_that_are_used():
  counts = scan(Tensor.ones(595, 8, dtype=dtypes.int).realize(), add)
  assert (1000 // (596 - counts)).sum(0).tolist() == [sum(1000 // n for n in range(1, 596))] * 8
  assert (1000 // (4768 - counts.sum(1))).sum().item() == sum(1000 // (8 * n) for n in range(1, 596))
  assert (1000 // (counts - 1)[-1:]).pad(((594, 0), (0, 0))).sum(0).tolist() == [1] * 8

@pytest.mark.parametrize("lane", [0, 9])
@pytest.mark.skipif(has_local(), reason="a GPU stores these states, and its MAX drops a NaN")
def test_a_maximum_keeps_a_nan(lane):
  x = gates(600, 64)
  x[5, lane] = np.nan
  np.testing.assert_array_equal(scan(Tensor(x), mul).max(-1).isnan().numpy(), np.arange(600) >= 5)

def test_a_long_odd_axis_is_reduced():
  np.testing.assert_array_equal(scan(Tensor(x := ints(40, 4001)), Tensor.maximum).sum(1).numpy(), np.maximum.accumulate(x).sum(1))

@pytest.mark.parametrize("name", READOUTS)
@pytest.mark.parametrize("schedule", kernel_schedules()[::2 - has_local()])
def test_tiles_that_overlap_and_split_every_axis(name, schedule):
  with scheduled(schedule): compare(lambda *args: READOUTS[name](*attention(*args)), *attention_inputs(), order=0)

def test_same_bits_every_run():
  xs = tensors(mamba_inputs(64, 300, 16))
  assert len({mamba(scan, *xs)[0].sum(-1).numpy().tobytes() for _ in range(3)}) == 1

def test_exclusive():
  check(lambda *args: READOUTS["matmul"](*attention(*args, initial=(1, 0), exclusive=True)), *attention_inputs(), states=STATES, order=0)

def test_a_readout_that_needs_another():
  def program(*args): return ((S := attention(*args)[1]) * S.sum(-1, keepdim=True)).sum(-2)
  check(program, *attention_inputs(), states=STATES, order=0)

def test_leaves_of_three_sizes():
  def combine(l, r):
    peak = where(l[0] < r[0], r[0], l[0])
    old, new = (l[0] - peak).exp(), (r[0] - peak).exp()
    return peak, old * l[1] + new * r[1], old * l[2] + new * r[2]
  def program(scan, w, k, v):
    _, total, S = scan((w, k, k * v), combine, 1)
    return S.sum(-2) / total.sum(-2)
  check(program, uniform(2, 21, 1, 1), uniform(2, 21, 8, 1, low=.5), uniform(2, 21, 1, 16), states=STATES, order=0)

@pytest.mark.parametrize("shape,axis,over", [((21, 5, 16), 0, 2), ((21, 5, 16), 0, 1), ((3, 9, 21), 2, 1), ((11, 300), 1, 0)])
def test_inputs_as_large_as_the_states(shape, axis, over):
  compare(lambda scan, a, b: scan((a, b), affine, axis)[1].sum(over), gates(*shape), uniform(*shape))

@pytest.mark.parametrize("name,readout", {
  "another lane": lambda S: (S * S.transpose(-1, -2)).sum(-1), "another step": lambda S: (S[:, 1:] * S[:, :-1]).sum(-1),
  "a split axis": lambda S: S.reshape(2, 21, 8, 2, 4).sum(-1), "softmax": lambda S: (S.softmax(-1) * S).sum(-1),
  "also stored": lambda S: (S, S.sum(-1))}.items())
def test_uses_that_need_the_states(name, readout): compare(lambda scan, *xs: readout(attention(scan, *xs)[1]), *attention_inputs(values=8))

def test_integers_and_narrow_floats():
  x = np.random.default_rng(0).integers(-9, 9, (600, 5, 8), np.int32)
  np.testing.assert_array_equal(Tensor(x).associative_scan(Tensor.maximum).max(1).numpy(), np.maximum.accumulate(x).max(1))
  if supports(dtypes.half): same(Tensor(x).cast(dtypes.half).associative_scan(add).float().sum(-1), x.cumsum(0).sum(-1))

def test_long_sums_are_accurate():
  x = Tensor.full((2**16, 1), .009).realize() * Tensor.ones(8).realize()
  S, step = scan(x, add), np.float64(np.float32(.009))
  last, total = S[-1].contiguous(), S.sum(0)
  Tensor.realize(last, total)
  np.testing.assert_allclose(last.numpy(), step * 2**16, rtol=5e-7)
  np.testing.assert_allclose(total.numpy(), step * 2**15 * (2**16 + 1), rtol=5e-7)

def test_state_is_assigned_under_jit():
  xs, state = tensors(mamba_inputs(20, 16, 8)), Tensor.zeros(2, 16, 8).realize()
  @TinyJit
  def step(u):
    y, last = mamba(scan, u, *xs[1:], state)
    Tensor.realize(y, state.assign(last / 1.5))
    return y
  got = np.concatenate([step(xs[0]).numpy() for _ in range(4)], 1)
  np.testing.assert_allclose(got, mamba(scan, *[x if x.ndim == 2 else x.repeat(1, 4, 1) for x in xs])[0].numpy(), atol=1e-4)

@pytest.mark.parametrize("model", [large_attention, large_mamba])
class TestSchedule:
  def test_memory(self, model):
    _, y, states = model(1024)
    assert bytes_written(y) < .15 * states

  @pytest.mark.skipif(not has_local(), reason="needs local memory")
  def test_items_are_many_and_touch_neighbours(self, model):
    call = kernels(model(4096)[1])[-1]
    assert work_items(call) >= 2**14 and sectors_per_warp(call, least=2**21) <= 4

def test_a_broadcast_leaf_is_carried_at_its_own_size():
  def carried(gate):
    decay, S = scan((gate.expand(4, 99, 32, 32), empty(4, 99, 32, 1) * empty(4, 99, 1, 32)), affine, 1)
    with mock.patch.object(plan, "choose", side_effect=plan.choose) as choose, Context(SCACHE=0): kernels((S * decay).sum(-2))
    return sorted(c.param.numel() for c in choose.call_args.args[0].carry)
  assert carried(empty(4, 99, 1, 1)) == [4, 4 * 32 * 32] and carried(empty(4, 99, 32, 1) * empty(4, 99, 1, 32)) == [4 * 32 * 32] * 2

# ***** what the cells of a tile share is computed ahead of the loop over them *****

@pytest.mark.skipif(Device.DEFAULT != "CPU", reason="a GPU's work items stage nothing at a step")
@pytest.mark.parametrize("gate", [(99, 32, 1), (99, 1, 32), (1, 32, 32)])
def test_a_gate_is_computed_at_its_own_size(gate):
  leaves = Tensor.empty(gate).exp().expand(99, 32, 32), Tensor.empty(99, 32, 1) * Tensor.empty(99, 1, 32)
  (exp,) = [u for call in kernels(Tensor.associative_scan(leaves, affine)[1].sum(1)) for u in call.src[0].toposort() if u.op is Ops.EXP2]
  assert math.prod(r.vmax + 1 for r in exp.ranges) < 1.1 * math.prod(gate)

# ***** the elementwise ops after a readout run in its kernel *****

on_cpu = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

@on_cpu
@pytest.mark.parametrize("model", [large_attention, large_mamba])
def test_one_kernel(model): assert len(kernels(model(1024)[1])) == 1

@on_cpu
def test_ratio_of_two_scans():
  def program(scan, q, k, v, g): return attention(scan, q, k, v, g)[1].sum(-1).tanh() / attention(scan, q, g, v * v, g)[1].sum(-1)
  assert len(kernels(program(Tensor.associative_scan, *tensors(attention_inputs())))) == 2
  compare(program, *attention_inputs(), order=0)

@on_cpu
def test_ratio_of_two_readouts_of_one_scan():
  compare(lambda *args: (S := attention(*args)[1]).sum(-1) / (S * S).sum(-1), *attention_inputs(), order=0, tol=1e-3)

# ***** realizing one step of a result does not store the others *****

def test_a_view_of_the_last_step_is_stored_alone():
  xs = tensors(attention_inputs())
  last = attention(Tensor.associative_scan, *xs)[1][:, -1]
  assert largest_buffer(last) < 2 * 21 * 8 * 16

def test_so_is_one_of_an_elementwise_op():
  last = (Tensor.empty(8, 16) + (Tensor.empty(600, 8, 1) * Tensor.empty(600, 1, 16)).associative_scan(add))[-1]
  assert largest_buffer(last) < 600 * 8 * 16

def test_a_live_result_still_shares_memory_with_its_view():
  y = Tensor.ones(600, 8).associative_scan(add)
  last = y[-1].realize()
  last.assign(last * 2).realize()
  assert y[-2:, 0].tolist() == [599, 1200]
