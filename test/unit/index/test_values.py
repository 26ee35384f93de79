"""gather, scatter and indexing against torch, on each plan."""
from math import inf, nan
import numpy as np
import pytest
from tinygrad import Tensor, dtypes, getenv, nn
from test.index_helpers import REDUCTIONS, forced, gather, ids, is_torch, plans, scatter, scatter_reduce
from test.scan_helpers import compare, gates, same, supports, to_numpy, to_tensor, uniform

@pytest.fixture(params=plans())
def on_each_plan(request):
  with forced(request.param): yield

def needing(*names): return [pytest.param(n, marks=pytest.mark.skipif(not supports(getattr(dtypes, n)), reason=f"needs {n}")) for n in names]

converts = pytest.mark.skipif(bool(getenv("TYPED")), reason="stock cannot convert these dtypes under TYPED=1")

@pytest.mark.usefixtures("on_each_plan")
class TestPlans:
  @pytest.mark.parametrize("reduce", REDUCTIONS)
  def test_scatter_reduce(self, reduce):
    def program(_, x, i, src): return scatter_reduce(x, 1, i, src, reduce, include_self=reduce in ("sum", "amin"))
    compare(program, gates(3, 7, 2), ids(3, 10, 2, low=-2, high=9), gates(3, 10, 2))

  def test_the_last_duplicate_wins(self):
    compare(lambda _, x, i, src: scatter(x, 0, i, src), uniform(7, 2), ids(35, 2, low=-2, high=9), uniform(35, 2))

  def test_gather_gradient(self): compare(lambda _, x, i: gather(x, -1, i), uniform(3, 7), ids(3, 11, low=-2, high=9))

  def test_rows(self): compare(lambda _, x, i: x[i.long() if is_torch(i) else i], uniform(7, 4), ids(3, 5, low=-7, high=7))

  def test_one_value_for_all(self):
    compare(lambda _, x, i, v: scatter(x, 0, i, v.expand(20)), uniform(30), ids(20, high=30), uniform(1))

  def test_one_index_for_all(self):
    same(Tensor([1., 2, 3]).scatter_reduce(0, Tensor([1]).expand(9), Tensor([2.]).expand(9), "sum"), [1, 20, 3])

  @converts
  @pytest.mark.parametrize("dtype", needing("int32", "int64", "uint32", "uint64", "int8"))
  def test_index_far_out_of_range(self, dtype):
    limits = np.iinfo(dtype)
    far = [limits.max, limits.max // 2 + 2, limits.min or 3, 2**32 + 1 if limits.bits == 64 else 3]
    x, index = Tensor([1., 2, 3]), Tensor(np.array([*far, 2], dtype))
    same(x.scatter(0, index, 7.), [1, 2, 7])
    same(x.scatter(0, index, 7., reduce="add"), [1, 2, 10])
    same(x.gather(0, index), [0, 0, 0, 0, 3])
    same(x[index], [0, 0, 0, 0, 3])

  @converts
  @pytest.mark.parametrize("dtype", needing("uint32", "uint64"))
  def test_index_from_a_hash(self, dtype):
    x, index = Tensor([[1., 2], [3, 4]]), (Tensor([[5, 7], [8, 3]], dtype=dtype) & 1).int()
    same(x.scatter(1, index, 1., reduce="add"), [[1, 4], [4, 5]])
    same(x.gather(1, index), [[2, 2], [3, 4]])

  @converts
  @pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "half", "bfloat16"])
  def test_narrow_types(self, dtype):
    index, values = ids(20, high=5), ids(20, high=2 if dtype == "bool" else 9, seed=1)
    x, src = (Tensor(a).cast(dtype).realize() for a in (np.zeros(6, np.int32), values))
    for got, join in ((x.scatter_reduce(0, Tensor(index), src, "sum"), np.add.at), (x.scatter_reduce(0, Tensor(index), src, "amax"), np.maximum.at),
                      (x.scatter(0, Tensor(index), src), np.put)):
      join(want := np.zeros(6), index, values)
      np.testing.assert_array_equal(got.realize().float().numpy(), want)

  @pytest.mark.parametrize("reduce", ["amax", "amin"])
  @pytest.mark.parametrize("include_self", [False, True])
  def test_nan_wins_wherever_it_stands(self, reduce, include_self):
    def program(_, x, i, src): return scatter_reduce(x, 0, i, src, reduce, include_self)
    compare(program, np.float32([0, 0, 0, nan, nan, 0]), np.int32([0, 1, 1, 2, 2, 3, 5]), np.float32([nan, nan, 1, 1, nan, 1, 1]), order=0)

  def test_a_value_reaches_only_its_own_bin(self):
    index, src = Tensor([0, 1, 1, 5, 2]), Tensor([inf, nan, 1, nan, 4]).realize()
    same(y := Tensor.ones(4).scatter_reduce(0, index, src, "sum"), [inf, nan, 5, 1])
    same(Tensor.ones(4).scatter_reduce(0, index, src, "amax"), [inf, nan, 4, 1])
    same(Tensor.ones(4).scatter_reduce(0, index, src, "prod")[2].gradient(src)[0][3:], [0, 1])
    same(y.gather(0, Tensor([2, 4])), [5, 0])

