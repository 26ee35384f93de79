"""Kernel counts and op counts of the cumulative ops."""
import pytest
from tinygrad import Tensor, dtypes
from test.scan_helpers import CUMULATIVE, h, kernels, leaves, op_count

empty = Tensor.empty

@pytest.mark.parametrize("op", CUMULATIVE)
@pytest.mark.parametrize("dtype", [dtypes.float, dtypes.half])
def test_cumulative_ops_take_one(op, dtype): assert len(kernels(*leaves(getattr(empty(2**14, 1000, dtype=dtype), op)(1)))) == 1

@pytest.mark.parametrize("op", CUMULATIVE)
@pytest.mark.parametrize("n", [8, 512])
def test_short_scan_fuses_with_its_neighbours(op, n): assert len(kernels(leaves(getattr(empty(n) + 1, op)(0))[0] * empty(n))) == 1

@pytest.mark.parametrize("op", CUMULATIVE)
@pytest.mark.parametrize("n", [5, 600])
def test_deviceless_stays_deviceless_and_uop_is_the_same_node(op, n):
  for x in Tensor.arange(n), empty(n):
    for y, u in zip(leaves(getattr(x, op)(0)), leaves(getattr(x.uop, op)(0)), strict=True): assert y.uop is u and y.device == x.device

class TestLinearWork:
  def growth(self, make, n): return op_count(*make(10 * n)) / op_count(*make(n))

  @pytest.mark.parametrize("op", CUMULATIVE)
  def test_cumulative(self, op):
    def make(n):
      ys = leaves(getattr(x := empty(n), op)(0))
      return *ys, *ys[0].gradient(x, gradient=empty(n))
    assert 8 < self.growth(make, 2**22) < 12
  @pytest.mark.parametrize("exclusive", [False, True])
  def test_gradient_with_initial(self, exclusive):
    def make(n):
      a, b, start = empty(n, 64), empty(n, 64), empty(64)
      return h(a.exp(), a * b, initial=(1, start), exclusive=exclusive).gradient(a, b, start, gradient=empty(n, 64))
    assert self.growth(make, 100) < 12
  def test_deviceless(self): assert self.growth(lambda n: [Tensor.arange(n).cumsum().clone()], 2**22 + 1) < 12
