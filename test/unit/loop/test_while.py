"""Tensor.while_loop against a Python loop on each lane."""
import math
import numpy as np
import pytest
from tinygrad import Device, GlobalCounters, Tensor, TinyJit, Variable, dtypes, function
from tinygrad.schedule.kernel.machine import Machine
from test.loop_helpers import loop_kernels, python_loop, python_while
from test.loop_schedules import all_schedules, scheduled
from test.scan_helpers import affine, compare, devices, uniform
from test.scan_models import bytes_written

pytestmark = pytest.mark.skipif(not Machine(Device.DEFAULT).has_while, reason="test_backends.py has the repeated kernels of this device")

def compare_while(program, *arrays, **kwargs):
  compare(lambda _, *xs: program(Tensor.while_loop, *xs), *arrays, reference=lambda _, *xs: program(python_while, *xs), **kwargs)

def newton(loop, a, max_steps=50): return loop(a, lambda x: (x * x - a).abs() > 1e-2, lambda x: (x + a / x) / 2, max_steps=max_steps)
def rollout(loop, h, fuel, w): return loop((h, fuel), lambda c: c[1] > 0, lambda c: ((c[0] @ w).sin(), c[1] - .2 - c[0][:, 0] ** 2 / 9), max_steps=9)

@pytest.mark.parametrize("schedule", all_schedules())
def test_lanes_stop_one_by_one(schedule):
  with scheduled(schedule): compare_while(rollout, uniform(7, 3), uniform(7) * 2 + .9, uniform(3, 3))

@pytest.mark.parametrize("max_steps", [0, 1, 3, 50])
def test_max_steps(max_steps): compare_while(lambda loop, a: newton(loop, a, max_steps), uniform(5, 7, low=1, high=99))

def test_second_order(): compare_while(newton, uniform(9, low=1, high=99), order=2)
def test_a_0d_condition_stops_all_at_once():
  compare_while(lambda loop, x: loop(x, lambda x: x.sum() < 99, lambda x: x.cumsum(0) * 1.1, max_steps=20), uniform(4, 3, low=0))

def test_structures_and_scalars():
  def body(c): return {"n": c["n"] + 1, "x": (c["x"][0] * 2, None)}
  carry, steps = Tensor.while_loop({"n": 0, "x": (1., None)}, lambda c: c["n"] < 3, body, max_steps=9)
  assert (carry["n"].item(), carry["x"][0].item(), carry["x"][1], steps.item(), steps.dtype) == (3, 8, None, 3, dtypes.int32)

def test_what_a_stopped_lane_would_become_reaches_nothing():
  x, w, own = Tensor([16., -1, 0, 4]), Tensor([1.]), Tensor([1, math.nan, math.inf, 1])
  y, steps = x.while_loop(lambda x: x > 3, lambda x: (x - 3).sqrt().square().sqrt() * w * own, max_steps=9)
  got = [y, *y.sum().gradient(x, w, own), steps]
  first, second = 13 ** .5, (13 ** .5 - 3) ** .5
  by_w = second + first / second / 2
  for g, want in zip(got, [[second, -1, 0, 1], [1 / first / second / 4, 1, 1, .5], [by_w + 1], [by_w, 0, 0, 1], [2, 0, 0, 1]]):
    np.testing.assert_allclose(g.numpy(), want, rtol=1e-5)

@pytest.mark.parametrize("body", [
  lambda x, w: x.scan(lambda h, v: ((h := (v * w).sqrt() + h * w), h), x[:, 0] * 0, 1)[1],
  lambda x, w: Tensor.associative_scan(((x * w).sqrt() / 4, x.sqrt() * w), affine, 1)[1],
  lambda x, w: function(lambda x, w: x.sqrt() * w)(x, w)], ids=["scan", "associative_scan", "function"])
def test_nor_does_it_from_inside_another_op(body):
  def gradients(rows):
    x, w = Tensor(rows), Tensor([1.])
    return [g.tolist() for g in x.while_loop(lambda x: x[:, 0] > 5, lambda x: body(x, w), max_steps=4)[0].sum().gradient(x, w)]
  (by_x, by_w), (want_x, want_w) = gradients([[16., 9], [-1, -1]]), gradients([[16., 9]])
  assert by_x == [pytest.approx(want_x[0]), [1, 1]] and by_w == pytest.approx(want_w)

