"""associative_scan and the cumulative ops against torch: its own cumulative ops, and a sequential loop for any other fn."""
import math
import numpy as np
import pytest
import torch
from tinygrad import Tensor, dtypes
from test.scan_helpers import add, affine, append_digits, compare, complex_affine, forced, gates, lowerings, matmul, matrix_affine, mul
from test.scan_helpers import rotations, segmented, uniform, where

inf, nan = math.inf, math.nan
LENGTHS = [0, 1, 2, 3, 5, 8, 17, 23]

@pytest.fixture(params=lowerings())
def lowering(request):
  with forced(request.param): yield request.param

def ints(*shape, high=100): return np.random.default_rng(0).integers(-high, high, shape, dtype=np.int32)
def same(got, want): np.testing.assert_allclose(got.numpy(), want, rtol=2e-4, atol=1e-6)

@pytest.mark.usefixtures("lowering")
class TestEveryLowering:
  @pytest.mark.parametrize("reverse", [False, True])
  @pytest.mark.parametrize("n", LENGTHS)
  def test_affine(self, n, reverse):
    # each length runs both ways, and takes its gradient one way
    compare(lambda scan, a, b: scan((a, b), affine, 1, reverse)[1], gates(3, n), uniform(3, n), order=int(reverse == n % 2))

  @pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
  def test_axes(self, axis): compare(lambda scan, x: scan(x, add, axis, axis % 2 == 1), uniform(7, 3, 11))

  def test_product(self): compare(lambda scan, x: scan(x, mul, 0, True), gates(13, 2))
  def test_matrix_product(self): compare(lambda scan, x: scan(x, matmul), rotations(5, 3))
  def test_matrix_affine(self): compare(lambda scan, a, b: scan((a, b), matrix_affine, 1, True), rotations(2, 3, 2), uniform(2, 3, 2))
  def test_complex(self): compare(lambda scan, *xs: scan(xs, complex_affine)[2:], *[uniform(7, seed=i) for i in range(4)])
  def test_int_digits(self): compare(lambda scan, x, p: scan((x, p), append_digits, 0, True), ints(8, 2, high=9), np.full((8, 2), 10, np.int32))
  def test_bool(self): compare(lambda scan, x: scan(x, lambda a, b: a ^ b, -1), uniform(2, 13) > 0)
  def test_bool_leaf_rides_along(self): compare(lambda scan, f, x: scan((f, x), segmented), uniform(13, seed=1) > .5, uniform(13))

  def test_broadcast_leaves(self):
    def fn(l, r): return {"h": r["a"][..., None] * l["h"] + r["h"], "a": l["a"] * r["a"]}
    compare(lambda scan, a, h: scan({"a": a, "h": h}, fn, 1), gates(2, 7), uniform(2, 7, 3))

  def test_captured_second_order(self):
    compare(lambda scan, x, w: scan(x, lambda a, b: a + b + w.exp() * a * b), uniform(7, 3) / 4, uniform(3), order=2)

  @pytest.mark.parametrize("n,exclusive,reverse", [(1, False, False), (1, True, True), (7, False, True), (7, True, False)])
  def test_initial(self, n, exclusive, reverse):
    compare(lambda scan, a, b, h: scan((a, b), affine, 1, reverse, initial=(1, h), exclusive=exclusive), gates(2, n, 3), uniform(2, n, 3), uniform(3))

  def test_padding_stays_out_of_gradients(self):
    # the derivative of this fn is infinite at zero
    compare(lambda scan, x: scan(x, lambda a, b: (a.sqrt() + b.sqrt()) ** 2), gates(7), order=2)

  def test_keeps_negative_zero(self):
    assert np.signbit(Tensor([-0.0] * 7).associative_scan(lambda a, b: where(a < b, b, a)).numpy()).all()

