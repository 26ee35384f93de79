"""multinomial without replacement draws every positive weight before one of zero."""
import numpy as np
from tinygrad import Tensor

def test_no_zero_is_drawn():
  Tensor.manual_seed(0)
  draws = Tensor([0, 0, .9, .1, 1e-38, 1e-38]).expand(500, 6).multinomial(4).tolist()
  assert all(set(row[:2]) == {2, 3} and set(row[2:]) == {4, 5} for row in draws)

def test_first_draws_follow_the_weights():
  Tensor.manual_seed(0)
  first = np.array(Tensor([1, 2, 0, 5]).expand(8000, 4).multinomial(2).tolist())[:, 0]
  np.testing.assert_allclose(np.bincount(first) / 8000, [1 / 8, 2 / 8, 0, 5 / 8], atol=.02)
