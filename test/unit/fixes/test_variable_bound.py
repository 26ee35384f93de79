"""A valid that pins a Variable does not change a loop of that length."""
from tinygrad import Tensor, Variable

def test_gradient_of_a_cumsum_of_at_most_two():
  x = Tensor([2., 3.]).realize()
  assert x[:Variable("n", 1, 2).bind(2)].cumsum(0).square().sum().gradient(x)[0].tolist() == [14, 10]