class TestGeneral:
  def test_matrix_second_order(self): compare(lambda scan, x: scan(x, matmul, 0, True), rotations(6, 2), order=2)
  def test_captured_matrix(self): compare(lambda scan, x, w: scan(x, lambda a, b: a @ w @ b), rotations(6, 2), rotations(2), order=2)
  def test_log_matmul(self): compare(lambda scan, x: scan(x, lambda a, b: (a.unsqueeze(-1) + b.unsqueeze(-3)).logsumexp(-2)), uniform(9, 3, 3))
  def test_state_packed_in_an_axis(self):
    def fn(l, r): return (torch.stack if isinstance(l, torch.Tensor) else Tensor.stack)(affine((l[:, 0], l[:, 1]), (r[:, 0], r[:, 1])), dim=1)
    compare(lambda scan, x: scan(x, fn), uniform(9, 2))
  def test_transposed_leaf(self):
    def fn(l, r): return l[0] * r[0], r[0].transpose(1, 2) * l[1] + r[1]
    compare(lambda scan, a, b: scan((a, b), fn), gates(9, 3, 3), uniform(9, 3, 3))
  def test_views_as_input(self):
    compare(lambda scan, a, b: scan((a.T.flip(0)[1:], b[::2].expand(4, 4).T), affine, 1), gates(4, 5), uniform(8))
  def test_other_axis_empty(self): compare(lambda scan, a, b: scan((a, b), affine), gates(5, 0), uniform(5, 0))
  def test_one_leaf_empty(self): compare(lambda scan, a, b: scan((a, b), lambda l, r: (l[0] + r[0], l[1] * r[1])), gates(5, 0), uniform(5))
  def test_zero_dim(self):
    y = (x := Tensor(3.0, dtype=dtypes.float).clone()).associative_scan(mul, initial=2)
    assert (y.shape, y.item(), y.gradient(x)[0].item()) == ((), 6, 2)

  # a shape on each side of each rule that picks a plan
  @pytest.mark.parametrize("shape", [(2, 300, 7), (2, 300, 8), (1, 10922, 48), (1, 10923, 48), (1, 10923, 49), (3, 25000, 7), (4, 25000, 7),
                                     (5, 70, 1025)])
  def test_affine_around_thresholds(self, shape): compare(lambda scan, a, b: scan((a, b), affine, 1, True)[1], gates(*shape), uniform(*shape))
  @pytest.mark.parametrize("n", [512, 513, 2**18-1, 2**18, 2**19-1, 2**19, 2**19+1, 2**19+9])
  def test_cumsum_around_thresholds(self, n): compare(lambda _, x: x.cumsum(0), uniform(n))
  @pytest.mark.parametrize("n", [2**15-1, 2**15])
  def test_logcumsumexp_around_thresholds(self, n): compare(lambda _, x: x.logcumsumexp(0), uniform(n))
  @pytest.mark.parametrize("shape", [(4, 2**14+1), (5, 2**14+1), (255, 9), (256, 9), (257, 9), (2**22-1,), (2**22,), (2**20, 64), (2**20+1, 64)])
  def test_int_cumsum_around_thresholds(self, shape):
    x = ints(*shape)
    np.testing.assert_array_equal(Tensor(x).cumsum(0).numpy(), x.cumsum(0, dtype=np.int32))

CUMULATIVE = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]

def cumulative(op, axis):
  def program(_, x): return tuple(y) if isinstance(y := getattr(x, op)(axis), tuple) else y
  return program

@pytest.mark.parametrize("op", CUMULATIVE)
class TestCumulative:
  @pytest.mark.parametrize("shape,axis", [((), 0), ((0,), 0), ((2, 0), 0), ((1,), -1), ((2, 3), 1), ((5, 17, 3), -2),
                                          ((1031, 9), 0), ((3, 174767), 1)])
  def test_shapes(self, op, shape, axis):
    # no two values are equal, as torch breaks a tie the other way
    x = np.random.default_rng(0).permutation(np.linspace(.98, 1.02, math.prod(shape), dtype=np.float32)).reshape(shape)
    compare(cumulative(op, axis), x, tol=1e-3 if op == "cumprod" else 1e-4)
  def test_every_lowering(self, op, lowering): compare(cumulative(op, 1), uniform(2, 13))
  def test_second_order(self, op):
    compare(lambda _, x: getattr(x * x, op)(0)[0 if op in ("cummax", "cummin") else slice(None)] ** 2, uniform(6), order=2)

