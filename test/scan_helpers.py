"""Combine functions, inputs, and a plain loop in float64 to compare with."""
import math
import numpy as np
import pytest
import torch
from tinygrad import Device, Tensor, getenv
from tinygrad.engine.realize import compile_linear, estimate_uop
from tinygrad.uop.ops import AxisType, Ops, UOp

# ***** combine functions that run on tinygrad and on torch *****

def where(c, a, b): return torch.where(c, a, b) if isinstance(c, torch.Tensor) else c.where(a, b)
def add(a, b): return a + b
def mul(a, b): return a * b
def matmul(a, b): return a @ b
def append_digits(l, r): return l[0] * r[1] + r[0], l[1] * r[1]
def affine(l, r): return l[0] * r[0], r[0] * l[1] + r[1]
def segmented(l, r): return l[0] | r[0], where(r[0], r[1], l[1] + r[1])
def complex_mul(a, b): return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]
def complex_affine(l, r):
  h = complex_mul(r[:2], l[2:])
  return *complex_mul(l[:2], r[:2]), h[0] + r[2], h[1] + r[3]
def matrix_affine(l, r): return r[0] @ l[0], (r[0] * l[1].unsqueeze(-2)).sum(-1) + r[1]

# ***** programs, as functions of a scan and their inputs *****

CUMULATIVE = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]

def cumulative(op, axis):
  def program(_, x): return tuple(y) if isinstance(y := getattr(x, op)(axis), tuple) else y
  return program

PROGRAMS = {op: cumulative(op, 0) for op in CUMULATIVE} | {
  "affine": lambda scan, x: scan((x / 2, x), affine, 0, True, initial=(1, 3))[1],
  "matmul": lambda scan, x: scan(x, matmul, 0, True),
}

def h(a, b, **kwargs): return Tensor.associative_scan((a, b), affine, **kwargs)[1]

# ***** the oracle *****

def leaves(x):
  if isinstance(x, dict): return [leaf for k in sorted(x) for leaf in leaves(x[k])]
  return [leaf for v in x for leaf in leaves(v)] if isinstance(x, (tuple, list)) else [x]

def tree_map(f, x, *rest):
  if isinstance(x, dict): return {k: tree_map(f, v, *[r[k] for r in rest]) for k, v in x.items()}
  return type(x)(tree_map(f, *vs) for vs in zip(x, *rest)) if isinstance(x, (tuple, list)) else f(x, *rest)

def sequential(xs, fn, axis=0, reverse=False, *, initial=None, exclusive=False):
  """A plain loop in torch, one element at a time."""
  n = leaves(xs)[0].shape[axis]
  if n == 0: return tree_map(lambda x: x.clone(), xs)
  def start(x, v): return torch.as_tensor(v).to(x.dtype).expand(x.select(axis, 0).shape).unsqueeze(axis)
  state, outs = None if initial is None else tree_map(start, xs, initial), []
  steps = {id(x): x.split(1, axis) for x in leaves(xs)}
  for i in reversed(range(n)) if reverse else range(n):
    x, before = tree_map(lambda x: steps[id(x)][i], xs), state
    state = x if state is None else fn(state, x)
    outs.append(before if exclusive else state)
  return tree_map(lambda _, *ys: torch.cat(ys[::-1] if reverse else ys, axis), xs, *outs)

def to_torch(a): return torch.tensor(a, dtype=torch.float64, requires_grad=True) if a.dtype.kind == "f" else torch.tensor(a)

def has_local(): return Device.default.renderer.has_local
def devices(count):
  names = tuple(f"{Device.DEFAULT}:{i+1}" for i in range(count))
  try: Device[names[-1]]
  except (IndexError, RuntimeError): pytest.skip(f"needs {count + 1} devices")
  return names
def supports(dtype): return dtype in Device.default.renderer.supported_dtypes()

# stock cannot convert to or from numpy under TYPED=1
def to_tensor(a): return Tensor(a.tolist(), dtype=a.dtype.name) if getenv("TYPED") else Tensor(a)
def to_numpy(t): return np.array(t.tolist()) if getenv("TYPED") else t.numpy()

