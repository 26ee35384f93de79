import functools
from typing import Callable
from tinygrad.codegen.opt import scan as rules
from tinygrad.helpers import argsort, dedup
from tinygrad.schedule.indexing import data_srcs
from tinygrad.uop.ops import GroupOp, Ops, UOp, sint, strong_dtype
from tinygrad.uop.scan import MARKERS, cut, delay, downstream, extend, head, is_const, is_head, operands, pair, put, recurrence

Combine = Callable[[list[UOp], list[UOp]], list[UOp]]

def _wide(u:UOp) -> dict[int, sint]: return {d:s for d,s in enumerate(u.shape) if isinstance(s, UOp) or s != 1}
def _is_pointwise(u:UOp) -> bool:
  if u.op in (Ops.RESHAPE, Ops.BITCAST): return list(_wide(u).values()) == list(_wide(u.src[0]).values())
  return u.op in GroupOp.Elementwise|MARKERS|{Ops.EXPAND, Ops.PERMUTE}

def _scalar_scan(xs:list[UOp], body:list[UOp], shape:tuple[sint, ...], axis:int, reverse:bool) -> list[UOp]:
  """Scans the leaves of `shape` with a scalar body. The other leaves that they read are broadcast to `shape` and ride along."""
  # a value is tracked with the axes of `shape` that its wide axes run along
  leaves = [(i, tuple(_wide(body[i]))) for i,x in enumerate(xs) if x.shape == shape]
  @functools.cache
  def scalar(u:UOp, axes:tuple[int, ...]) -> UOp:
    if is_const(u): return scalar(u.src[0], ()).cast(u.dtype) if u.src else u
    if u.op is Ops.PARAM:
      if (leaf:=(u.arg.slot//2, axes)) not in leaves: leaves.append(leaf)
      return UOp.param(2*leaves.index(leaf) + u.arg.slot%2, u.dtype, (), addrspace=None)
    along = dict(zip([u.marg[d] for d in _wide(u)] if u.op is Ops.PERMUTE else _wide(u), axes))
    srcs = [scalar(s, axes if u.op is Ops.RESHAPE else tuple(along[d+u.ndim-s.ndim] for d in _wide(s))) for s in data_srcs(u.op, u.src)]
    return srcs[0] if u.op in GroupOp.Movement else u.replace(src=tuple(srcs))
  def broadcast(x:UOp, axes:tuple[int, ...]) -> UOp:
    x = x.reshape(tuple(_wide(x).values())).permute(argsort([*axes[:(at:=list(_wide(x)).index(axis))], axis, *axes[at:]]))
    return x.reshape(tuple(s if d in (*axes, axis) else 1 for d,s in enumerate(shape))).expand(shape)
  scalars = [scalar(body[i], axes) for i,axes in leaves]  # leaves grows as this runs
  return recurrence([broadcast(xs[i], axes) for i,axes in leaves], scalars, axis, reverse)

def _inclusive(xs:list[UOp], fn:Combine, inputs:list[UOp], outs:UOp, axis:int, reverse:bool) -> list[UOp]:
  """Makes a SCAN of `outs`, the trace of `fn` on `inputs`, if a loop can run it. Otherwise builds the tree."""
  traced = downstream(outs, *inputs)
  pointwise = all(map(_is_pointwise, ops:=[u for u in traced if u not in (outs, *inputs)]))
  # a captured tensor becomes one more leaf, which is the same at every step
  outside = dedup(s for u in (*ops, outs) for s in data_srcs(u.op, u.src) if s not in traced and s._shape is not None and not is_const(s))
  captured = [s for s in outside if pointwise or s.device is not None or s.variables()]
  srcs = xs + [c.cast(strong_dtype(c.dtype)).expand((1,)*axis + (xs[0].shape[axis],) + c.shape) for c in captured]
  if not pointwise and not rules.loops_slices(srcs, inputs + ops):
    return tree(xs, lambda *sides: [y.contiguous_backward() for y in fn(*sides)], axis, reverse)
  extra = (slices:=operands(srcs, axis, pointwise=False))[len(inputs)+1::2]
  subs = dict(zip(inputs, slices)) | {c: p.reshape(c.shape).cast(c.dtype) for c,p in zip(captured, extra)}
  body = [*outs.substitute(subs, walk=True).src, *extra]
  if not pointwise: return recurrence(srcs, body, axis, reverse)[:len(xs)]
  scans = {shape: iter(_scalar_scan(srcs, body, shape, axis, reverse)) for shape in dedup(x.shape for x in xs)}
  return [next(scans[x.shape]) for x in xs]

def tree(xs:list[UOp], fn:Combine, axis:int, reverse:bool=False) -> list[UOp]:
  """Scans the pairs to get the odd positions, then fills in the even ones: 2n combines, 2*log2(n) deep."""
  if reverse: return [y.flip(axis) for y in tree([x.flip(axis) for x in xs], fn, axis)]
  if isinstance(n:=xs[0].shape[axis], UOp):
    def masked(left:list[UOp], right:list[UOp]) -> list[UOp]:
      # past the end fn gets the first element, since a zero gradient times the derivative at padding could be NaN
      real = [right[-1].reshape(put((1,)*x.ndim, axis, -1)) for x in xs]
      return fn(*[[ok.where(v, head(x, axis).detach()) for ok,v,x in zip(real, side, xs)] for side in (left, right)]) + right[-1:]
    padded = [x.pad_to(put(x.shape, axis, n.vmax)) for x in (*xs, UOp.const(True).expand((1,)*axis + (n,)))]
    return [cut(y, axis, 0, n) for y in tree(padded, masked, axis)[:-1]]
  if n == 1: return xs
  pairs = [x.pad_to(put(x.shape, axis, n+n%2)).unflatten(axis, ((n+1)//2, 2)) for x in xs]
  def every_other(start:int, count:int) -> list[UOp]: return [cut(cut(p, axis+1, start%2, 1).squeeze(axis+1), axis, start//2, count) for p in pairs]
  odd = tree([y.contiguous() for y in fn(every_other(0, n//2), every_other(1, n//2))], fn, axis)
  even = fn([cut(y, axis, 0, (n-1)//2) for y in odd], every_other(2, (n-1)//2)) if n > 2 else odd
  even, odd = ([y.contiguous().pad_to(put(y.shape, axis, (n+1)//2)).unsqueeze(axis+1) for y in ys] for ys in (even, odd))
  woven = [is_head(p, axis+1).where(is_head(p, axis).where(p, delay(e, axis)), o) for p,e,o in zip(pairs, even, odd)]
  return [cut(y.flatten(axis, axis+1), axis, 0, n).contiguous() for y in woven]

def _across_devices(xs:list[UOp], fn:Combine, devices:tuple[str, ...], axis:int, reverse:bool, initial:list[UOp]|None, exclusive:bool) -> list[UOp]:
  """Each device scans its part, and only the parts' totals are exchanged."""
  def split(ys:list[UOp]) -> list[UOp]: return [y.unflatten(axis, (len(devices), -1)) for y in ys]
  def merge(ys:list[UOp]) -> list[UOp]: return [y.flatten(axis, axis+1) for y in ys]
  local = scan(split(xs), lambda left, right: split(fn(merge(left), merge(right))), axis+1, reverse)
  totals = [y.copy_to_device(devices) for y in merge([head(y, axis+1, not reverse) for y in local])]
  if initial is not None: carries = scan(totals, fn, axis, reverse, initial, exclusive=True)
  else: carries = [is_head(y, axis, reverse).where(y.detach(), delay(y, axis, reverse)) for y in scan(totals, fn, axis, reverse)]
  # this copy is free, and it gathers the sharded gradient on the way back
  carries = [c.copy_to_device(devices).unsqueeze(axis+1).expand(y.shape) for c,y in zip(carries, local)]
  ys = split(fn(merge(carries), merge(local)))
  if initial is None: ys = [is_head(y, axis, reverse).where(first, y) for first,y in zip(local, ys)]
  return merge([is_head(y, axis+1, reverse).where(c, delay(y, axis+1, reverse)) for c,y in zip(carries, ys)] if exclusive else ys)

def scan(xs:list[UOp], fn:Combine, axis:int, reverse:bool, initial:list[UOp]|None=None, exclusive:bool=False) -> list[UOp]:
  # the trace at length 1 is the body. the one at length 2 only catches a fn that shortens its batch
  for length in (2, 1):
    inputs = [UOp.param(next(UOp.unique_num), x.dtype, put(x.shape, axis, length), x.device, name="operand") for x in pair(xs, xs)]
    outs = UOp.maketuple(*fn(inputs[::2], inputs[1::2]))
  if (n:=xs[0].shape[axis]) == 0: return xs
  for x in xs:
    if isinstance(x.device, tuple) and x.axis == axis: return _across_devices(xs, fn, x.device, axis, reverse, initial, exclusive)
  if initial is not None:
    heads = initial if exclusive else fn(initial, [head(x, axis, reverse) for x in xs])
    # the new head is padded and not broadcast, or the gradient of each input would sum over the whole axis
    xs = [is_head(x, axis, reverse).where(extend(h, axis, n-1, reverse), delay(x, axis, reverse) if exclusive else x) for h,x in zip(heads, xs)]
  return xs if n == 1 else _inclusive(xs, fn, inputs, outs, axis, reverse)