class TestCompaction:
  @pytest.mark.parametrize("shape", [(0,), (256,), (257,), (3, 1009)])
  def test_masked_select(self, shape): compare(lambda _, x, m: (x * x).masked_select(m), uniform(*shape), uniform(*shape, seed=1) > 0, order=2)
  @pytest.mark.parametrize("size", [0, 7, 2000])
  @pytest.mark.parametrize("n", [100, 1000])
  def test_masked_select_size(self, n, size):
    def reference(_, x, m): return torch.cat([x.masked_select(m), torch.full((size,), -1.)])[:size]
    compare(lambda _, x, m: x.masked_select(m, size=size, fill_value=-1), uniform(n), uniform(n, seed=1) > 0, reference=reference)
  @pytest.mark.parametrize("keep", [False, True])
  def test_all_or_none(self, keep): compare(lambda _, x, m: x.masked_select(m), ints(1000), np.array([keep]))
  @pytest.mark.parametrize("shape", [(1000,), (7, 11, 13)])
  def test_nonzero(self, shape): compare(lambda _, x: x.nonzero(), ints(*shape, high=2))
  def test_deviceless(self): same(Tensor.arange(1000).masked_select(Tensor.arange(1000) % 3 == 0), np.arange(0, 1000, 3))

# each case is run as it is, and as the start of an axis that is long enough for one pass and for chunks
@pytest.mark.parametrize("length", [0, 1000, 2**19])
class TestKnownValues:
  @pytest.fixture(autouse=True)
  def _length(self, length): self.length = length
  def long(self, values, fill, dtype=np.float32): return Tensor(np.array(values + [fill] * self.length, dtype))

  def test_append_digits(self):
    same(Tensor.associative_scan((self.long([1, 2, 3, 4], 0, np.int32), self.long([10] * 4, 1, np.int32)), append_digits, reverse=True)[0][:4],
         [4321, 432, 43, 4])
  def test_affine_reverse(self):
    same(Tensor.associative_scan((self.long([1, 1.5, .8, 2], 1), self.long([1, -1, .5, 2], 0)), affine, reverse=True)[1][:4], [3.15, 2.15, 2.1, 2])
  def test_affine_initial(self):
    same(Tensor.associative_scan((self.long([.5] * 3, .5), self.long([1, 2, 3], 0)), affine, initial=(1, 8))[1][:3], [5, 4.5, 5.25])
  def test_captured(self):
    w = Tensor([.5])
    total = self.long([1, 2, 3, 4], 0).associative_scan(lambda a, b: a + b + w * a * b)[:4].sum()
    same(total.gradient(w)[0], [122])
    same(total, 61)
  def test_bool_or(self):
    assert self.long([0, 1, 0, 0], 0, bool).associative_scan(lambda a, b: a | b).tolist() == [False] + [True] * (3 + self.length)
  def test_segmented(self):
    same(Tensor.associative_scan((self.long([1, 0, 0, 1, 0], 0, bool), self.long([1, 2, 3, 4, 5], 0)), segmented)[1][:5], [1, 3, 6, 4, 9])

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
  @pytest.mark.parametrize("lowering", [name for name in lowerings() if name != "tree"], indirect=True)
  def test_cumsum_is_monotone_in_every_loop(self, lowering): self.check_monotone((5, 203))

  def test_same_bits_every_run(self):
    a, b = Tensor(gates(2**19)).realize(), Tensor(uniform(2**19)).realize()
    assert len({Tensor.associative_scan((a, b), affine)[1].numpy().tobytes() for _ in range(3)}) == 1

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
