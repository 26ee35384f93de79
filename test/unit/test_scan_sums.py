"""A float sum is accurate, and never falls."""
import numpy as np
import pytest
from tinygrad import Tensor
from test.scan_helpers import add, uniform

@pytest.mark.parametrize("shape", [(8, 2**14), (1, 2**19)])
def test_sum_of_non_negative_terms(shape):
  x = uniform(*shape, low=0) * (uniform(*shape, seed=1) > 0)
  y, want = Tensor(x).associative_scan(add, 1).numpy(), x.astype(np.float64).cumsum(1)
  assert (np.abs(y - want) / want[:, -1:]).max() <= 1e-6
  steps = np.diff(y, axis=1)
  assert (steps >= 0).all() and (steps[x[:, 1:] == 0] == 0).all()
