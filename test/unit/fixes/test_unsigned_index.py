"""Index arithmetic that is cast to uint64 stays in integers."""
from tinygrad import Tensor, UOp, dtypes
from tinygrad.uop.ops import KernelInfo

def test_an_index_beyond_the_integers_of_float32():
  def kernel(out):
    i = UOp.range(3, 0)
    return out[i].store((i * (2**24 + 1) // 2).cast(dtypes.uint64)).end(i).sink(arg=KernelInfo(opts_to_apply=()))
  assert Tensor.empty(3, dtype=dtypes.uint64).custom_kernel(fxn=kernel)[0].tolist() == [0, 2**23, 2**24 + 1]