@pytest.mark.parametrize("plan", plans()[:2])
class TestGradients:
  @pytest.mark.parametrize("reduce", REDUCTIONS)
  def test_second_order(self, plan, reduce):
    def program(_, x, i, src): return scatter_reduce(x, 0, i, src * src, reduce, include_self=reduce not in ("sum", "amin")) ** 2
    with forced(plan): compare(program, gates(5), ids(9, high=4), gates(9), order=2)

  def test_second_order_of_moves(self, plan):
    def program(_, x, i, src): return gather(scatter(x * x, 0, i, src * src), 0, i.flip(0) + 1) ** 2
    with forced(plan): compare(program, uniform(5), ids(9, high=4), uniform(9), order=2)

  def test_product_with_zeros(self, plan):
    src = Tensor([2., 0, 3, 0, 0, 5, 2, 4]).realize()
    y = Tensor.ones(3).scatter_reduce(0, Tensor([0, 0, 0, 1, 1, 1, 2, 2]), src, "prod")
    with forced(plan): same(y.sum().gradient(src)[0], [0, 6, 0, 0, 0, 0, 4, 2])

  def test_ties_share(self, plan):
    x, src = Tensor([0., 3]).realize(), Tensor([2., 2, 1, 3, 3, 0]).realize()
    dx, dsrc = x.scatter_reduce(0, Tensor([0, 0, 0, 1, 1, 7]), src, "amax").sum().gradient(x, src)
    with forced(plan): same(dx.cat(dsrc), [0, .5, .5, .5, 0, .25, .25, 0])

  def test_embedding(self, plan):
    (layer := nn.Embedding(4, 2)).weight.realize()
    with forced(plan): same(layer(Tensor([[3, 0, 3], [-1, 4, 3]])).sum().gradient(layer.weight)[0], [[1, 1], [0, 0], [0, 0], [3, 3]])

I, J = ids(6, 7, low=-4, high=4), ids(7, low=-3, high=3)

@pytest.mark.parametrize("where", [(I,), (slice(None), J), (I, J), (J, slice(None), I), (slice(None), J, slice(1, 4), I), (..., J, None, I),
                                   (slice(None, None, -2), J, I), (slice(1, 3), slice(None), I[0, 0:1])], ids=range(8))
def test_indexing_as_in_numpy(where):
  x, at = uniform(4, 3, 5, 4), tuple(to_tensor(i) if isinstance(i, np.ndarray) else i for i in where)
  same((t := to_tensor(x.copy()).realize())[at], x[where])
  t[at] = to_tensor(value := uniform(*x[where].shape))
  x[where] = value
  same(t, x)

@converts
def test_a_narrow_negative_index_wraps():
  assert Tensor.arange(300).clone()[Tensor([-1, -128, 5], dtype=dtypes.int8)].tolist() == [299, 172, 5]

def test_an_index_with_fewer_lanes_leaves_the_rest():
  for reduce in REDUCTIONS:
    compare(lambda _, x, i, src: scatter_reduce(x, 0, i, src, reduce, False), gates(4, 5), ids(6, 3, high=4), gates(7, 4), order=0)

@pytest.mark.parametrize("bins,picks,lanes", [(0, 40, 2), (5, 0, 2), (5, 40, 0)])
def test_empty(bins, picks, lanes):
  x, index, src = Tensor.ones(bins, lanes), Tensor.zeros(picks, lanes, dtype=dtypes.int), Tensor.ones(picks, lanes)
  for y in x.scatter(0, index, src), *[x.scatter_reduce(0, index, src, reduce, False) for reduce in REDUCTIONS]:
    assert y.shape == x.shape and (to_numpy(y) == 1).all()
  assert (y := x.gather(0, index)).shape == index.shape and not to_numpy(y).any()

def test_errors_change_nothing():
  x = Tensor([1., 2, 3]).realize()
  with pytest.raises(RuntimeError, match="must be an int tensor, got dtypes.float"): x.scatter(0, Tensor([0.]), 1.)
  with pytest.raises(RuntimeError, match="got 'max'"): x.scatter_reduce(0, Tensor([0]), x, "max")
  with pytest.raises(IndexError, match="broadcast"): x[Tensor([0, 1])] = Tensor([1., 2, 3])
  assert x.tolist() == [1, 2, 3]
