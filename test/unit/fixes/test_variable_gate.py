"""A loop of Variable length may be read both with a gate and without one."""
import pytest
from tinygrad import Tensor, Variable

@pytest.mark.parametrize("order", [1, -1], ids=["gated last", "gated first"])
def test_a_padded_and_a_plain_operand(order):
  n = Variable("n", 1, 8).bind(5)
  left, right = [Tensor(list(range(8))).realize()[:n], Tensor([10, 20, 30]).realize().pad_to(8)[:n]][::order]
  assert (left - right).contiguous().pad_to(8).tolist() == [order * x for x in (-10, -19, -28, 3, 4, 0, 0, 0)]
