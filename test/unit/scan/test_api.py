"""Structures, dtypes and errors of associative_scan."""
import collections, pickle
import numpy as np
import pytest
from tinygrad import Tensor, Variable, dtypes
from test.scan_helpers import add, affine, matmul, rotations, supports

scan = Tensor.associative_scan
Pair = collections.namedtuple("Pair", "a b")

class TestStructure:
  def test_nesting_is_kept(self):
    def fn(l, r):
      assert isinstance(l["p"], Pair) and isinstance(l["q"], list)
      return {"q": (l["q"][0] | r["q"][0],), "p": [l["p"].a + r["p"].a, l["p"].b * r["p"].b]}
    xs = {"p": Pair(Tensor([1, 2, 3]), Tensor([[1.], [2], [3]])), "q": [Tensor([False, True, False])]}
    out = scan(xs, fn, initial={"q": [False], "p": (10, 2)})
    assert list(out) == ["p", "q"] and type(out["p"]) is Pair and type(out["q"]) is list
    assert (out["p"].a.tolist(), out["p"].b.tolist(), out["q"][0].tolist()) == ([11, 13, 16], [[2], [4], [12]], [False, True, True])

  def test_one_tensor_as_two_leaves(self):
    x = Tensor([1., 2, 3])
    h = scan((x, x), affine)[1]
    assert (h.sum().gradient(x)[0].tolist(), h.tolist()) == ([9, 8, 5], [1, 4, 15])

  @pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint8, dtypes.int64, dtypes.bool, dtypes.half, dtypes.bfloat16, dtypes.fp8e4m3,
                                     dtypes.double])
  def test_dtype_is_kept(self, dtype):
    if dtype == dtypes.double and not supports(dtype): pytest.skip("needs float64")
    seen = set()
    y = Tensor([1, 0, 1]).cast(dtype).associative_scan(lambda a, b: seen.add(a.dtype) or a + b)
    assert (y.dtype, y.tolist()) == (dtype, [1, 1, 1 if dtype == dtypes.bool else 2])
    assert seen == {dtypes.float32 if dtypes.is_float(dtype) and dtype != dtypes.double else dtype}

  @pytest.mark.parametrize("fn", [add, matmul])
  @pytest.mark.parametrize("n", [0, 1, 2, 3, 6])
  def test_fn_gets_a_batch_with_the_axis_in_place(self, fn, n):
    shapes = []
    y = Tensor.empty(4, n, 5, 5).associative_scan(lambda a, b: shapes.extend([a.shape, b.shape]) or fn(a, b).clone(), 1)
    assert y.shape == (4, n, 5, 5) and shapes and all(s[0] == 4 and s[1] >= 1 and s[2:] == (5, 5) for s in shapes)

  @pytest.mark.parametrize("shape", [(), (1, 3)])
  def test_one_element_is_a_new_tensor(self, shape):
    x = Tensor.ones(shape).contiguous().realize()
    y = x.associative_scan(add)
    (y.sum() + 2 * x.sum()).backward()
    assert (y.grad.mean().item(), x.grad.mean().item()) == (1, 3)
    y.realize()
    y += 1
    assert (y.realize().mean().item(), x.mean().item()) == (2, 1)

  @pytest.mark.parametrize("fn", [add, lambda a, b: (a + b).clone()])
  def test_assigns_keep_old_values(self, fn):
    x = Tensor([1., 1, 1]).realize()
    y = x.associative_scan(fn)
    old = y * 10
    y += 1
    assert (y.realize().tolist(), (old + x.assign(x * 5).max()).tolist()) == ([2, 3, 4], [15, 25, 35])

  def test_in_place_operator_on_an_operand(self):
    def fn(a, b):
      a += b
      return a
    x = Tensor([1., 2, 3, 4]).realize()
    for f in fn, lambda a, b: a.assign(a + b): assert (x.associative_scan(f).tolist(), x.tolist()) == ([1, 3, 6, 10], [1, 2, 3, 4])

  def test_lazy_and_on_the_same_device(self):
    y = Tensor([1., 2], device="PYTHON").associative_scan(add)
    assert not y.uop.is_realized and y.device == "PYTHON"

  def test_fn_is_not_called_later(self):
    xs, ws = Tensor([1., 1, 1]), [Tensor([0.]), Tensor([1.])]
    ys = [xs.associative_scan(lambda a, b: a + b + w) for w in ws]
    assert [y.sum().gradient(ws[0])[0].item() for y in ys] == [3, 0] and [y.tolist() for y in ys] == [[1, 2, 3], [1, 3, 5]]

  def test_captured_variable(self):
    x = Tensor([1, 1, 1]).realize()
    assert [x.associative_scan(lambda a, b: a + b + Tensor(Variable("v", 0, 9).bind(v))).tolist() for v in (1, 2)] == [[1, 3, 5], [1, 4, 7]]

  def test_lazy_scan_pickles(self):
    m = rotations(3, 2)
    y = pickle.loads(pickle.dumps(Tensor(m).realize().associative_scan(matmul)))
    np.testing.assert_allclose(y.numpy()[-1], m[0] @ m[1] @ m[2], atol=1e-6)

