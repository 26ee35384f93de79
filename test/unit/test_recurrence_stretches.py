"""The gradient of Tensor.scan recomputes a large carry."""
from unittest import mock
import pytest
from tinygrad import Tensor
from tinygrad.mixin import recurrence_gradient, recurrence_stretches
from test.recurrence_helpers import compare_scan, delta_rule, rnn
from test.scan_helpers import devices, kernels, uniform

@pytest.mark.parametrize("n,reverse,order", [(9, False, 2), (11, False, 1), (11, True, 1)])
def test_a_large_carry_is_recomputed(n, reverse, order):
  def program(scan, x, S, w): return scan(x, lambda S, x: ((S := (S * w).tanh() + x), S.sum(0)[:2]), S, 0, reverse)
  with mock.patch.object(recurrence_stretches, "SHORTEST_STRETCH", 3), \
       mock.patch.object(recurrence_gradient, "in_stretches", side_effect=recurrence_gradient.in_stretches) as recomputes:
    compare_scan(program, uniform(n, 3), uniform(12, 3), uniform(3), order=order)
  assert recomputes.called

def test_sharded_with_an_integer_carry():
  def program(scan, x, S): return scan(x, lambda c, x: (((c[0] * x[:, None] + c[1]).sin(), c[1] + 1), None), (S, 0))
  with mock.patch.object(recurrence_stretches, "SHORTEST_STRETCH", 3):
    compare_scan(program, uniform(10, 2), uniform(2, 8), place=lambda t: t.shard(devices(2), t.shape.index(2)))

def test_neither_large_carries_nor_the_gradients_of_weights_are_stored():
  def largest(y, *xs): return max(b.numel() for call in kernels(*y.gradient(*xs, gradient=Tensor.empty(y.shape))) for b in call.src[1:])
  xs = [Tensor.empty(2, 1024, 32) for _ in "qkv"] + [Tensor.empty(2, 32, 32)]
  assert largest(delta_rule(Tensor.scan, *xs)[1], *xs) <= 1024 * 2 * 32 * 32 // 16
  xs = Tensor.empty(1024, 2, 32), Tensor.empty(2, 32), Tensor.empty(32, 32)
  assert largest(rnn(Tensor.scan, *xs)[1], *xs) == 1024 * 2 * 32
