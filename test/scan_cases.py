"""Scans against a sequential loop, by the kind of their body. They are run as they come, and again on each lowering that takes them."""
from math import inf
import numpy as np
import pytest
from tinygrad import Tensor
from test.scan_helpers import add, affine, append_digits, compare, complex_affine, gates, ints, matmul, matrix_affine, mul, rotations, same
from test.scan_helpers import segmented, uniform, where

class LoneCases:
  @pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
  def test_axes(self, axis): compare(lambda scan, x: scan(x, add, axis, axis % 2 == 1), uniform(7, 3, 11))

  def test_product(self): compare(lambda scan, x: scan(x, mul, 0, True), gates(13, 2))

class PointwiseCases:
  @pytest.mark.parametrize("reverse", [False, True])
  @pytest.mark.parametrize("n", [2, 3, 5, 8, 17, 23])
  def test_affine(self, n, reverse):
    # each length runs both ways, and takes its gradient one way
    compare(lambda scan, a, b: scan((a, b), affine, 1, reverse)[1], gates(3, n), uniform(3, n), order=int(reverse == n % 2))

  def test_complex(self): compare(lambda scan, *xs: scan(xs, complex_affine)[2:], *[uniform(7, seed=i) for i in range(4)])

  def test_int_digits(self): compare(lambda scan, x, p: scan((x, p), append_digits, 0, True), ints(8, 2, high=9), np.full((8, 2), 10, np.int32))

  def test_bool(self): compare(lambda scan, x: scan(x, lambda a, b: a ^ b, -1), uniform(2, 13) > 0)

  def test_bool_leaf_rides_along(self): compare(lambda scan, f, x: scan((f, x), segmented), uniform(13, seed=1) > .5, uniform(13))

  def test_broadcast_leaves(self):
    def fn(l, r): return {"h": r["a"][..., None] * l["h"] + r["h"], "a": l["a"] * r["a"]}
    compare(lambda scan, a, h: scan({"a": a, "h": h}, fn, 1), gates(2, 7), uniform(2, 7, 3))

  def test_captured_second_order(self):
    compare(lambda scan, x, w: scan(x, lambda a, b: a + b + w.exp() * a * b), uniform(7, 3) / 4, uniform(3), order=2)

  @pytest.mark.parametrize("n,exclusive,reverse", [(7, False, True), (7, True, False)])
  def test_initial(self, n, exclusive, reverse):
    compare(lambda scan, a, b, h: scan((a, b), affine, 1, reverse, initial=(1, h), exclusive=exclusive), gates(2, n, 3), uniform(2, n, 3), uniform(3))

  def test_padding_stays_out_of_gradients(self):
    # the derivative of this fn is infinite at zero
    compare(lambda scan, x: scan(x, lambda a, b: (a.sqrt() + b.sqrt()) ** 2), gates(7), order=2)

  def test_keeps_negative_zero(self):
    assert np.signbit(Tensor([-0.0] * 7).associative_scan(lambda a, b: where(a < b, b, a)).numpy()).all()

  def test_where_stops_an_infinite_gradient(self):
    x = Tensor([1., 2, 3, 4]).realize()
    y = Tensor.associative_scan((Tensor([True, False, True, False]), x), segmented)[1]
    same(y.gradient(x, gradient=Tensor([1, 1, 1, inf]))[0], [2, 1, inf, inf])
    same(y, [1, 3, 3, 7])

class SliceCases:
  def test_matrix_product(self): compare(lambda scan, x: scan(x, matmul), rotations(5, 3))

  def test_matrix_affine(self): compare(lambda scan, a, b: scan((a, b), matrix_affine, 1, True), rotations(2, 3, 2), uniform(2, 3, 2))

  def test_matrix_affine_from_constants(self):
    def fn(l, r): return r[0] @ l[0], r[0] @ l[1] + r[1]
    compare(lambda scan, a, b: scan((a, b), fn, initial=(Tensor.eye(2), 0)), rotations(8, 2), uniform(8, 2, 1),
            reference=lambda scan, a, b: scan((a, b), fn))

  def test_captured_matrix(self): compare(lambda scan, x, w: scan(x, lambda a, b: a @ w @ b), rotations(6, 2), rotations(2))
