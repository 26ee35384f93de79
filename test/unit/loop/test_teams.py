"""Steps on a GPU: a team splits their reduces and shares their weights, and one that is too wide for that takes two launches."""
import contextlib, functools
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, TinyJit, Variable
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.team import Team
from tinygrad.schedule.loop import launches, peel, plan, wide
from test.loop_helpers import compare_scan, forward_algorithm, gru, loop_kernels, rnn
from test.loop_schedules import scheduled
from test.scan_helpers import has_local, same, to_numpy, to_tensor, uniform, work_items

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
