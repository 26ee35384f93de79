"""The same programs on the pristine release and on our tree. Run as a script, this file prints the outcomes of whichever it imports."""
import os, pickle, subprocess, sys
import numpy as np
import pytest
from tinygrad import Tensor, Variable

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

def outcomes(group):
  found = {}
  for name, program, is_right in compaction() if group == "compaction" else programs(group):
    try:
      ys = [ys] if isinstance(ys := program(), Tensor) else ys
      found[name] = [(str(y.dtype), y.shape, y.device if y.ndim else None, y.realize().numpy().astype(np.float64) if is_right else 0) for y in ys]
    except Exception as e: found[name] = type(e).__name__
  return found

@pytest.mark.parametrize("group", [*OPS, "compaction"])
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
