import pytest
from tinygrad import Tensor, Variable

@pytest.mark.parametrize("length", [0, 2, 5])
def test_padding_a_matmul_of_a_length_that_may_be_zero(length):
  x, w = (Tensor.ones(*shape).contiguous().realize() for shape in ((5, 4, 33), (33, 33)))
  y = (x[:Variable("n", 0, 5).bind(length)] @ w).pad_to(5, 4, 33).contiguous().realize()
  assert y.tolist() == [[[33 * (i < length)] * 33] * 4 for i in range(5)]
