"""The same programs on the pristine release and on our tree. Run as a script, this file prints the outcomes of whichever it imports."""
import os, pickle, subprocess, sys
import numpy as np
import pytest
from tinygrad import Tensor, Variable

pytestmark = pytest.mark.slow

OPS = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]
DTYPES = ["bool", "int8", "uint8", "int16", "uint32", "int64", "uint64", "half", "bfloat16", "float", "double"]

def data(shape, dtype="float"):
  return Tensor(np.random.default_rng(0).choice(np.float32([1, 1, 1, 2, 3] if shape == (2, 4) else [.99, 1, 1.01]), shape)).cast(dtype).realize()

def programs(op):
  def run(x, axis): return getattr(x, op)(axis)
  for dtype in DTYPES:
    # stock's logcumsumexp fails to compile for bfloat16, and has the wrong values for unsigned ints and bool
    if (op, dtype) != ("logcumsumexp", "bfloat16"): yield dtype, lambda: run(data((2, 4), dtype), 1), op != "logcumsumexp" or dtype[0] not in "ub"
  for dtype in "bool", "int8", "half": yield f"empty {dtype}", lambda: run(data((0,), dtype), 0), True
  for shape, axis in ((), 0), ((), -1), ((), 1), ((3,), 1), ((3,), -2), ((2, 0), 0), ((2, 0), 1), ((0,), 3), ((1,), 0), ((3, 1), 1), ((600, 2), 0):
    yield f"{shape} axis {axis}", lambda: run(data(shape), axis), True
  yield "0-d int", lambda: run(data((), "int8"), 0), True
  yield "weak float", lambda: run(Tensor(2.).expand(3), 0), True
  yield "weak int", lambda: run(Tensor(2).expand(3), 0), True
  yield "deviceless", lambda: run(Tensor.arange(1., 6), 0), True
  yield "axis is None", lambda: run(data((3,)), None), True
  yield "uop", lambda: list(map(Tensor, y if isinstance(y := run(data((5,)).uop, 0), tuple) else [y])), True
  yield "sharded", lambda: run(data((2, 5)).shard(("CPU:1", "CPU:2"), 0), 1), True
  if op in ("cumsum", "cumprod"): yield "variable", lambda: run(data((9,))[:Variable("n", 1, 9).bind(4)], 0).sum(), True

def compaction():
  for n in 0, 5, 300:
    for size in None, 0, 4, 400:
      yield f"masked_select {n} {size}", lambda: (x := data((n,))).cast("half").masked_select(x > 1, size, 7), True
    yield f"nothing selected {n}", lambda: (x := data((n,))).masked_select(x > 9), True
    yield f"nonzero {n}", lambda: (data((n, 2)) > 1).nonzero(), True
  yield "0-d", lambda: (x := data(())).masked_select(x > 0), True
  yield "mask is not bool", lambda: (x := data((300,))).masked_select(x), True
  yield "negative size", lambda: (x := data((300,))).masked_select(x > 1, -1), True

def index(*shape, high, dtype="int32"): return Tensor(np.random.default_rng(0).integers(-2, high + 2, shape)).cast(dtype).realize()

def setitem(x, at, value):
  x[at] = value
  return x

def scatters():
  for dtype in "bool", "int8", "uint32", "half", "double":
    for reduce in "sum", "prod", "mean", "amax", "amin":
      own = reduce in ("sum", "amin")
      yield f"{reduce} {dtype}", lambda: data((2, 4), dtype).scatter_reduce(1, index(2, 3, high=4), data((2, 4), dtype), reduce, own), True
  # on both sides of the one-hot form's thresholds
  for bins, picks in (0, 3), (3, 0), (512, 512), (512, 513), (4, 70_000), (5, 70_000):
    yield f"{picks} into {bins}", lambda: data((bins,)).scatter_reduce(0, index(picks, high=bins), data((picks,)), "mean", False), True
  for picks in 32, 33: yield f"scatter of {picks}", lambda: data((9,)).scatter(0, index(picks, high=9), Tensor.arange(float(picks))), True
  for reduce in None, "add", "multiply", "max": yield f"scalar {reduce}", lambda: data((5,)).scatter(0, index(4, high=5), 2, reduce=reduce), True
  yield "weak", lambda: Tensor(2.).expand(5).scatter(0, index(4, high=5), 3.), True
  yield "other dtype", lambda: data((5,)).scatter(0, index(4, high=5), data((4,), "half")), True
  yield "other rank", lambda: data((5,)).scatter(0, index(4, 1, high=5), 1.), True
  yield "short src", lambda: data((5,)).scatter(0, index(4, high=5), data((3,))), True
  yield "float index", lambda: data((5,)).scatter(0, data((4,)), 1.), True
  yield "unknown reduce", lambda: data((5,)).scatter_reduce(0, index(5, high=5), data((5,)), "max"), True

