"""multinomial with replacement can reach every weight of a narrow type."""
import pytest
from tinygrad import Tensor, dtypes

@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.half])
def test_draws_as_from_float32(dtype):
  def draws(weights):
    Tensor.manual_seed(0)
    return weights.multinomial(1000, replacement=True).tolist()
  narrow = draws(Tensor.ones(8192, dtype=dtype))
  assert narrow == draws(Tensor.ones(8192)) and len(set(narrow)) > 900
