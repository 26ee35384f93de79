from tinygrad import Tensor, UOp
from tinygrad.engine.realize import compile_linear
from tinygrad.uop.ops import KernelInfo

def doubled(x):
  def kernel(out, unused, x):
    i = UOp.range(4, 0)
    return out[i].store(x[i] * 2).end(i).sink(arg=KernelInfo(name="gap"))
  return Tensor.custom_kernel(x.empty_like(), x.empty_like(), x, fxn=kernel)[0]

def test_a_buffer_that_is_optimized_out(): assert doubled(Tensor([1, 2, 3, 4])).tolist() == [2, 4, 6, 8]

def test_the_signature_has_no_gap():
  call, = compile_linear(doubled(Tensor.empty(4)).linear_with_vars()[0]).src
  assert [slot for _, slot, _, shape in call.src[0].to_elf().signature if shape] == [0, 1]
