"""
Seeded whole programs that mix the rewired ops with views, assigns, old values, TinyJit and gradients.
Without assigns, a program must agree with numpy. With them, it must whenever stock does. Run as a script, this file gives stock's verdicts.
For a long run: FUZZ_PROGRAMS=2000 python extra/run.py test test/project/test_fuzz.py
"""
import os, pickle, random, subprocess, sys
from typing import NamedTuple
import numpy as np
import pytest
from tinygrad import Tensor, TinyJit

pytestmark = pytest.mark.slow

INPUTS, BATCH = 3, 12
# long and short axes. all but the last are large enough for threads
SHAPES = [(520, 520), (2**15, 8), (8, 2**16), (2**13, 32), (24, 20)]

def suffix_sums(x, axis): return np.flip(np.flip(x, axis).cumsum(axis), axis)
def along(axis): return (-1, 1) if axis == 0 else (1, -1)
def near_one(x, axis): return 1 + x.clip(-1, 1) * 4 / (x.shape[axis] + 4)

class Op(NamedTuple):
  """A function of two values and an axis, scaled so that values stay in range."""
  tiny: callable
  numpy: callable

def both(fn): return Op(fn, fn)
def gradient(op, x, w, axis): return getattr(x, op)(axis).gradient(x, gradient=w)[0] / x.shape[axis] ** .5
def cumprod_gradient(x, w, axis): return suffix_sums(w * x.cumprod(axis), axis) / x / x.shape[axis] ** .5

def select(x, mask):
  kept = x[mask]
  return np.concatenate([kept, np.full(x.size - kept.size, .5)]).reshape(x.shape)
def stripes(shape): return np.arange(np.prod(shape)).reshape(shape) % 3 > 0
def select_all(x, *_): return x.masked_select(Tensor(np.ones(x.shape, bool))).reshape(x.shape)
def positions(x, *_): return x + Tensor(np.ones(x.shape, bool)).nonzero(size=x.numel())[:, 1].reshape(x.shape) / x.shape[1]

SCANS = {
  "cumsum": both(lambda x, _, axis: x.cumsum(axis) / x.shape[axis] ** .5),
  "cumprod": both(lambda x, _, axis: near_one(x, axis).cumprod(axis)),
  "mean of a cumsum": both(lambda x, y, axis: y + (x * y).cumsum(axis).mean(1 - axis).reshape(along(axis)) / x.shape[axis] ** .5),
  "end of a cumprod": both(lambda x, y, axis: y * near_one(x, axis).cumprod(axis)[(slice(None),) * axis + (slice(-1, None),)]),
  "cumsum gradient": Op(lambda *args: gradient("cumsum", *args), lambda x, w, axis: suffix_sums(w, axis) / x.shape[axis] ** .5),
  "cumprod gradient": Op(lambda x, w, axis: gradient("cumprod", near_one(x, axis), w, axis),
                         lambda x, w, axis: cumprod_gradient(near_one(x, axis), w, axis)),
}
# stock takes quadratic time for these
SHORT_SCANS = {
  "cummax": Op(lambda x, _, axis: x.cummax(axis)[0], lambda x, _, axis: np.maximum.accumulate(x, axis)),
  "cummin": Op(lambda x, _, axis: x.cummin(axis)[0], lambda x, _, axis: np.minimum.accumulate(x, axis)),
  "logcumsumexp": Op(lambda x, _, axis: x.logcumsumexp(axis) / 4, lambda x, _, axis: np.logaddexp.accumulate(x, axis) / 4),
}
SELECT = {
  "masked_select with no size": Op(select_all, lambda x, *_: x),
  "nonzero": Op(positions, lambda x, *_: x + np.arange(x.shape[1]) / x.shape[1]),
  "masked_select": Op(lambda x, *_: x.masked_select(Tensor(stripes(x.shape)), x.numel(), .5).reshape(x.shape),
                      lambda x, *_: select(x, stripes(x.shape))),
}
OTHERS = {
  "flip": Op(lambda x, _, axis: x.flip(axis), lambda x, _, axis: np.flip(x, axis)),
  "shift": Op(lambda x, y, _: x[1:].cat(y[:1]), lambda x, y, _: np.concatenate([x[1:], y[:1]])),
  "regroup": both(lambda x, *_: x.T.reshape(x.shape)),
  "mean of two": both(lambda x, y, _: (x + y) / 2),
  "minus a row": both(lambda x, y, _: (x - y[-1]) / 2),
  "plus a mean": both(lambda x, y, _: x + y.mean()),
  "contiguous": Op(lambda x, *_: (x * 1.5).contiguous(), lambda x, *_: x * 1.5),
}
OPS = SCANS | SHORT_SCANS | SELECT | OTHERS
ASSIGNS = ["assign", "add one", "subtract a row", "move rows"]

