"""A store that folds away does not take the stores before it along."""
import pytest
from tinygrad import Tensor, UOp
from tinygrad.uop.ops import KernelInfo

SECOND_STORES = {
  "of its own load": lambda out, i: out[i].store(out[i] * 1),
  "that is never valid": lambda out, i: out.index(i.valid(i > 99)).store(out[0] + 1),
}

@pytest.mark.parametrize("second", SECOND_STORES.values(), ids=SECOND_STORES)
def test_the_first_store_stays(second):
  def kernel(out):
    i, j = UOp.range(4, 0), UOp.range(4, 1)
    return second(out.after(out[i].store(7.).end(i)), j).end(j).sink(arg=KernelInfo(), tag=1)
  assert Tensor.ones(4).realize().custom_kernel(fxn=kernel)[0].tolist() == [7] * 4
