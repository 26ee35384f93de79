"""The index ops among assigns, Variables, shards, TinyJit and scans."""
import numpy as np
import pytest
from tinygrad import Context, Tensor, TinyJit, Variable, function
from test.index_helpers import forced, gather, ids, plans, scatter, scatter_reduce
from test.scan_helpers import compare, devices, gates, kernels, same, uniform

def summed(bins, index, values):
  np.add.at(total := np.zeros((bins, *values.shape[1:])), index, values)
  return total

def histogram(index, bins): return Tensor.zeros(bins, buffer=False).scatter(0, index, 1., reduce="add")

@pytest.fixture(params=plans()[:2])
def on_both_forms(request):
  with forced(request.param): yield

@pytest.mark.usefixtures("on_both_forms")
class TestBothForms:
  @pytest.mark.parametrize("n,bins", [(1, 2), (29, 6), (40, 9)])
  def test_variables(self, n, bins):
    index, src, x = ids(40, high=9), uniform(40), uniform(9)
    v, w = Variable("n", 1, 40).bind(n), Variable("bins", 1, 9).bind(bins)
    table, at, values = Tensor(x).realize()[:w], Tensor(index).realize()[:v], Tensor(src).realize()[:v]
    def check(got, want): same(got.pad_to(9).realize()[:bins], want[:bins])
    check(table.scatter_reduce(0, at, values, "sum"), x + summed(9, index[:n], src[:n]))
    check(table.gather(0, at).sum().gradient(table)[0], np.bincount(index[:n], minlength=9))
    np.put(overwritten := x.copy(), index[:n], src[:n])
    check(table.scatter(0, at, values), overwritten)

  def test_variable_lanes(self):
    x, index, v = Tensor.zeros(5, 4).realize(), ids(5, 40, high=4), Variable("lanes", 1, 5).bind(3)
    same(x[:v].scatter(1, Tensor(index).realize()[:v], 1., reduce="add").sum(0), np.bincount(index[:3].ravel()))

  @pytest.mark.parametrize("axes", [(0, 0, 0), (None, 0, 0), (None, 1, 1), (1, None, None), (1, 1, 1), (0, 1, None), (None, None, None)], ids=str)
  def test_sharded(self, axes):
    def program(_, x, i, src): return scatter(x, 1, i, src), scatter_reduce(x, 1, i, src, "amax"), gather(x, 1, i)
    placing = iter(axes)
    compare(program, uniform(2, 6), ids(2, 10, low=-1, high=7), uniform(2, 10), place=lambda t: t.shard(devices(2), next(placing)))

  @pytest.mark.parametrize("axes", [(None, 0), (0, None), (1, None), (1, 0)], ids=str)
  def test_sharded_rows(self, axes):
    placing = iter(axes)
    compare(lambda _, x, i: x[i], uniform(6, 4), ids(2, 9, high=6), reference=lambda _, x, i: x[i.long()],
            place=lambda t: t.shard(devices(2), next(placing)))

  def test_deviceless(self):
    counts = histogram(Tensor.arange(50).cumsum() % 7, 7)
    assert counts.device is None
    same(counts + Tensor.zeros(7, device=devices(1)[0]), want := np.bincount(np.arange(50).cumsum() % 7, minlength=7))
    same(counts, want)

  def test_assign_that_reads_its_target(self):
    x, order = Tensor(old := uniform(50)).realize(), np.random.default_rng(0).permutation(50).astype(np.int32)
    x.assign(x.scatter(0, Tensor(order), x))
    same(x.assign(x[Tensor(order)]), old)

  def test_assign_to_a_view(self):
    x, index = Tensor.zeros(3, 7, 7).realize(), ids(40, 7, high=7)
    rows = Tensor.zeros(7, 7).scatter(0, Tensor(index), 1.)
    Tensor.realize(x[1].assign(rows), (y := Tensor.zeros(7, 7).realize()).T.assign(rows))
    np.put_along_axis(want := np.zeros((7, 7)), index, 1, 0)
    same(x.cat(y.T[None]), [want * 0, want, want * 0, want])

  def test_setitems_in_a_row(self):
    x, want = Tensor.zeros(50, 2).realize(), np.zeros((50, 2))
    for seed in range(3):
      x[Tensor(index := ids(40, high=50, seed=seed))] = Tensor(rows := uniform(40, 2, seed=seed))
      want[index] = rows
    same(x, want)

  def test_setitem_of_its_own_values(self):
    x, order = Tensor(old := uniform(50, 2)).realize(), np.random.default_rng(0).permutation(50).astype(np.int32)
    x[Tensor(order)] = x
    same(x.realize()[Tensor(order)], old)

  def test_jit(self):
    total, cache = Tensor.zeros(7).realize(), Tensor.zeros(7).realize()
    @TinyJit
    def step(index, src):
      cache[index] = src
      return total.assign(total.scatter_reduce(0, index, src, "sum")).realize(cache), histogram(index, 7).realize()
    sums, last = np.zeros(7), np.zeros(7)
    for seed in range(4):
      _, counts = step(Tensor(index := ids(40, high=7 - seed, seed=seed)), Tensor(src := uniform(40, seed=seed)))
      np.put(last, index, src)
      same(total.cat(cache, counts), [*(sums := sums + summed(7, index, src)), *last, *np.bincount(index, minlength=7)])

  def test_pruned_jit(self):
    zeros = Tensor.zeros(200).realize()
    mark = TinyJit(lambda index: zeros.scatter(0, index, 1.).realize(), prune=True)
    for call in range(4): same(mark(Tensor(np.arange(40, dtype=np.int32) + 40 * call)), np.arange(200) // 40 == call)

  @pytest.mark.parametrize("precompile", [False, True])
  def test_function(self, precompile):
    def layer(x, i, src): return gather(scatter_reduce(x, 0, i, src, "sum"), 0, i)
    compare(lambda _, *xs: function(layer, precompile=precompile)(*xs), uniform(5), ids(9, high=5), uniform(9), reference=lambda _, *xs: layer(*xs))

  def test_between_scans(self):
    compare(lambda _, x, i, src: scatter_reduce(x, 0, i, src.cumsum(0), "sum").cumsum(0), uniform(600), ids(700, high=600), uniform(700), tol=1e-3)

  def test_many_buffers(self):
    with Context(MAX_KERNEL_BUFFERS=4):
      compare(lambda _, x, i, *parts: scatter_reduce(x, 0, i, sum(parts), "sum"), uniform(5), ids(9, high=5), *[uniform(9, seed=i) for i in range(5)])

@pytest.mark.parametrize("bins,picks", [(5, 3), (3000, 2000)])
def test_in_the_step_of_a_scan(bins, picks):
  def step(h, i, src): return scatter_reduce(h, 0, i, gather(h, 0, i) * src, "sum")
  def program(_, h, i, src): return Tensor.scan((i, src), lambda h, x: (step(h, *x), None), h)[0]
  def loop(_, h, i, src): return step(step(step(h, i[0], src[0]), i[1], src[1]), i[2], src[2])
  compare(program, gates(bins), ids(3, picks, high=bins), uniform(3, picks), reference=loop)

def test_a_function_with_a_lookup_leaves_the_step_one_kernel():
  table, rows = Tensor(uniform(6, 3)).realize(), ids(50, high=6)
  look_up = function(lambda table, i: table[i])
  def last(): return Tensor(rows).realize().scan(lambda h, i: (h + look_up(table, i), None), Tensor.zeros(3, buffer=False))[0]
  assert len(kernels(last())) == 1
  same(last(), table.numpy()[rows].sum(0))

def test_a_value_from_before_an_assign():
  x, order = Tensor(old := uniform(50)).realize(), Tensor(np.random.default_rng(0).permutation(50).astype(np.int32))
  before = x * 2
  x.assign(x.scatter(0, order, x))
  same(before + x[order], old * 3)

def test_composing_permutations():
  orders = np.argsort(uniform(9, 5)).astype(np.int32)
  compare(lambda scan, p: scan(p, lambda a, b: gather(a, 1, b)), orders)

@pytest.mark.parametrize("bins", [5, 2**18])
def test_a_long_sum_keeps_its_digits(bins):
  n = 2**18
  total = Tensor.zeros(bins).scatter(0, Tensor.ones(n, dtype="int32"), .1, reduce="add")[1].item()
  assert total == pytest.approx(n * float(np.float32(.1)), rel=1e-5)

def test_same_bits_on_every_run():
  index, src = Tensor(ids(2**19, high=100)).realize(), Tensor(uniform(2**19)).realize()
  assert len({Tensor.zeros(100).scatter_reduce(0, index, src, "sum").numpy().tobytes() for _ in range(4)}) == 1
