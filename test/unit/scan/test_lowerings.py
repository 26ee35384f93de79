"""The same cases on every lowering that takes them."""
import pytest
from tinygrad import Tensor
from test.scan_cases import LoneCases, PointwiseCases, SliceCases
from test.scan_helpers import CUMULATIVE, compare, cumulative, kernels, matmul, uniform
from test.scan_lowerings import forced, lowerings

empty = Tensor.empty

@pytest.fixture
def lowering(request):
  with forced(request.param): yield

def on_each(body): return pytest.mark.parametrize("lowering", lowerings(body), indirect=True)

@on_each("lone")
@pytest.mark.usefixtures("lowering")
class TestLone(LoneCases): pass

@on_each("pointwise")
@pytest.mark.usefixtures("lowering")
class TestPointwise(PointwiseCases):
  @pytest.mark.parametrize("op", CUMULATIVE)
  def test_cumulative(self, op): compare(cumulative(op, 1), uniform(2, 13))

@on_each("slices")
@pytest.mark.usefixtures("lowering")
class TestSlices(SliceCases): pass

@pytest.mark.parametrize("name", ["pooled", "chunked"])
def test_a_lowering_that_did_not_run_fails_the_test(name):
  with pytest.raises(AssertionError, match="no scan took"), forced(name): kernels(empty(9, 2, 2).associative_scan(matmul))
