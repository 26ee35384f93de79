"""A symbolic estimate does not grow with the kernel's ops. It is printed recursively, for the kernel's key."""
from tinygrad import Device, Tensor, Variable
from tinygrad.codegen import to_program

def test_many_ops_in_a_loop_of_variable_length():
  y = Tensor.empty(4)[:Variable("n", 1, 4).bind(3)]
  for i in range(40): y = (y * y).maximum(i)
  linear, _ = y.contiguous().linear_with_vars()
  ops = to_program(linear.src[-1].src[0], Device.default.renderer).src[0].arg.estimates.ops
  assert len(ops.toposort()) < 20