class Line(NamedTuple):
  name: str
  x: int
  y: int
  axis: int

class Program(NamedTuple):
  shape: tuple[int, int]
  lines: list[Line]
  jit: bool

  def assigns(self): return any(line.name in ASSIGNS for line in self.lines)

def draw(seed):
  rng = random.Random(seed)
  shape, lines, values = rng.choice(SHAPES), [], INPUTS
  # stock, which has to judge a program with assigns, takes quadratic time to select
  selects, assigns = ([*SELECT], ASSIGNS) if shape == SHAPES[-1] else ([*SELECT], [*OTHERS]) if rng.random() < .2 else ([], ASSIGNS)
  for _ in range(rng.randint(3, 7)):
    axis, x, y = rng.randrange(2), rng.choice([values - 1, rng.randrange(values)]), rng.randrange(values)
    scans = [*SCANS, *SHORT_SCANS] if shape[axis] < 600 else [*SCANS]
    name = rng.choice(rng.choice([scans, scans, selects or [*OTHERS], [*OTHERS, "realize"], assigns]))
    # most assigns go to an input, but this one to any value
    lines.append(Line(name, rng.randrange(INPUTS), x, axis) if name in ASSIGNS and name != "add one" else Line(name, x, y, axis))
    values += name in OPS
  return Program(shape, lines, jit=rng.random() < .25 and all(line.name != "masked_select with no size" for line in lines))

def run_numpy(program, inputs):
  values = list(inputs)
  for name, x, y, axis in program.lines:
    if name in OPS: values.append(OPS[name].numpy(values[x], values[y], axis))
    elif name == "assign": values[x] = values[y] / 2
    elif name == "add one": values[x] = values[x] + 1
    elif name == "subtract a row": values[x] = values[x] - values[y][-1]
    elif name == "move rows": values[x] = np.concatenate([values[y][1:], values[x][-1:]])
  return [*values[:INPUTS], values[-1] + values[-2] + values[0].mean()]

def run_tinygrad(program, *inputs):
  values = list(inputs)
  for name, x, y, axis in program.lines:
    if name in OPS: values.append(OPS[name].tiny(values[x], values[y], axis))
    elif name == "assign": values[x].assign(values[y] / 2)
    elif name == "add one": values[x] += 1
    elif name == "subtract a row": values[x] -= values[y][-1]
    elif name == "move rows": values[x][:-1] = values[y][1:].contiguous()
    else: values[x].realize()
  return (values[-1] + values[-2] + values[0].mean()).realize(*inputs)

def agrees(seed):
  program = draw(seed)
  want = list(np.random.default_rng(seed).uniform(-1, 1, (INPUTS, *program.shape)).astype(np.float32))
  inputs, want = [Tensor(a.copy()).realize() for a in want], [a.astype(np.float64) for a in want]
  step = TinyJit(lambda *xs: run_tinygrad(program, *xs)) if program.jit else lambda *xs: run_tinygrad(program, *xs)
  for _ in range(3 if program.jit else 1): got, want = step(*inputs), run_numpy(program, want[:INPUTS])
  return all(np.abs(g.numpy() - w).max() <= 2e-3 * max(1, np.abs(w).max()) for g, w in zip([*inputs, got], want))

def stock_agrees(seed):
  try: return agrees(seed)
  except Exception: return False

@pytest.mark.parametrize("first", range(0, int(os.environ.get("FUZZ_PROGRAMS", 4 * BATCH)), BATCH))
def test_right_whenever_stock_is(first, pytestconfig):
  seeds = range(first, first + BATCH)
  env = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath / ".stock"), "PARALLEL": "0"}
  with_assigns = [seed for seed in seeds if draw(seed).assigns()]
  is_ours, wrong_on_stock = pickle.loads(subprocess.check_output([sys.executable, "-P", __file__, *map(str, with_assigns)], env=env))
  assert not is_ours and len(wrong_on_stock) < max(3, len(with_assigns))
  assert {seed: draw(seed) for seed in seeds if seed not in wrong_on_stock and not agrees(seed)} == {}

if __name__ == "__main__":
  pickle.dump((hasattr(Tensor, "associative_scan"), [seed for seed in map(int, sys.argv[1:]) if not stock_agrees(seed)]), sys.stdout.buffer)
