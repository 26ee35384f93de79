"""A gradient stops at an integer division or a bitwise op, as it does at a comparison."""
import pytest
from tinygrad import Tensor

FACTORS = {
  "mod": (lambda x: x.int() % 3, [1, 2, 1]),
  "division": (lambda x: x.int() // 2, [0, 1, 2]),
  "shifts": (lambda x: (x.int() << 2) >> 1, [2, 4, 8]),
  "bits": (lambda x: (x.int() & 3) | 8, [9, 10, 8]),
  "xor": (lambda x: (x > 1.5) ^ (x > 3), [0, 1, 0]),
}

@pytest.mark.parametrize("name", FACTORS)
def test_a_factor_made_of_integers_is_a_constant(name):
  (factor, want), x = FACTORS[name], Tensor([1., 2., 4.])
  assert (x * factor(x)).sum().gradient(x)[0].tolist() == want
