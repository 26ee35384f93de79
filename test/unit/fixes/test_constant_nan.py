import math
from tinygrad import Tensor

def test_a_constant_nan_differs_from_itself():
  nan = Tensor.full((2,), math.nan, buffer=False)
  assert (nan.isnan().tolist(), (nan == nan).tolist(), (nan < nan).tolist()) == ([True] * 2, [False] * 2, [False] * 2)