def assert_close(got, want, tol=1e-4):
  got, want = to_numpy(got), want.detach().numpy()
  assert got.shape == want.shape
  if want.dtype.kind != "f": return np.testing.assert_array_equal(got, want)
  np.testing.assert_allclose(got, want, rtol=tol, atol=tol * max(1, np.abs(want[np.isfinite(want)]).max(initial=0)) / 10)

def compare(program, *arrays, reference=None, order=1, tol=1e-4, place=lambda t: t):
  """Runs program(scan, *inputs) on tinygrad and on the oracle, and compares the values and the gradients up to `order`."""
  ours, theirs = [place(to_tensor(a)).realize() for a in arrays], [to_torch(a) for a in arrays]
  got, want = leaves(program(Tensor.associative_scan, *ours)), leaves((reference or program)(sequential, *theirs))
  assert len(got) == len(want)
  pairs, rng = list(zip(got, want)), np.random.default_rng(0)
  ours, theirs = [t for t in ours if t.is_floating_point()], [t for t in theirs if t.is_floating_point()]
  for _ in range(order):
    terms = [(g, w, rng.uniform(.5, 1.5, w.shape).astype(np.float32)) for g, w in zip(got, want) if w.requires_grad]
    if not terms: break
    got = sum((g * to_tensor(weight).to(g.device)).sum() for g, _, weight in terms).gradient(*ours)
    want = torch.autograd.grad(sum((w * torch.tensor(weight)).sum() for _, w, weight in terms), theirs, create_graph=True, materialize_grads=True)
    pairs += zip(got, want)
  Tensor.realize(*[g for g, _ in pairs])
  for g, w in pairs: assert_close(g, w, tol)

def same(got, want): np.testing.assert_allclose(to_numpy(got), want, rtol=2e-4, atol=1e-6)

# ***** inputs *****

def long(values, fill, length, dtype=np.float32): return to_tensor(np.array(values + [fill] * length, dtype))
def ints(*shape, high=100): return np.random.default_rng(0).integers(-high, high, shape, dtype=np.int32)
def uniform(*shape, low=-1.0, high=1.0, seed=0): return np.random.default_rng([seed, *shape]).uniform(low, high, shape).astype(np.float32)
def gates(*shape): return uniform(*shape, low=.9, high=1.0, seed=1)
def rotations(*shape): return np.linalg.qr(uniform(*shape, shape[-1]))[0]

# ***** looking at schedules *****

def kernels(*outs): return [c for c in Tensor.linear_with_vars(*outs)[0].src if c.src[0].op is Ops.SINK]
def scan_kernels(*outs): return [c for c in kernels(*outs) if c.src[0].arg.name.startswith("scan")]
def programs(*outs): return [c for c in compile_linear(Tensor.linear_with_vars(*outs)[0]).src if c.src[0].op is Ops.PROGRAM]
def op_count(*outs): return sum(estimate_uop(c).ops for c in programs(*outs))

def work_items(call):
  return math.prod(u.vmax + 1 for u in call.src[0].toposort() if u.op is Ops.RANGE and u.arg[-1] in (AxisType.GLOBAL, AxisType.LOCAL))

def sectors_per_warp(call, least, together=False):
  """
  The most 32-byte sectors that 32 neighbouring work items touch in one access to a float32 buffer of at least `least` elements. 4 is ideal.
  With `together`, a sector counts once for all accesses to a buffer, as for those of an item's run.
  """
  nodes = call.src[0].toposort()
  (item,) = [u for u in nodes if u.op is Ops.RANGE and u.arg[-1] is AxisType.LOCAL]
  middle = {u: UOp.const(u.vmax // 2) for u in nodes if u.op is Ops.RANGE}
  def sectors(index): return {index.substitute(middle | {item: UOp.const(i)}).ssimplify() // 8 for i in range(min(32, item.vmax + 1))}
  groups = {}
  for u in nodes:
    if u.op is Ops.INDEX and u.src[0].op is Ops.PARAM and u.src[0].max_numel() >= least:
      groups.setdefault(u.src[0] if together else u, []).append(sectors(u.src[1].get_idx()))
  return max(len(set().union(*group)) / len(group) for group in groups.values())
