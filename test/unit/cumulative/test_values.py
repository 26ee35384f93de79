"""The cumulative ops against torch, and on the values that are easy to get wrong."""
import math
from math import inf, nan
import numpy as np
import pytest
from tinygrad import Tensor, Variable, dtypes
from test.scan_helpers import CUMULATIVE, compare, cumulative, leaves, long, same, uniform

@pytest.mark.parametrize("op", CUMULATIVE)
class TestCumulative:
  @pytest.mark.parametrize("shape,axis", [((), 0), ((0,), 0), ((2, 0), 0), ((1,), -1), ((2, 3), 1), ((5, 17, 3), -2),
                                          ((1031, 9), 0), ((3, 174767), 1)])
  def test_shapes(self, op, shape, axis):
    # no two values are equal, as torch breaks a tie the other way
    x = np.random.default_rng(0).permutation(np.linspace(.98, 1.02, math.prod(shape), dtype=np.float32)).reshape(shape)
    compare(cumulative(op, axis), x, tol=1e-3 if op == "cumprod" else 1e-4)
  def test_second_order(self, op):
    compare(lambda _, x: getattr(x * x, op)(0)[0 if op in ("cummax", "cummin") else slice(None)] ** 2, uniform(6), order=2)
  def test_one_element_is_a_new_tensor(self, op):
    x = Tensor([[1., 2, 3]]).realize()
    y = leaves(getattr(x, op)(0))[0].realize()
    y += 1
    assert (y.tolist(), x.tolist()) == ([[2, 3, 4]], [[1, 2, 3]])

@pytest.mark.parametrize("n", [0, 3])
def test_variable_that_may_be_zero(n): assert Tensor.ones(512).contiguous()[:Variable("n", 0, 512).bind(n)].cumsum().sum().item() == n * (n + 1) // 2

@pytest.mark.parametrize("op", ["cummax", "cummin"])
def test_indices_that_would_wrap_raise(op):
  assert getattr(Tensor.empty(2**31), op)()[1].dtype == dtypes.int32
  with pytest.raises(OverflowError, match="int32"): getattr(Tensor.empty(2**31 + 1), op)()

@pytest.mark.parametrize("length", [0, 1000, 2**19])
class TestKnownValues:
  """Each case is run as it is, and as the start of an axis that is long enough for one pass and for chunks."""
  @pytest.fixture(autouse=True)
  def _length(self, length): self.length = length
  def long(self, values, fill, dtype=np.float32): return long(values, fill, self.length, dtype)

  def test_logcumsumexp_negative_infinity(self):
    y = (x := self.long([-inf, -inf, 1], -inf)).logcumsumexp()
    same(y[-1].gradient(x)[0], [0, 0, 1] + [0] * self.length)
    same(y, [-inf, -inf, 1] + [1] * self.length)

  def test_logcumsumexp_infinity(self): same(self.long([1, inf, 2], inf).logcumsumexp(), [1, inf, inf] + [inf] * self.length)

  def test_logcumsumexp_nan(self): same(self.long([1, nan, 2], 0).logcumsumexp(), [1, nan, nan] + [nan] * self.length)

  def test_logcumsumexp_unsigned(self): same(self.long([2, 1, 3], 0, np.uint8).logcumsumexp()[:3], [2, 2.3133, 3.4076])

  def test_logcumsumexp_bool(self): same(self.long([0, 1, 0], 0, bool).logcumsumexp()[:3], np.log([1, 1 + math.e, 2 + math.e]))

  def test_logcumsumexp_tie_gradient(self):
    x = self.long([5, 5], 5)
    same(x.logcumsumexp()[-1].gradient(x)[0] * len(x), [1] * len(x))

  @pytest.mark.parametrize("op,sign", [("cummax", 1), ("cummin", -1)])
  def test_nan_sticks(self, op, sign):
    values, indices = getattr(self.long([1, 3, nan, 5, nan], 9) * sign, op)()
    same(values * sign, [1, 3, nan, nan, nan] + [nan] * self.length)
    same(indices, [0, 1, 2, 2, 2] + [2] * self.length)
    same(getattr(self.long([nan, 1, 2], 9) * sign, op)()[1], [0] * (3 + self.length))

  @pytest.mark.parametrize("op", ["cummax", "cummin"])
  def test_tie_goes_to_the_first(self, op):
    values, indices = getattr(x := self.long([2, 2, 2], 2), op)()
    same(values.sum().gradient(x)[0], [len(x)] + [0] * (len(x) - 1))
    same(indices, [0] * len(x))

  def test_cummin_unsigned_and_bool(self):
    same(self.long([200, 255, 0], 7, np.uint8).cummin()[0], [200, 200, 0] + [0] * self.length)
    assert self.long([1, 0, 1], 1, bool).cummin()[0].tolist() == [True] + [False] * (2 + self.length)

  @pytest.mark.parametrize("dtype", [dtypes.fp8e4m3, dtypes.fp8e5m2, dtypes.bfloat16])
  def test_narrow_floats(self, dtype):
    x = self.long([-2, -3, -1], -4).cast(dtype).realize()
    same(x.cummax()[0], [-2, -2, -1] + [-1] * self.length)
    same(x.cummin()[1][:3], [0, 1, 1])
    same(x.logcumsumexp().realize()[:3], Tensor(np.logaddexp.accumulate(np.float32([-2, -3, -1]))).cast(dtype).realize().numpy())

  @pytest.mark.parametrize("values,gradient", [([1e-30, 1e-30, 1e30], [2, 1, 0]), ([2, 0, 3, 4], [1, 32, 0, 0])])
  def test_cumprod_gradient(self, values, gradient):
    x = self.long(values, 0)
    same(x.cumprod(0).sum().gradient(x)[0], gradient + [0] * self.length)

  def test_deviceless_ones(self): same(Tensor.ones(513 + self.length, buffer=False).cumsum(0), np.arange(1, 514 + self.length))

  @pytest.mark.parametrize("op,values,gradient", [("cumprod", [2, 3, nan], [3, 2, 0]), ("cumprod", [2, 3, 1e30, 1e30, 2], [3, 2, 0, 0, 0]),
                                                  ("logcumsumexp", [2, 3, nan], [.26894, .73106, 0]), ("cummax", [2, 3, nan], [0, 1, 0]),
                                                  ("logcumsumexp", [2, 3, inf], [.26894, .73106, 0])])
  def test_output_with_no_gradient_adds_none(self, op, values, gradient):
    x = self.long(values, 2)
    same(leaves(getattr(x, op)(0))[0][1].gradient(x)[0], gradient + [0] * self.length)

  def test_nan_output_has_a_nan_gradient(self):
    x = self.long([2, nan, 3], 2)
    assert x.logcumsumexp()[2].gradient(x)[0][:3].isnan().all().item()