@pytest.mark.parametrize("n", [1, 4])
class TestErrors:
  @pytest.fixture(autouse=True)
  def _leaves(self, n):
    self.x, self.m = Tensor.ones(n), Tensor.ones(n, 3)
    before = self.x.uop, self.m.uop
    yield
    assert (self.x.uop, self.m.uop) == before

  @pytest.mark.parametrize("axis", [1, -2])
  def test_axis_out_of_range(self, axis):
    with pytest.raises(IndexError, match=rf"axis={axis} .* input\[0\] of shape"): scan((self.x, self.x), affine, axis)
  def test_axis_out_of_range_for_one_leaf(self):
    with pytest.raises(IndexError, match=r"input\[1\]"): scan((self.m, self.x), affine, 1)
  def test_negative_axis_is_ambiguous(self):
    with pytest.raises(ValueError, match=r"ambiguous, give a non-negative axis.*input\[0\]': 1.*input\[1\]': 2"): scan((self.x, self.m), affine, -1)
  def test_unequal_lengths(self, n):
    with pytest.raises(ValueError, match=rf"length.*'a'.*: {n}.*'b'.*: 9"): scan({"a": self.x, "b": Tensor.ones(9)}, affine)
  def test_unequal_devices(self):
    with pytest.raises(ValueError, match=r"device.*input\[1\]': 'NULL'"): scan((self.x, self.x.to("NULL")), affine)
  @pytest.mark.parametrize("empty", [(), [], {}, {"a": ()}])
  def test_no_leaves(self, empty):
    with pytest.raises(ValueError, match="at least one Tensor"): scan(empty, add)
  def test_leaf_is_not_a_tensor(self):
    with pytest.raises(TypeError, match=r"input\[1\] must be a Tensor, got ndarray"): scan((self.x, np.ones(4)), affine)
  def test_fn_is_not_callable(self):
    with pytest.raises(TypeError, match="fn must be callable, got int"): scan(self.x, 0)
  def test_exclusive_without_initial(self):
    with pytest.raises(ValueError, match="needs initial"): scan(self.x, add, exclusive=True)

  @pytest.mark.parametrize("initial", [Tensor.ones(2), Tensor.ones(1, 3), Tensor.ones(3, dtype=dtypes.double), Tensor.ones(3, device="NULL")])
  def test_initial_does_not_fit(self, initial):
    with pytest.raises(ValueError, match=r"initial\[1\] is .* does not fit shape \(3,\) of dtypes.float"):
      scan((self.m, self.m), affine, initial=(1, initial))
  @pytest.mark.parametrize("initial", [.5, 256, -1, float("inf"), float("nan")])
  def test_initial_is_not_a_value_of_the_dtype(self, initial):
    with pytest.raises(ValueError, match=f"initial is {initial}.*uchar"): scan(self.x.cast(dtypes.uint8), add, initial=initial)
  def test_initial_has_another_structure(self):
    with pytest.raises(ValueError, match="initial has a leaf where the input has 2 items"): scan((self.x, self.x), affine, initial=0)

  def test_fn_changes_the_structure(self):
    with pytest.raises(ValueError, match="has 1 items where the input has 2 items"): scan((self.x, self.x), lambda l, r: l[:1])
    with pytest.raises(ValueError, match=r"keys \['b'\] where the input has keys \['a'\]"): scan({"a": self.x}, lambda l, r: {"b": l["a"]})
  @pytest.mark.parametrize("fn", [lambda a, b: (a + b).sum(1), lambda a, b: (a + b).sum(0, keepdim=True), lambda a, b: a.cat(b)])
  def test_fn_changes_a_shape(self, fn):
    with pytest.raises(ValueError, match=r"fn's result has shape \(.*\) for operands of shape \(2, 3\)"): scan(self.m, fn)
  def test_fn_changes_a_dtype(self):
    with pytest.raises(TypeError, match=r"result\[1\] has dtypes.bool for operands of dtypes.float"):
      scan((self.x, self.x), lambda l, r: (l[0], l[1] < r[1]))
  def test_fn_returns_no_tensor(self):
    with pytest.raises(TypeError, match="result must be a Tensor, got NoneType"): scan(self.x, lambda a, b: None)
  @pytest.mark.parametrize("read", [lambda a: a.sum().item(), Tensor.realize, Tensor.tolist])
  def test_fn_reads_an_operand(self, read):
    with pytest.raises(IndexError, match="must not realize its operands or read"): scan(self.x, lambda a, b: [read(a * self.m.sum()), b][1])

# ***** in-place operators on an operand of `fn` make a new tensor *****

def test_operand_keeps_its_value():
  def fn(l, r):
    a, b = r
    a *= l[0]
    b.assign(b + r[0] * l[1])
    return a, b
  a, b = Tensor([.5, .5, .5]).realize(), Tensor([1., 2, 3]).realize()
  assert [y.tolist() for y in (*Tensor.associative_scan((a, b), fn), a, b)] == [[.5, .25, .125], [1, 2.5, 4.25], [.5] * 3, [1, 2, 3]]

def test_it_broadcasts():
  def fn(l, r):
    scale = r[0]
    scale *= l[1]
    return l[0] * r[0], scale + r[1]
  assert Tensor.associative_scan((Tensor([[2], [3]]), Tensor([[1, 2], [1, 1]])), fn)[1].tolist() == [[1, 2], [4, 7]]
