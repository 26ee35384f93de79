"""The cumulative ops on long axes: accuracy, and a length on each side of each rule that picks a plan."""
import numpy as np
import pytest
from tinygrad import Context, Tensor, dtypes
from test.scan_helpers import add, compare, ints, same, uniform
from test.scan_lowerings import forced, lowerings

@pytest.mark.parametrize("n", [512, 513, 2**18-1, 2**18, 2**19-1, 2**19, 2**19+1, 2**19+9])
def test_cumsum_around_thresholds(n): compare(lambda _, x: x.cumsum(0), uniform(n))

@pytest.mark.parametrize("n", [2**15-1, 2**15])
def test_logcumsumexp_around_thresholds(n): compare(lambda _, x: x.logcumsumexp(0), uniform(n))

@pytest.mark.parametrize("shape", [(4, 2**14+1), (5, 2**14+1), (255, 9), (256, 9), (257, 9), (2**22-1,), (2**22,), (2**20, 64), (2**20+1, 64)])
def test_int_cumsum_around_thresholds(shape):
  x = ints(*shape)
  np.testing.assert_array_equal(Tensor(x).cumsum(0).numpy(), x.cumsum(0, dtype=np.int32))

@pytest.mark.parametrize("op", ["cummax", "cummin"])
@pytest.mark.parametrize("threads,n", [(2, 2**12 + 5), (8, 2**19 + 5)])
def test_extremes_keep_the_first_of_a_tie_and_stop_at_nan(op, threads, n):
  x = (ints(2, n, high=3) + np.arange(n) // (5 if op == "cummax" else -5)).astype(np.float32)
  x[1, n // 2] = np.nan
  with Context(NUM_CPU_THREADS=threads): values, indices = [y.numpy() for y in getattr(Tensor(x), op)(1)]
  want = (np.maximum if op == "cummax" else np.minimum).accumulate(x, 1)
  np.testing.assert_array_equal(values, want)
  is_new = np.diff(np.nan_to_num(want, nan=1e9), prepend=np.inf) != 0
  np.testing.assert_array_equal(indices, np.maximum.accumulate(is_new * np.arange(n), axis=1))

def test_a_zero_in_a_long_product_has_a_gradient():
  x = uniform(2**12 + 1, low=.99, high=1.01)
  x[2**11] = 0
  compare(lambda _, x: x.cumprod(0), x)

@pytest.mark.parametrize("low,high", [(1 - 2e-4, 1 + 2e-4), (1 - 2e-5, 1 + 2e-5), (1 - 1e-4, 1)])
def test_a_product_near_one_drifts_within_its_bound(low, high):
  x = uniform(2**18, low=low, high=high)
  want = x.astype(np.float64).cumprod()
  np.testing.assert_allclose(Tensor(x).cumprod(0).numpy(), want, rtol=1e-8 * len(x))
  np.testing.assert_allclose(Tensor(x).log().cumsum(0).exp().numpy(), want, rtol=2e-5)

def test_a_product_in_chunks_drifts_within_the_same_bound():
  x = uniform(2**21, low=1 - 2e-5, high=1 + 2e-5)
  np.testing.assert_allclose(Tensor(x).cumprod(0).numpy(), x.astype(np.float64).cumprod(), rtol=1e-8 * len(x))

class TestAccuracy:
  @pytest.mark.parametrize("shape,bound", [((1, 2**22), 2e-6), ((1, 2**16), 5e-7), ((8, 2**16), 5e-7)])
  @pytest.mark.parametrize("seed", range(8))
  def test_float32_cumsum(self, shape, bound, seed):
    x = uniform(*shape, low=0, seed=seed)
    want = x.astype(np.float64).cumsum(1)
    assert (np.abs(Tensor(x).cumsum(1).numpy() - want) / want[:, -1:]).max() <= bound

  @pytest.mark.parametrize("dtype,bound", [(dtypes.half, 1), (dtypes.bfloat16, 8)])
  def test_narrow_floats_round_once(self, dtype, bound):
    assert (y := Tensor.ones(4096, dtype=dtype).cumsum()).dtype == dtype
    assert np.abs(y.numpy() - np.arange(1, 4097)).max() <= bound

  @pytest.mark.parametrize("shape", [(4, 2000), (1, 2000, 16)])
  def test_fused_input_is_rounded_before_it_is_scanned(self, shape):
    x, big = Tensor(small := uniform(*shape).round(0) + 2**23).realize(), Tensor.full(shape, 2.**23).realize()
    for y in x - 2**23, x - big: np.testing.assert_array_equal(y.cumsum(1).numpy(), (small - 2**23).cumsum(1))
    same((Tensor.full(shape, 2.**60).realize() * 2.**-60).cumprod(1), np.ones(shape))

  def test_long_logcumsumexp(self): same(Tensor.zeros(2**22).logcumsumexp(), np.log(np.arange(1, 2**22 + 1)))

  def check_monotone(self, shape):
    x = uniform(*shape, low=0) ** 8 * (uniform(*shape, seed=1) > 0)
    steps = np.diff(Tensor(x).cumsum(1).numpy(), axis=1)
    assert (steps >= 0).all() and (steps[x[:, 1:] == 0] == 0).all()
  @pytest.mark.parametrize("shape", [(1, 500), (9, 5003), (2, 5003, 19), (1, 2**20 + 3), (1, 2**16 + 1, 9)])
  def test_cumsum_is_monotone(self, shape): self.check_monotone(shape)
  # the ones left out are for other bodies: a cumsum gets them only by force
  @pytest.mark.parametrize("lowering", [name for name in lowerings("lone") if name not in ("unrolled", "chunked slices", "batched", "tree")])
  def test_cumsum_is_monotone_in_every_loop(self, lowering):
    with forced(lowering): self.check_monotone((5, 203))

  def test_multinomial_never_draws_probability_zero(self):
    Tensor.manual_seed(0)
    weights = uniform(3000, low=0) * (uniform(3000, seed=1) > 0)
    drawn = Tensor(weights).multinomial(2000, replacement=True).numpy()
    assert (weights[drawn] > 0).all() and abs(drawn.mean() - np.average(np.arange(3000), weights=weights)) < 80

  @pytest.mark.parametrize("exclusive", [0, 1])
  @pytest.mark.parametrize("reverse", [0, 1])
  def test_onnx_cumsum(self, exclusive, reverse):
    from tinygrad.nn.onnx import onnx_ops
    compare(lambda _, x: onnx_ops["CumSum"](x, 1, exclusive, reverse), ints(2, 700),
            reference=lambda scan, x: scan(x, add, 1, reverse, initial=0, exclusive=exclusive))
