"""The gradient of a @function that holds a custom kernel."""
from tinygrad import Tensor, UOp, function
from tinygrad.uop.ops import KernelInfo

def triple(x):
  def kernel(out, a, b, c):
    i = UOp.range(out.shape[0], 0)
    return out[i].store(a[i] + b[i] + c[i]).end(i).sink(arg=KernelInfo(name="sum_of_three"))
  return Tensor.invalids(*x.shape, dtype=x.dtype).custom_kernel(x, x, x, fxn=kernel, grad_fxn=lambda dy, _: (None, dy, dy, dy))[0]

def test_kernel_with_more_arguments_than_the_function():
  x = Tensor([1., 2]).realize()
  assert function(lambda x: triple(x).square())(x).sum().gradient(x)[0].tolist() == [18, 36]
