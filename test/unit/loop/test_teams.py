"""Steps on a GPU: a team shares their state, reduces and weights, and one that is too wide for that takes two launches."""
import contextlib, functools, itertools
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, TinyJit, Variable
from tinygrad.dtype import AddrSpace
from tinygrad.schedule import loop
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.team import Team
from tinygrad.schedule.loop import launches, peel, plan, prefetch, wide
from tinygrad.uop.ops import Ops
from test.loop_helpers import compare_scan, delta_rule, forward_algorithm, gru, loop_kernels, rnn
from test.loop_schedules import scheduled
from test.scan_helpers import has_local, ints, programs, same, to_numpy, to_tensor, uniform, work_items

pytestmark = pytest.mark.skipif(not has_local(), reason="needs local memory")
needs_many_buffers = pytest.mark.skipif(Device.DEFAULT == "WEBGPU", reason="a kernel takes 8 buffers")

@contextlib.contextmanager
def taking(owner, name):
  """Fails unless some call of that function gave a result."""
  results, real = [], getattr(owner, name)
  with Context(SCACHE=0), mock.patch.object(owner, name, lambda *args: results.append(real(*args)) or results[-1]): yield
  assert any(result is not None for result in results)

@pytest.mark.parametrize("shape", [(2, 37), (3, 300), (2, 5, 41)])
def test_a_reduce_in_parts(shape):
  def step(h, x): return h * x + (h * x).flatten(1).mean(1).reshape(-1, *[1] * (len(shape) - 1)), (h * x).sum(-1)
  with taking(Team, "_in_parts"): compare_scan(lambda scan, x, h: scan(x, step, h), uniform(3, *shape), uniform(*shape))

def test_a_maximum_in_parts_keeps_nan_and_minus_infinity():
  x = uniform(3, 3, 70)
  x[1, 0, 69], x[:, 1] = np.nan, -np.inf
  with taking(Team, "_in_parts"): same(to_tensor(x).scan(lambda h, x: (x, h.max(-1)), to_tensor(x[0]))[1], x[[0, 0, 1]].max(-1))

def test_rows_share_each_weight():
  with mock.patch.object(plan, "FEWEST_GROUPS", 1), mock.patch.object(plan, "LARGEST_TEAM", 32), taking(Team, "_in_rows"):
    compare_scan(rnn, uniform(4, 9, 32), uniform(9, 32), uniform(32, 32) / 6)

def test_few_small_lanes_share_a_warp():
  xs = uniform(3, 7, 8), uniform(7, 8), uniform(8, 8)
  assert [work_items(call) for call in loop_kernels(*forward_algorithm(Tensor.scan, *map(to_tensor, xs)))] == [64]
  compare_scan(forward_algorithm, *xs)

@needs_many_buffers
@pytest.mark.parametrize("length", [3, 65], ids=["stored", "replayed"])
def test_a_gradient_that_adds_up_reduces_over_a_large_state(length):
  def step(S, x):
    k, v, gate = x
    S = gate.exp()[..., None] * S + k[..., None] * (v - (k[..., None] * S).sum(-2))[..., None, :]
    return S, S.sum(-2)
  with mock.patch.object(Device.default.renderer, "shared_max", 4096), taking(peel, "finished_after"), scheduled("rules"):
    compare_scan(lambda scan, k, v, gate, S: scan((k, v, gate), step, S), uniform(length, 1, 16) / 3, uniform(length, 1, 36),
                 uniform(length, 1, 1, high=0), uniform(1, 16, 36))

@needs_many_buffers
def test_ops_that_move_behind_a_large_state_with_checkpoints():
  def step(h, x): return (new := (h * .6 + x + h.mean()).tanh()), (new * h).mean(0)
  with mock.patch.object(Device.default.renderer, "shared_max", 4096), taking(peel, "finished_after"):
    compare_scan(lambda scan, x, h: scan(x, step, h), uniform(65, 36), uniform(36, 36), tol=1e-3)

