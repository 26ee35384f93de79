# Traces `fn`, and makes a SCAN of the trace if the scheduler can run it.
import functools
from typing import Callable, NamedTuple, Sequence
from tinygrad.dtype import dtypes, strong_dtype
from tinygrad.helpers import argsort, dedup
from tinygrad.mixin.scan.sharded import scan_across_devices
from tinygrad.uop.ops import GroupOp, Ops, UOp, sint
from tinygrad.uop.scan import MARKERS, Body, ScanInfo, is_const, operands, param, params
from tinygrad.uop.scan_tree import Combine, check_combine, placeholders, scan, tree

class Trace(NamedTuple):
  """One step of `fn`, with the tensors that it captures as constants."""
  body: Body
  ops: list[UOp]  # that it runs on its operands

Form = Callable[[list[UOp], Trace, int, bool], list[UOp]|None]

def traced_scan(xs:list[UOp], fn:Combine, axis:int, reverse:bool, initial:list[UOp]|None, exclusive:bool, *, forms:Sequence[Form]) -> list[UOp]:
  """Takes the first of `forms` that fits the trace, or else the tree."""
  if xs[0].max_shape[axis] and any(isinstance(x.device, tuple) and x.axis == axis for x in xs):
    check_combine(xs, fn, axis)
    return scan_across_devices(xs, fn, axis, reverse, initial, exclusive)
  def inclusive(xs:list[UOp], *_:object) -> list[UOp]:
    trace = _trace(xs, fn, axis)
    return next((ys for form in forms if (ys:=form(xs, trace, axis, reverse))), None) or tree(xs, fn, axis, reverse)
  return scan(xs, fn, axis, reverse, initial, exclusive, inclusive)

def _trace(xs:list[UOp], fn:Combine, axis:int) -> Trace:
  left, right = placeholders(xs, axis, 1), placeholders(xs, axis, 1)
  return trace_of(left, right, fn(left, right))

def trace_of(left:Sequence[UOp], right:Sequence[UOp], results:Sequence[UOp]) -> Trace:
  traced = dict.fromkeys((*left, *right))
  for u in UOp.sink(*results).backward_slice:
    if any(s in traced for s in u.src): traced[u] = None
  ops = list(traced)[len(left) + len(right):]
  outside = dedup(u for u in (*results, *(s for op in ops for s in operands(op))) if u not in traced and u._shape is not None)
  # a constant with a float dtype is captured like any tensor, since it can be asked for its gradient
  captured = [u for u in outside if not is_const(u) or (u.is_floating_point() and u.dtype not in dtypes.weaks)]
  return Trace(Body(tuple(left), tuple(right), tuple(results), tuple(captured)), ops)

# ***** from a pointwise trace to a scalar body. its leaves may differ in shape, and it may broadcast them and capture tensors *****

def _wide(u:UOp) -> dict[int, sint]: return {d:size for d,size in enumerate(u.shape) if isinstance(size, UOp) or size != 1}

def is_pointwise(u:UOp) -> bool:
  if u.op in (Ops.RESHAPE, Ops.BITCAST): return list(_wide(u).values()) == list(_wide(u.src[0]).values())
  return u.op in GroupOp.Elementwise|MARKERS|{Ops.EXPAND, Ops.PERMUTE}

def pointwise_scan(xs:list[UOp], trace:Trace, axis:int, reverse:bool) -> list[UOp]|None:
  if not all(map(is_pointwise, trace.ops)): return None
  by_shape = {shape: iter(_scan_shape(xs, trace.body, shape, axis, reverse)) for shape in dedup(x.shape for x in xs)}
  return [next(by_shape[x.shape]) for x in xs]

class _Leaf(NamedTuple):
  value: UOp             # an input or a constant of the trace
  axes: tuple[int, ...]  # for each of its axes wider than 1, the axis of the scan's shape that it runs along

class _Scalars:
  """Gives each value of a trace as a scalar. What it reads on the way is added to `leaves`."""
  def __init__(self, trace:Body, leaves:list[_Leaf]):
    self.trace, self.leaves = trace, leaves
    self.of = functools.cache(self._of)

  def _of(self, u:UOp, axes:tuple[int, ...]) -> UOp:
    if u in self.trace.carry: return self._read("carry", _Leaf(self.trace.inputs[self.trace.carry.index(u)], axes))
    if u in self.trace.inputs + self.trace.constants: return self._read("input", _Leaf(u, axes))
    if is_const(u): return self.of(u.src[0], ()).cast(u.dtype) if u.src else u
    if u.op is Ops.RESHAPE: return self.of(u.src[0], axes)
    along = dict(zip([u.marg[d] for d in _wide(u)] if u.op is Ops.PERMUTE else _wide(u), axes))
    srcs = [self.of(s, tuple(along[d + u.ndim - s.ndim] for d in _wide(s))) for s in operands(u)]
    return srcs[0] if u.op in GroupOp.Movement else u.replace(src=tuple(srcs))

  def _read(self, role:str, leaf:_Leaf) -> UOp:
    if leaf not in self.leaves: self.leaves.append(leaf)
    return param(role, self.leaves.index(leaf), leaf.value.dtype).cast(leaf.value.dtype)

def _scan_shape(xs:list[UOp], trace:Body, shape:tuple[sint, ...], axis:int, reverse:bool) -> list[UOp]:
  """Scans the leaves of `shape` with a scalar body. All else that they read is broadcast to `shape`, as more leaves."""
  scalars = _Scalars(trace, [_Leaf(p, tuple(_wide(p))) for p,x in zip(trace.inputs, xs) if x.shape == shape])
  srcs: list[UOp] = []
  results: list[UOp] = []
  while len(srcs) < len(scalars.leaves):
    value, axes = scalars.leaves[len(srcs)]
    along = dict(zip(_wide(value), axes))
    if value in trace.constants:
      results.append(param("input", len(srcs), value.dtype))
      srcs.append(_broadcast(value, along, shape))
    else:
      results.append(scalars.of(trace.results[i:=trace.inputs.index(value)], axes))
      srcs.append(_broadcast(xs[i], along | {axis: axis}, shape))
  body = Body(params("carry", srcs, scalar=True), params("input", srcs, scalar=True), tuple(results))
  return ScanInfo(body, axis, reverse)(*srcs)

def _broadcast(x:UOp, along:dict[int, int], shape:tuple[sint, ...]) -> UOp:
  """Broadcasts `x` to `shape`, with its axis d along axis `along[d]`."""
  x = x.cast(strong_dtype(x.dtype)).reshape(tuple(_wide(x).values())).permute(argsort([along[d] for d in sorted(along)]))
  return x.reshape(tuple(size if d in along.values() else 1 for d,size in enumerate(shape))).expand(shape)
