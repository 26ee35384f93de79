"""What the index ops cost: kernels, ops and threads."""
import pytest
from tinygrad import Context, Tensor, Variable, dtypes, nn
from tinygrad.uop.ops import AxisType, Ops
from test.index_helpers import REDUCTIONS
from test.scan_helpers import devices, has_local, kernels, op_count, programs

empty = Tensor.empty
def index(*shape): return empty(*shape, dtype=dtypes.int)
def with_gradients(y, *xs): return [y, *y.gradient(*xs, gradient=empty(*y.shape))]

def setitem(n):
  x = empty(n, 8).realize()
  x[index(n)] = empty(n, 8)
  return [x]

def embedding(n):
  (layer := nn.Embedding(1, 1)).weight = empty(n, 8)
  return with_gradients(layer(index(4, n)), layer.weight)

def second_order(n): return with_gradients((x := empty(n))[index(n)].square().sum().gradient(x)[0], x)

PROGRAMS = {
  "gather": lambda n: with_gradients((x := empty(2, n)).gather(1, index(2, n)), x),
  "scatter": lambda n: with_gradients((x := empty(n)).scatter(0, index(n), src := empty(n)), x, src),
  "two indices": lambda n: with_gradients((x := empty(n, 3, 5))[index(n), :, index(n)], x),
  "setitem": setitem, "embedding": embedding, "second order": second_order,
} | {reduce: lambda n, reduce=reduce: with_gradients((x := empty(n)).scatter_reduce(0, index(n), src := empty(n), reduce, False), x, src)
     for reduce in REDUCTIONS}

@pytest.mark.parametrize("name", PROGRAMS)
def test_work_is_linear(name):
  # each thread that takes a range of the bins reads all indices
  with Context(NUM_CPU_THREADS=1): assert op_count(*PROGRAMS[name](100_000)) < 16 * op_count(*PROGRAMS[name](10_000))

TABLES = {
  "buffer": empty, "relu": lambda n: empty(n).relu(), "where": lambda n: (empty(n) > 0).where(empty(n), 0), "pad": lambda n: empty(n-2).pad((1, 1)),
  "cat": lambda n: empty(n//2).cat(empty(n//2)), "bool": lambda n: empty(n) > 0, "constant": lambda n: Tensor.ones(n, buffer=False),
  "arange": Tensor.arange, "sum": lambda n: empty(n, 3).sum(1), "cumsum": lambda n: empty(n).cumsum(), "gathered": lambda n: empty(n)[index(n)],
  "half": lambda n: empty(n).half(), "add": lambda n: empty(n) + empty(n), "masked": lambda n: empty(n) * (empty(n) > 0),
  "where not": lambda n: (empty(n) > 0).where(0, empty(n)), "expanded": lambda n: empty(1).expand(n), "flip": lambda n: empty(n).flip(0),
  "sharded": lambda n: empty(n).shard(devices(2), 0),
}
INDICES = {
  "arange": Tensor.arange, "shifted": lambda n: index(n) + 1, "pad": lambda n: index(n-2).pad((1, 1)), "argmax": lambda n: empty(n, 3).argmax(1),
  "where": lambda n: (empty(n) > 0).where(index(n), -1), "long": lambda n: index(n).cast(dtypes.int64), "zeros": lambda n: index(n) * 0,
}

@pytest.mark.parametrize("table,at", [(table, "shifted") for table in TABLES] + [("buffer", at) for at in INDICES])
def test_a_gather_is_one_load(table, at):
  x = TABLES[table](n := 2**15)
  assert op_count(x.gather(0, INDICES[at](n).to(x.device))) < 100 * n

def test_a_table_of_variable_length_is_not_searched():
  x = empty(n := 2**15)[:Variable("n", 1, n).bind(n - 1)]
  calls = programs(x.gather(0, index(n)))
  assert len(calls) == 1 and not any(u.op is Ops.RANGE and u.arg[-1] is AxisType.REDUCE for u in calls[0].src[0].toposort())

def test_other_long_sums_are_still_split():
  bins, rows = Tensor.arange(n := 2**16), index(100, 1)
  for misses, missed in (rows != bins, .5), (rows != bins % 7, 0): assert len(kernels(misses.where(missed, empty(n)).sum(1))) == 2

def test_a_gather_fuses(): assert len(kernels((empty(2**16, 8).exp()[index(100)] + 1).relu())) == 1

def test_small_scatters_fuse():
  assert len(kernels(empty(50).scatter_reduce(0, index(70), empty(70), "sum") + 1)) == 1
  assert len(kernels(empty(50).scatter(0, index(7), empty(7)) + 1)) == 1

@pytest.mark.skipif(has_local(), reason="the plans of a CPU")
class TestOnACpu:
  @pytest.mark.parametrize("table,picks,dim", [((64, 999), (64, 9999), 1), ((999,), (2**20,), 0), ((2**14, 128), (2**13, 128), 0),
                                               ((2**22,), (2**20,), 0)], ids=["lanes", "chunks", "strips", "ranges"])
  def test_every_thread_has_work(self, table, picks, dim):
    with Context(NUM_CPU_THREADS=4): calls = kernels(empty(*table).scatter_reduce(dim, index(*picks), empty(*picks), "sum"))
    (call,) = [c for c in calls if c.src[0].arg.name.startswith("scatter")]
    assert [u.vmax + 1 for u in call.src[0].toposort() if u.op is Ops.RANGE and u.arg[-1] is AxisType.THREAD] == [4]
