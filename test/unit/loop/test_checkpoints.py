"""The gradient of Tensor.scan recomputes a large carry from checkpoints."""
import contextlib
from unittest import mock
import numpy as np
import pytest
from tinygrad import Device, Tensor, Variable
from tinygrad.schedule.loop import plan
from test.loop_helpers import compare_scan, delta_rule, loop_kernels, rnn
from test.loop_schedules import all_schedules, scheduled
from test.scan_helpers import devices, kernels, to_numpy, to_tensor, uniform

empty = Tensor.empty

@contextlib.contextmanager
def in_stretches_of_4():
  with mock.patch.object(plan, "SHORTEST_REPLAYED", 0), mock.patch.object(plan, "checkpoint_interval", return_value=4) as replays: yield
  assert replays.called

def decay(scan, x, S, w, reverse=False): return scan(x, lambda S, x: ((S := (S * w).tanh() + x), S.sum(0)[:2]), S, 0, reverse)

@pytest.mark.parametrize("n,reverse", [(8, False), (11, False), (11, True)])
@pytest.mark.parametrize("schedule", all_schedules())
def test_a_large_carry_is_recomputed(n, reverse, schedule):
  with scheduled(schedule, fits_webgpu=False), in_stretches_of_4():
    compare_scan(lambda *args: decay(*args, reverse), uniform(n, 3), uniform(12, 3), uniform(3))

@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("schedule", ["rules", "repeated"])
def test_variable_length(reverse, schedule):
  xs = [to_tensor(x).realize() for x in (uniform(14, 3), uniform(12, 3), uniform(3))]
  def gradients(n):
    last, ys = decay(Tensor.scan, xs[0][:n], *xs[1:], reverse)
    Tensor.realize(*(grads := (last.sum() + ys.square().sum()).gradient(*xs)))
    return map(to_numpy, grads)
  with scheduled(schedule, fits_webgpu=False), in_stretches_of_4(): got = gradients(Variable("n", 1, 14).bind(6))
  for a, b in zip(got, gradients(6)): np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)

def test_second_order():
  with mock.patch.object(plan, "SHORTEST_REPLAYED", 0): compare_scan(decay, uniform(19, 3), uniform(12, 3), uniform(3), order=2)

def test_sharded_with_an_integer_carry():
  def program(scan, x, S): return scan(x, lambda c, x: (((c[0] * x[:, None] + c[1]).sin(), c[1] + 1), None), (S, 0))
  with in_stretches_of_4(): compare_scan(program, uniform(10, 2), uniform(2, 8), place=lambda t: t.shard(devices(2), t.shape.index(2)))

def gradient(y, *xs): return y.gradient(*xs, gradient=empty(y.shape))

def test_neither_large_carries_nor_the_gradients_of_weights_are_stored():
  def largest(y, *xs): return max(b.numel() for call in kernels(*gradient(y, *xs)) for b in call.src[1:])
  xs = [empty(2, 1024, 32) for _ in "qkv"] + [empty(2, 32, 32)]
  assert largest(delta_rule(Tensor.scan, *xs)[1], *xs) <= 1024 * 2 * 32 * 32 // 16
  xs = empty(1024, 2, 32), empty(2, 32), empty(32, 32)
  assert largest(rnn(Tensor.scan, *xs)[1], *xs) == 1024 * 2 * 32

@pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")
@pytest.mark.parametrize("n", [256, 4099])
def test_the_gradient_is_one_more_kernel(n):
  xs = [empty(2, n, 32) for _ in "qkv"] + [empty(2, 32, 32)]
  y = delta_rule(Tensor.scan, *xs)[1]
  assert len(loop_kernels(y, *gradient(y, *xs))) == 2
