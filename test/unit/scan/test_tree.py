"""The tree, which takes any function. A clone in it keeps every other lowering away."""
import numpy as np
import pytest
from tinygrad import Tensor, Variable
from test.scan_helpers import same, uniform

def harmonic(a, b): return (1 / (1 / a + 1 / b)).clone()

@pytest.mark.parametrize("n", [1, 2, 5, 9])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_variable_length_is_padded(n, reverse):
  """At the padding's zeros, the derivative of this function is NaN."""
  values, order = uniform(9, low=1, high=2), -1 if reverse else 1
  x = Tensor(values).realize()
  y = x[:Variable("n", 1, 9).bind(n)].associative_scan(harmonic, 0, reverse)
  gradient, taken = y.sum().gradient(x)[0], values[:n][::order]
  want = 1 / np.cumsum(1 / taken)
  same(y.pad_to(9)[:n], want[::order])
  same(gradient, [*(np.cumsum(want[::-1]**2)[::-1] / taken**2)[::order], *[0] * (9 - n)])

@pytest.mark.parametrize("n", [64, 1000, 4097])
def test_each_element_is_combined_twice(n):
  batches = []
  Tensor.empty(n).associative_scan(lambda a, b: batches.append(len(a)) or (a + b).clone())
  assert n - 1 <= sum(batches) <= 2 * n + 3 and len(batches) <= 2 * np.log2(n) + 3