def lookups():
  for dtype in "bool", "int8", "uint64", "half": yield f"gather {dtype}", lambda: data((2, 4), dtype).gather(1, index(1, 6, high=4)), True
  for dtype in "int8", "uint8", "uint32", "int64", "uint64", "bool", "float":
    # stock takes the largest uint64 for -1
    yield f"index {dtype}", lambda: data((2, 4))[:, index(6, high=4, dtype=dtype)], dtype != "uint64"
  yield "two indices", lambda: data((2, 4))[index(5, 1, high=2), index(3, high=4)], True
  yield "setitem", lambda: setitem(data((9, 2)), index(40, high=9), Tensor.arange(80.).reshape(40, 2)), True
  yield "setitem of a scalar", lambda: setitem(data((2, 4)), (slice(1, 2), [0, -1]), 7), True
  yield "gradient", lambda: (x := data((600,))).gather(0, index(700, high=600)).square().sum().gradient(x), True
  yield "weak", lambda: Tensor(2.).expand(5).gather(0, index(4, high=5)), True
  yield "0-d gather", lambda: Tensor(3.).gather(0, Tensor(0)), True
  yield "0-d scatter", lambda: Tensor(3.).scatter(0, Tensor(0), 1.), True
  yield "value is too large", lambda: setitem(data((9, 3)), index(2, high=9), data((4, 2, 3))), True
  yield "0-d index", lambda: data((2, 4))[Tensor(1)], True
  yield "deviceless", lambda: Tensor.arange(5).gather(0, Tensor.arange(3) * 2), True
  yield "index is too wide", lambda: data((2, 4)).gather(0, index(2, 5, high=2)), True

def sorts():
  for dtype in "bool", "int8", "uint64", "half", "double": yield dtype, lambda: data((2, 4), dtype).sort(descending=True), True
  for shape, axis in ((), 0), ((0,), 0), ((1,), 0), ((3, 1), 1), ((2, 0), 0), ((3,), 1), ((7, 2), 0), ((600,), 0):
    yield f"{shape} axis {axis}", lambda: data(shape).sort(axis), True
  for k in 0, 3, 9, 10: yield f"top {k}", lambda: data((9,)).topk(k), True
  yield "deviceless", lambda: (Tensor.arange(5) % 3).argsort(), True
  yield "weak", lambda: Tensor(2.).expand(5).sort(), True
  yield "zeros of both signs", lambda: Tensor([0., -0., 0., -1]).argsort(), True

GROUPS = {group.__name__: group for group in (compaction, scatters, lookups, sorts)}

def outcomes(group):
  found = {}
  for name, program, is_right in GROUPS[group]() if group in GROUPS else programs(group):
    try:
      ys = [ys] if isinstance(ys := program(), Tensor) else ys
      found[name] = [(str(y.dtype), y.shape, y.device if y.ndim else None, y.realize().numpy().astype(np.float64) if is_right else 0) for y in ys]
    except Exception as e: found[name] = type(e).__name__
  return found

@pytest.mark.parametrize("group", [*OPS, *GROUPS])
def test_same_as_stock(group, pytestconfig):
  env = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath / ".stock"), "PARALLEL": "0"}
  is_ours, stock = pickle.loads(subprocess.check_output([sys.executable, "-P", __file__, group], env=env))
  ours = outcomes(group)
  assert not is_ours and list(ours) == list(stock) and sum(isinstance(v, list) for v in stock.values()) > 15
  def outline(found): return {name: v if isinstance(v, str) else [leaf[:3] for leaf in v] for name, v in found.items()}
  assert outline(ours) == outline(stock)
  for name, leaves in ours.items():
    for got, want in zip(leaves, stock[name]) if isinstance(leaves, list) else ():
      np.testing.assert_allclose(got[3], want[3], rtol=1e-2 if "half" in name or "bfloat" in name else 1e-5, err_msg=name)

if __name__ == "__main__": pickle.dump((hasattr(Tensor, "associative_scan"), outcomes(sys.argv[1])), sys.stdout.buffer)
