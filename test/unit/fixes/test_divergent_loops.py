"""On PYTHON, each work item leaves a loop with a condition by itself."""
from tinygrad import Tensor, UOp, dtypes
from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import AxisType, KernelInfo

def test_items_take_their_own_number_of_passes():
  def kernel(out):
    item, loop = UOp.range(4, 0, AxisType.LOCAL), UOp.loop(1)
    count = UOp.placeholder((1,), dtypes.int, 0, AddrSpace.REG)
    count = count.after(count.after(item)[0].store(0))
    more = count.after(loop)[0] + 1
    done = count[0].store(more).end(loop, more < item.cast(dtypes.int) + 1)
    return out[item].store(count.after(done)[0]).end(item).sink(arg=KernelInfo(opts_to_apply=()))
  assert Tensor.empty(4, dtype=dtypes.int, device="PYTHON").custom_kernel(fxn=kernel)[0].tolist() == [1, 2, 3, 4]
