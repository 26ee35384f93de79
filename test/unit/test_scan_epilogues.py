"""The elementwise ops and the store that follow a scan run inside its kernel."""
import pytest
from tinygrad import Device, Tensor
from test.scan_helpers import add, h, kernels

empty = Tensor.empty

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

@pytest.mark.parametrize("shape,axis", [((2**14, 4099), 1), ((4099, 2**14), 0), ((2, 2048, 2**13), 1)])
@pytest.mark.parametrize("kwargs", [{}, {"reverse": True}, {"initial": (1, 2)}, {"initial": (1, 2), "exclusive": True}])
def test_one_with_enough_lanes(shape, axis, kwargs): assert len(kernels(h(empty(shape), empty(shape), axis=axis, **kwargs))) == 1

def test_elementwise_ops_after_a_scan_take_no_kernel(): assert len(kernels(h(empty(99, 64), empty(99, 64)).relu() * empty(99, 64))) == 1

@pytest.mark.parametrize("n", [2, 1000, 2**19 + 1, 2**24, 2**31 + 5])
def test_at_most_three_at_any_length(n):
  assert len(kernels(h(empty(n), empty(n), initial=(1, empty(()))))) <= 3
  assert len(kernels(empty(n).associative_scan(add))) <= 3

@pytest.mark.parametrize("shape,most", [((1000, 2**14), 1), ((2**22,), 3)])
def test_backward_is_a_loop_kernel_too(shape, most):
  y = h(a := empty(shape), b := empty(shape))
  assert len(kernels(y, *y.gradient(a, b, gradient=empty(shape)))) == 2 * most
