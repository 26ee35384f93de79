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

@pytest.mark.parametrize("shape", [(4096, 100), (9, 2**14 + 3), (1, 2**20), (1, 2**18, 2), (1, 2**13, 64)])
@pytest.mark.parametrize("data", ["constant", "slowly changing", "uniform"])
def test_within_four_ulp(shape, data):
  x = uniform(*shape, low=0)
  if data != "uniform": x = .009 + (data != "constant") * np.repeat(x[:, ::256], 256, 1)[:, :shape[1]] / np.float32(1e4)
  want = x.astype(np.float64).cumsum(1)
  assert (np.abs(Tensor(x).associative_scan(add, 1).numpy() - want) <= 4 * np.spacing(want.astype(np.float32))).all()

@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan, 3e38])
def test_overflow_and_special_values(special):
  x = np.ones((2, 3000), np.float32)
  x[:, [700, 1500]] = special
  with np.errstate(over="ignore"): want = x.cumsum(1)
  np.testing.assert_array_equal(Tensor(x).associative_scan(add, 1).numpy(), want)