def test_a_maximum_in_the_second_of_two_inner_loops():
  def program(scan, x, h):
    def step(h, x):
      h, ys = scan(x, lambda h, x: (h + x, h.softmax(0)), h)
      return h, ys.sum(0)
    return scan(x, step, h)
  compare_scan(program, uniform(2, 3, 4, 4), uniform(4, 4))

# ***** a state in registers *****

@contextlib.contextmanager
def in_fragments(fit=True):
  """On a team of 8, so that small states take them."""
  tried, real = [], loop.one_kernel
  def one_kernel(of, schedule, dests):
    built = real(of, schedule, dests)
    if schedule.fragments: tried.append(built is not None)
    return built
  with Context(SCACHE=0), mock.patch.multiple(plan, LARGEST_TEAM=8, WARP=2), mock.patch.object(loop, "one_kernel", one_kernel): yield
  assert any(tried) == fit and tried

@needs_many_buffers
@pytest.mark.parametrize("length,keys,values", [(3, 6, 8), (65, 8, 8), (3, 2, 24)], ids=["stored", "replayed", "oblong"])
def test_the_delta_rule_in_fragments(length, keys, values):
  q, k = (uniform(1, length, keys, seed=seed) / 3 for seed in range(2))
  with in_fragments(): compare_scan(delta_rule, q, k, uniform(1, length, values), uniform(1, keys, values))

@pytest.mark.parametrize("shape", [(40,), (2, 4, 6), (1, 16, 3)])
def test_fragments_of_any_rank(shape):
  def step(h, x): return (h := h * x + h.mean()), h.sum(-1)
  with in_fragments(): compare_scan(lambda scan, x, h: scan(x, step, h, 0, True), uniform(3, *shape), uniform(*shape), order=0)

def test_a_maximum_of_fragments_keeps_nan():
  x = uniform(2, 6, 8)
  x[0, 5, 7], x[0, 1] = np.nan, -np.inf
  with in_fragments():
    rows, columns = to_tensor(x).scan(lambda h, x: (x, (h.max(1), h.max(0))), to_tensor(x[1]))[1]
    Tensor.realize(rows, columns)
  same(rows, x[::-1].max(2))
  same(columns, x[::-1].max(1))

MOVES = {"transposed": lambda h: h.T, "flipped": lambda h: h.flip(1), "rolled": lambda h: h.roll(1, 0), "broadcast": lambda h: h[:1] * h,
         "reshaped": lambda h: h.reshape(4, 16).T.reshape(8, 8)}

@pytest.mark.parametrize("name", MOVES)
def test_a_step_that_needs_the_cells_of_other_items(name):
  def program(scan, x, h): return scan(x, lambda h, x: (MOVES[name](h) * x + h + h.mean(), None), h)[0]
  with in_fragments(fit=False): compare_scan(program, uniform(3, 8), uniform(8, 8), order=0)

def test_fragments_of_several_dtypes():
  x = abs(ints(3, 4, 8, high=9))
  def step(carry, x): return (carry[0] + x.cast("int8"), carry[1] | (x > 7), carry[2] + carry[0].sum(dtype="int32")), None
  with in_fragments():
    last, _ = Tensor(x).scan(step, (Tensor.zeros(4, 8, dtype="int8"), Tensor.zeros(4, 8, dtype="bool"), 0))
    Tensor.realize(*last)
  assert [y.tolist() for y in last] == [x.sum(0).tolist(), (x > 7).any(0).tolist(), (2 * x[0] + x[1]).sum()]

def test_a_state_of_variable_size_stays_in_local_memory():
  x = to_tensor(a := uniform(2, 32)).realize()[:, :Variable("n", 1, 32).bind(21)]
  with in_fragments(fit=False): last = x.scan(lambda h, x: (h.sum() * x, None), x[0])[0].pad_to(32).realize()
  same(last[:21], (a[0, :21].sum() * a[0, :21]).sum() * a[1, :21])

