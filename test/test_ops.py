"""associative_scan, cumsum and cumprod against torch: its own cumulative ops, and a sequential loop for any other fn."""
import numpy as np
import pytest
import torch
from tinygrad import Tensor, dtypes
from test.scan_cases import LoneCases, PointwiseCases, SliceCases
from test.scan_helpers import affine, append_digits, compare, gates, ints, long, matmul, mul, rotations, same, segmented, uniform

class TestValues(LoneCases, PointwiseCases, SliceCases):
  @pytest.mark.parametrize("reverse", [False, True])
  @pytest.mark.parametrize("n", [0, 1])
  def test_nothing_to_combine(self, n, reverse): compare(lambda scan, a, b: scan((a, b), affine, 1, reverse)[1], gates(3, n), uniform(3, n))

  @pytest.mark.parametrize("exclusive", [False, True])
  def test_initial_and_one_element(self, exclusive):
    compare(lambda scan, a, b, s: scan((a, b), affine, 1, exclusive, initial=(1, s), exclusive=exclusive), gates(2, 1), uniform(2, 1), uniform(2))

  def test_captured_matrix_second_order(self): compare(lambda scan, x, w: scan(x, lambda a, b: a @ w @ b), rotations(6, 2), rotations(2), order=2)

  def test_captured_tensors_with_no_device_get_gradients(self):
    w, m, x = Tensor(.5, dtype=dtypes.float), Tensor.eye(1), Tensor([1., 2, 3, 4])
    same(x.associative_scan(lambda a, b: a + b + w * a * b).sum().gradient(w)[0], 122)
    same(x.reshape(4, 1, 1).expand(4, 2, 1).associative_scan(lambda a, b: a @ m @ b.max(1, keepdim=True)).sum().gradient(m)[0], [[172]])

  def test_matrix_second_order(self): compare(lambda scan, x: scan(x, matmul, 0, True), rotations(6, 2), order=2)

  def test_log_matmul(self): compare(lambda scan, x: scan(x, lambda a, b: (a.unsqueeze(-1) + b.unsqueeze(-3)).logsumexp(-2)), uniform(9, 3, 3))

  def test_state_packed_in_an_axis(self):
    def fn(l, r): return (torch.stack if isinstance(l, torch.Tensor) else Tensor.stack)(affine((l[:, 0], l[:, 1]), (r[:, 0], r[:, 1])), dim=1)
    compare(lambda scan, x: scan(x, fn), uniform(9, 2))

  def test_transposed_leaf(self):
    def fn(l, r): return l[0] * r[0], r[0].transpose(1, 2) * l[1] + r[1]
    compare(lambda scan, a, b: scan((a, b), fn), gates(9, 3, 3), uniform(9, 3, 3))

  def test_views_as_input(self):
    compare(lambda scan, a, b: scan((a.T.flip(0)[1:], b[::2].expand(4, 4).T), affine, 1), gates(4, 5), uniform(8))

  @pytest.mark.parametrize("shape", [(1024,), (16, 64)])
  def test_view_that_is_not_aligned(self, shape): compare(lambda scan, x: scan(x[1:].contiguous().reshape(shape), mul, -1), gates(1025))

  @pytest.mark.parametrize("fn", [mul, lambda a, b: a[:, Tensor([0, 1])] * b])
  def test_reading_the_result_keeps_its_gradient(self, fn):
    y = (x := Tensor.ones(5, 2).realize()).associative_scan(fn)
    same(y.max(), 1)
    same(y.sum().gradient(x)[0][:, 0], [5, 4, 3, 2, 1])

  def test_other_axis_empty(self): compare(lambda scan, a, b: scan((a, b), affine), gates(5, 0), uniform(5, 0))

  def test_one_leaf_empty(self): compare(lambda scan, a, b: scan((a, b), lambda l, r: (l[0] + r[0], l[1] * r[1])), gates(5, 0), uniform(5))

  def test_zero_dim(self):
    y = (x := Tensor(3.0, dtype=dtypes.float).clone()).associative_scan(mul, initial=2)
    assert (y.shape, y.item(), y.gradient(x)[0].item()) == ((), 6, 2)

  def test_long_cumprod(self): compare(lambda _, x: x.cumprod(1), uniform(128, 600, low=.98, high=1.02), tol=1e-3)
  def test_long_int_cumsum(self): compare(lambda _, x: x.cumsum(0), ints(600, 128))

@pytest.mark.parametrize("length", [0, 1000, 2**19])
class TestKnownValues:
  """Each case is run as it is, and as the start of an axis that is long enough for one pass and for chunks."""
  @pytest.fixture(autouse=True)
  def _length(self, length): self.length = length
  def long(self, values, fill, dtype=np.float32): return long(values, fill, self.length, dtype)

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
