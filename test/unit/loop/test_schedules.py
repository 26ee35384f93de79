"""Steps of every kind on every plan, small enough to repeat on each back end and under each checking flag."""
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from tinygrad import Context, Tensor, Variable, getenv
from test.loop_helpers import compare_scan, delta_rule, forward_algorithm, gru, loop_kernels, rnn
from test.loop_schedules import all_schedules, scheduled
from test.scan_helpers import ints, to_numpy, to_tensor, uniform, where

@pytest.fixture(params=all_schedules())
def plan(request):
  with scheduled(request.param): yield

def cat(a, b): return torch.cat([a, b], -1) if torch.is_tensor(a) else a.cat(b, dim=-1)
def largest(x): return x.amax(-1, keepdim=True) if torch.is_tensor(x) else x.max(-1, keepdim=True)

@pytest.mark.usefixtures("plan")
class TestSteps:
  def test_rnn(self): compare_scan(lambda *args: rnn(*args, 1, True), uniform(5, 3, 4), uniform(5, 4), uniform(4, 4))
  def test_forward_algorithm(self): compare_scan(forward_algorithm, uniform(3, 7, 3), uniform(7, 3), uniform(3, 3))

  def test_carries_swap_and_turn(self):
    compare_scan(lambda scan, x, a, b: scan(x, lambda c, x: ((c[1].T, c[0], c[2].flip(0) + x), c[0] + c[2]), (a, b, a * b)),
                 uniform(3, 2), uniform(2, 2), uniform(2, 2, seed=1), order=0)

  def test_an_input_that_is_only_handed_on(self):
    compare_scan(lambda scan, x, h: scan(x, lambda h, x: (h * 2, (x, h)), h), uniform(3, 2), uniform(2), order=0)

  def test_lookups(self):
    def program(scan, ids, table, moves): return scan(ids, lambda s, i: ((s := moves[s, i]), table[s]), ids[0] * 0)
    compare_scan(program, abs(ints(4, 5, high=2)), uniform(6, 4), abs(ints(6, 3, high=5)))

  def test_steps_are_never_regrouped(self):
    # in float32, only the order of the loop loses every 1 and keeps every 4
    x = np.float32([2**25, 1, 1, 1, 4] + [1, 1, 1, 4] * 5)
    ys = to_tensor(x).reshape(-1, 1).expand(-1, 4).scan(lambda h, x: ((h := h + x), h), Tensor.zeros(4))[1]
    np.testing.assert_array_equal(to_numpy(ys)[:, 3], np.cumsum(x, dtype=np.float32))

  @pytest.mark.skipif(bool(getenv("TYPED")), reason="stock cannot convert these dtypes under TYPED=1")
  @pytest.mark.parametrize("dtype", ["uint8", "bool"])
  def test_narrow_types(self, dtype):
    x = np.arange(20).reshape(4, 5) % (2 if dtype == "bool" else 7)
    (last, count), ys = (t := Tensor(x.astype(dtype))).scan(lambda c, x: ((y := c[0].maximum(x), c[1] + 1), (y, c[1])), (t[0], 0))
    Tensor.realize(last, count, *ys)
    assert (ys[0].tolist(), last.tolist(), ys[1].tolist(), count.item()) == (np.maximum.accumulate(x).tolist(), x.max(0).tolist(), [0, 1, 2, 3], 4)

  @pytest.mark.skipif(bool(getenv("TYPED")), reason="stock cannot convert these dtypes under TYPED=1")
  @pytest.mark.parametrize("dtype", ["uint8", "int8"])
  def test_narrow_integers_wrap(self, dtype):
    x, want = abs(ints(4, 5)).astype(dtype), np.zeros(5, dtype)
    for row in x: want = want // 2 + row * 3
    assert Tensor(x).scan(lambda h, x: (h // 2 + x * 3, None), Tensor(0 * want))[0].tolist() == want.tolist()

  def test_variable_lanes_and_state(self):
    x = to_tensor(a := ints(2, 5, 4, high=5))[:, :Variable("n", 1, 5).bind(4), :Variable("k", 1, 4).bind(3)]
    last, _ = x.scan(lambda h, x: (h.sum(-1, keepdim=True) * x, None), x[0])
    a = a[:, :4, :3]
    np.testing.assert_array_equal(to_numpy(last.pad_to(5, 4))[:4, :3], (a[0].sum(1, keepdims=True) * a[0]).sum(1, keepdims=True) * a[1])

  @pytest.mark.parametrize("reverse", [False, True])
  def test_variable_length(self, reverse):
    last, ys = Tensor([1, 2, 3, 4, 5])[:Variable("n", 1, 5).bind(3)].scan(lambda n, x: (n * 10 + x, n), 0, reverse=reverse)
    assert (last.item(), ys.pad_to(5).tolist()) == ((321, [32, 3, 0, 0, 0]) if reverse else (123, [0, 1, 12, 0, 0]))

@pytest.mark.parametrize("name", all_schedules())
class TestManyBuffers:
  def test_gru(self, name):
    with scheduled(name, fits_webgpu=False): compare_scan(gru, uniform(2, 4, 2), uniform(4, 8), uniform(2, 24), uniform(8, 24) / 3)
  def test_delta_rule(self, name):
    with scheduled(name, fits_webgpu=False): compare_scan(delta_rule, uniform(2, 3, 4), uniform(2, 3, 4, seed=1), uniform(2, 3, 5), uniform(2, 4, 5))

@pytest.mark.parametrize("limit,count", [(4, 1), (3, 1), (2, 0)], ids=["fused", "unfused", "repeated"])
def test_few_buffers(limit, count):
  def program(scan, x, y, w): return scan(x * y, lambda h, x: (h.sum() * w + x, None), x.const_like(0)[0] if scan is Tensor.scan else 0 * x[0])
  with Context(MAX_KERNEL_BUFFERS=limit):
    assert len(loop_kernels(program(Tensor.scan, Tensor.empty(3, 2), Tensor.empty(3, 2), Tensor.empty(2))[0])) == count
    if count: compare_scan(program, uniform(3, 2), uniform(3, 2, seed=1), uniform(2), order=0)

@pytest.mark.skipif(bool(getenv("TYPED")), reason="stock cannot validate under TYPED=1")
def test_validate_with_cpu():
  with Context(VALIDATE_WITH_CPU=1): compare_scan(rnn, uniform(3, 2, 40), uniform(2, 40), uniform(40, 40) / 9, order=0)

# each maps two values of the carry's shape (lanes, size) and a square matrix to another such value
OPS = [
  lambda a, b, w: a * b, lambda a, b, w: (a + b).tanh(), lambda a, b, w: a @ w, lambda a, b, w: a @ w.T + b, lambda a, b, w: a - largest(b),
  lambda a, b, w: a + b.sum(0) / 4, lambda a, b, w: a.flip(-1), lambda a, b, w: cat(a[:, 1:], b[:, :1]), lambda a, b, w: where(b > .1, a, b),
  lambda a, b, w: (a[:, :, None] * b[:, None] * w).sum(1), lambda a, b, w: a.softmax(-1), lambda a, b, w: a.T.reshape(a.shape), lambda a, b, w: a,
]

@pytest.mark.parametrize("name", all_schedules())
@settings(max_examples=getenv("EXAMPLES", 6), derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_drawn_steps_agree_with_a_loop(name, data):
  def pick(*options): return data.draw(st.sampled_from(options))
  n, lanes, size, axis, reverse = pick(3, 1, 4), pick(4, 1, 7, 17), pick(3, 2, 8, 16, 20), pick(0, 1, 2), pick(False, True)
  code = [(pick(*OPS), pick(*range(i + 3)[::-1]), pick(*range(i + 3))) for i in range(pick(3, 1, 5))]
  results = [pick(*range(len(code) + 3)[::-1]) for _ in range(3)]
  def program(scan, x, h, w):
    def step(carry, x):
      values = [*carry, x]
      for op, a, b in code: values.append(op(values[a], values[b], w))
      return (values[results[0]], values[results[1]]), values[results[2]]
    return scan(x, step, (h, -h), axis, reverse)
  with scheduled(name): compare_scan(program, np.moveaxis(uniform(n, lanes, size), 0, axis).copy(), uniform(lanes, size), uniform(size, size) / 3)
