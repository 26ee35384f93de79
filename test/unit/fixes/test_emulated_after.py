import pytest
from tinygrad import Tensor, dtypes

@pytest.mark.parametrize("dtype", dtypes.fp8s)
def test_a_reduce_in_a_loop_keeps_its_fp8_accumulator(dtype):
  assert Tensor([-8.] * 500 + [-3.] + [-4.] * 496).cast(dtype).realize().max().float().item() == -3