def test_a_large_state_is_not_in_local_memory():
  call, = loop_kernels(*delta_rule(Tensor.scan, *[Tensor.empty(128, 9, 64) for _ in "qkv"], Tensor.empty(128, 64, 64)))
  tile_cells = 128 * 64 * 64 // (work_items(call) // plan.LARGEST_TEAM)
  assert max(u.max_numel() for u in call.src[0].toposort() if u.op is Ops.BUFFER and u.addrspace is AddrSpace.LOCAL) < tile_cells

# ***** prefetching *****

def test_a_step_loads_its_inputs_at_once():
  q, k, v = (Tensor.empty(2, 9, 64) for _ in "qkv")
  call, = programs(delta_rule(Tensor.scan, q, k.exp(), v, Tensor.empty(2, 64, 64))[1])
  phases = itertools.groupby(call.src[0].src[1].src, lambda u: u.op is Ops.BARRIER)
  # those are the first step's inputs, and the next one's
  assert sum(any(u.op is Ops.LOAD and u.src[0].addrspace is AddrSpace.GLOBAL for u in phase) for _, phase in phases) == 2

@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 3])
def test_prefetching_stays_within_a_variable_length(reverse, length):
  x, want = uniform(4, 40), uniform(41)
  steps = to_tensor(x).realize()[:Variable("n", 0, 4).bind(length)].pad((None, (1, 0)))
  with taking(prefetch, "_through_registers"): got = steps.scan(lambda h, x: (h.mean() + h * x, None), to_tensor(want), 0, reverse)[0].realize()
  for row in x[:length][::-1 if reverse else 1]: want = want.mean() + want * np.pad(row, (1, 0))
  same(got, want)

# ***** a step that is too wide *****

@contextlib.contextmanager
def too_wide():
  with (mock.patch.object(wide, "TEAM_BYTES", 0), mock.patch.object(wide, "LARGE_WEIGHT", 16), mock.patch.object(Machine, "has_graphs", True),
        taking(launches._Launches, "all")):
    yield

@pytest.mark.parametrize("length", [4, 5])
def test_a_wide_gru(length):
  with too_wide(): compare_scan(functools.partial(gru, axis=1), uniform(3, length, 5), uniform(3, 6), uniform(5, 18), uniform(6, 18) / 3)

@needs_many_buffers
def test_a_wide_step_with_a_bias_a_norm_and_carries_that_swap():
  def program(scan, x, h, w, bias):
    def step(carry, x):
      y = (carry[0] + x) @ w + bias
      return (carry[1].flip(1), (y - y.mean(1, keepdim=True)).tanh()), y
    return scan(x, step, (h, -h), 0, True)
  with too_wide(): compare_scan(program, uniform(5, 3, 6), uniform(3, 6), uniform(6, 6), uniform(6))

def test_a_wide_step_starts_afresh_in_each_replay():
  w = to_tensor(uniform(6, 6)).realize()
  def last(x): return rnn(Tensor.scan, x, x[0], w)[0].realize()
  xs, jitted = [to_tensor(uniform(5, 2, 6, seed=seed)).realize() for seed in range(4)], TinyJit(last)
  with too_wide(): got = [to_numpy(jitted(x)) for x in xs]
  for g, x in zip(got, xs): np.testing.assert_allclose(g, to_numpy(last(x)), atol=1e-5)

@pytest.mark.parametrize("reverse", [False, True])
def test_a_repeated_step_of_variable_length(reverse):
  x, h, w = (to_tensor(a).realize() for a in (uniform(8, 2, 6), uniform(2, 6), uniform(6, 6)))
  def results(n): return (last := rnn(Tensor.scan, x[:n], h, w, 0, reverse)[0]), *last.sum().gradient(x, h, w)
  with scheduled("repeated"), taking(launches._Launches, "all"):
    got = list(map(to_numpy, results(Variable("n", 1, 8).bind(5))))
  for g, want in zip(got, results(5)): np.testing.assert_allclose(g, to_numpy(want), atol=1e-5)