def filled(loop, table, places, ends):
  def body(c):
    at = (c[1] * 3 % c[0].shape[1])[:, None]
    return c[0].scatter(1, at, c[0].gather(1, (at + 17) % c[0].shape[1]).sin() * c[0].gather(1, at)), c[1] + 1
  return loop((table, places), lambda c: c[1] < ends, body, max_steps=table.shape[1] // 2)[0][0]

@pytest.mark.parametrize("schedule", all_schedules())
def test_the_gradient_of_a_table(schedule):
  with scheduled(schedule, fits_webgpu=False): compare_while(filled, uniform(4, 20), np.zeros(4, int), np.array([9, 0, 3, 1]))

def test_the_gradient_of_a_table_stores_only_the_writes():
  table, places = Tensor.empty(2, 10**4), Tensor.empty(2, dtype=dtypes.int)
  assert bytes_written(*filled(Tensor.while_loop, table, places, places + 9).square().sum().gradient(table)) < 20 * table.nbytes()

def test_a_stopped_lane_writes_nothing_into_its_table():
  def body(c): return c[0].scatter(1, c[1][:, None], c[1][:, None] + 1), c[1] + 1
  start = Tensor.zeros(3, 20, dtype=dtypes.int), Tensor([0, 0, 0])
  (tokens, _), _ = Tensor.while_loop(start, lambda c: c[1] < Tensor([2, 0, 3]), body, max_steps=20)
  assert tokens[:, :4].tolist() == [[1, 2, 0, 0], [0, 0, 0, 0], [1, 2, 3, 0]]

def test_in_a_step_and_around_one():
  def program(loop, x):
    def body(c): return newton(loop, c + 1)[0] * 3
    return loop(x, lambda c: c < 9, body, max_steps=5)
  compare_while(program, uniform(5, low=1, high=12))

def test_what_follows_an_inner_loop_stays_in_the_step():
  def program(loop, table, counts):
    def step(table, count):
      _, value = loop((count, table.gather(1, count)), lambda c: c[0] > 0, lambda c: (c[0] - 1, c[1].sin()), max_steps=3)[0]
      written = loop((table, count), lambda c: c[1][:, 0] > 0, lambda c: (c[0].scatter(1, c[1], value), c[1] - 1), max_steps=3)[0][0]
      return written, value
    return (Tensor.scan if isinstance(table, Tensor) else python_loop)(counts, step, table)
  compare_while(program, uniform(1, 20), np.array([3, 0, 2, 1]).reshape(4, 1, 1))

@pytest.mark.parametrize("schedule", ["rules", "repeated"])
def test_cost_follows_the_steps_that_are_taken(schedule):
  """With all of its steps, this would not end."""
  run = TinyJit(lambda x: x.while_loop(lambda x: x < 9, lambda x: x + 1, max_steps=2**31 - 1)[1].realize())
  with scheduled(schedule):
    for start in 0, 5, 9, 2: assert run(Tensor([start, 7])).tolist() == [9 - start, 2]
    assert bytes_written(*newton(Tensor.while_loop, Tensor.empty(100), 10**9)) < 10**4

def test_the_gradient_skips_the_steps_that_were_not_taken():
  with scheduled("repeated"):
    x = Tensor([1., 5]).realize()
    GlobalCounters.reset()
    assert x.while_loop(lambda x: x < 9, lambda x: x * 2, max_steps=10**4)[0].sum().gradient(x)[0].tolist() == [16, 2]
    assert GlobalCounters.kernel_count < 200

def test_one_kernel(): assert len(loop_kernels(*newton(Tensor.while_loop, Tensor.empty(50_000)))) == 1
def test_sharded(): compare_while(newton, uniform(6, low=1, high=99), place=lambda t: t.shard(devices(2), 0))

def test_function():
  def program(loop, a): return (function if isinstance(a, Tensor) else lambda f: f)(lambda a: newton(loop, a)[0])(a)
  compare_while(program, uniform(6, low=1, high=9))

def test_no_lanes(): assert [y.shape for y in newton(Tensor.while_loop, Tensor.empty(0, 3)) if y.tolist() == []] == [(0, 3)] * 2

def test_variable_lanes():
  run = TinyJit(lambda x, n: x[:n].while_loop(lambda x: x < 9, lambda x: x + 1, max_steps=99)[1].sum().realize())
  assert [run(Tensor([1, 5, 8, 0]), Variable("n", 1, 4).bind(n)).item() for n in (4, 1, 3, 2)] == [22, 8, 13, 12]

@pytest.mark.parametrize("changes,error,message", [
  ({"cond": 3}, TypeError, "cond must be callable"),
  ({"cond": lambda x: x}, TypeError, "cond must return a bool Tensor, got dtypes.float"),
  ({"cond": lambda x: True}, TypeError, "cond must return a bool Tensor, got bool"),
  ({"cond": lambda x: x[0] > 0}, ValueError, r"cond has shape \(3,\), which does not lead the shape \(2, 3\) of initial"),
  ({"cond": lambda x: x.sum().item() > 0}, IndexError, "must not realize"),
  ({"body": lambda x: x[0]}, ValueError, "body's carry has shape"),
  ({"body": lambda x: x.int()}, TypeError, "body's carry has dtypes.int"),
  ({"body": lambda x: (x, x)}, ValueError, "body's carry has 2 items"),
  ({"max_steps": -1}, ValueError, "max_steps must be from 0"),
  ({"max_steps": 1.5}, TypeError, "max_steps must be an int")])
def test_errors(changes, error, message):
  with pytest.raises(error, match=message): Tensor.empty(2, 3).while_loop(**{"cond": lambda x: x > 0, "body": lambda x: x, "max_steps": 0} | changes)
