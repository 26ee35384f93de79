"""A kernel takes its variables after its buffers."""
from tinygrad import Tensor, UOp, dtypes
from tinygrad.dtype import AddrSpace
from tinygrad.engine.realize import compile_linear
from tinygrad.uop.ops import KernelInfo, Ops

def test_buffers_that_are_optimized_out():
  def kernel(out, unused, also_unused, x):
    i = UOp.range(4, 0)
    return out[i].store(x[i] + UOp.variable("n", 1, 9, dtypes.int, param=True)).end(i).sink(arg=KernelInfo(name="gaps"))
  out = Tensor.custom_kernel(*[Tensor.empty(4, dtype=dtypes.int) for _ in range(4)], fxn=kernel)[0]
  (call,) = compile_linear(out.linear_with_vars()[0]).src
  assert [u.addrspace is AddrSpace.ALU for u in call.src[0].src[1].src if u.op is Ops.PARAM] == [False, False, True]
