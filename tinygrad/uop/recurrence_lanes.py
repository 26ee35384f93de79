# A batch axis is one that no op of the step mixes along. Each index along it is a lane, which can run by itself.
from __future__ import annotations
import functools
from dataclasses import replace
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence
from tinygrad.helpers import prod
from tinygrad.uop.ops import GroupOp, Ops, UOp, sint, ssimplify
from tinygrad.uop.recurrence import Carry, Input, Keep, Recurrence, stand_in
from tinygrad.uop.scan import MARKERS, operands

# where each batch axis is in a value, or None if the value is the same in all its lanes.
# a reduce drops the leading axes of its src, so one that it sums over counts back from 0
Axes = tuple[int|None, ...]

class Use(NamedTuple):
  value: UOp
  axes: Axes

class _Mixes(Exception): pass

def _axis_in(src:UOp, u:UOp, axis:int) -> int|None:
  """The axis of its operand `src` that `axis` of `u` runs along."""
  if u.op in GroupOp.Elementwise|MARKERS|{Ops.EXPAND} or (u.op is Ops.STACK and axis > 0):
    if (d:=axis + src.ndim - u.ndim) < 0 or _same(src.shape[d], 1): return None
    if _same(src.shape[d], u.shape[axis]): return d
  if u.op is Ops.REDUCE: return axis + u.arg[1]
  if u.op is Ops.PERMUTE: return u.marg[axis]
  if u.op is Ops.FLIP and not u.marg[axis]: return axis
  if u.op in (Ops.PAD, Ops.SHRINK) and _same(src.shape[axis], u.shape[axis]): return axis
  if u.op is Ops.RESHAPE:
    for d,size in enumerate(src.shape):
      if _same(size, u.shape[axis]) and _same(prod(src.shape[:d]), prod(u.shape[:axis])): return d
  raise _Mixes

def _same(a:sint, b:sint) -> bool: return isinstance(difference:=ssimplify(a - b), int) and difference == 0

def _operand_uses(u:UOp, axes:Axes) -> list[Use]:
  return [Use(s, tuple(None if axis is None else _axis_in(s, u, axis) for axis in axes)) for s in operands(u)]

def resized(shape:Sequence[sint], axes:Axes, sizes:Sequence[sint]) -> tuple[sint, ...]:
  return tuple(sizes[axes.index(d)] if d in axes else size for d,size in enumerate(shape))

def shifted(axes:Axes, start:int=0) -> Axes:
  """Once an axis is put in at `start`."""
  return tuple(None if axis is None or axis < 0 else axis + (axis >= start) for axis in axes)

class Lanes(NamedTuple):
  """Some batch axes of a recurrence."""
  sizes: tuple[sint, ...]
  carry: tuple[Axes, ...]
  outputs: tuple[Axes, ...]

  def __or__(self, other:Lanes) -> Lanes:
    def joined(mine:tuple[Axes, ...], theirs:tuple[Axes, ...]) -> tuple[Axes, ...]: return tuple(a + b for a,b in zip(mine, theirs))
    return Lanes(self.sizes + other.sizes, joined(self.carry, other.carry), joined(self.outputs, other.outputs))

  def only(self, kept:Sequence[int]) -> Lanes:
    def picked(values:Sequence) -> tuple: return tuple(values[b] for b in kept)
    return Lanes(picked(self.sizes), tuple(map(picked, self.carry)), tuple(map(picked, self.outputs)))

  def uses(self, r:Recurrence) -> list[Use]:
    """Every value of the step and what it captures. An input or a captured tensor may be used along different axes."""
    return list(_walk(r, map(Use, r.values, self.outputs + self.carry)))

  def stored_axes(self, r:Recurrence, output:int) -> Axes:
    out = r.outputs[output]
    return shifted(self.outputs[output], out.axis if out.keep is Keep.EVERY else out.value.ndim)

def _walk(r:Recurrence, roots:Iterable[Use]) -> Iterator[Use]:
  seen, todo, results = set[Use](), list(roots), {c.param: c.result for c in r.carry}
  while todo:
    if (use:=todo.pop()) in seen: continue
    seen.add(use)
    yield use
    if use.value in results: todo.append(Use(results[use.value], use.axes))
    elif use.value in r.varying and use.value not in r.params: todo += _operand_uses(*use)

def _carry_axes(r:Recurrence, known:dict[UOp, Axes], root:Use) -> dict[UOp, Axes]|None:
  """Adds the axis that `root` needs of each carry, unless one is needed along two."""
  found, carry = dict(known), {c.param for c in r.carry}
  try: return found if all(found.setdefault(u, axes) == axes for u,axes in _walk(r, [root]) if u in carry) else None
  except _Mixes: return None

def _output_axes(keep:Keep, y:UOp, size:sint) -> list[int|None]:
  # lanes can each add up their own part of a sum
  summed = y.src[0].shape[:y.arg[1]] if keep is Keep.SUM and y.op is Ops.REDUCE and y.arg[0] is Ops.ADD else ()
  return [*[d for d,n in enumerate(summed + y.shape, -len(summed)) if _same(n, size)], None]

def _batch_axis(r:Recurrence, param:UOp, axis:int, others:Lanes) -> Lanes|None:
  if (known:=_carry_axes(r, {}, Use(param, (axis,)))) is None: return None
  outputs: list[Axes] = []
  for out,taken in zip(r.outputs, others.outputs):
    choices = [(d,) for d in _output_axes(out.keep, out.value, param.shape[axis]) if d is None or d not in taken]
    tried = ((axes, _carry_axes(r, known, Use(out.value, axes))) for axes in choices)
    if (fit:=next(((axes, found) for axes,found in tried if found is not None), None)) is None: return None
    outputs.append(fit[0])
    known = fit[1]
  carry = tuple(known.get(c.param, (None,)) for c in r.carry)
  if any(d is not None and d in taken for (d,),taken in zip(carry, others.carry)): return None
  return Lanes((param.shape[axis],), carry, tuple(outputs))

def no_lanes(r:Recurrence) -> Lanes: return Lanes((), ((),) * len(r.carry), ((),) * len(r.outputs))

def batch_axes(r:Recurrence) -> list[Lanes]:
  """Those of the largest carry come first, from its outermost."""
  found, so_far = [], no_lanes(r)
  for i,c in sorted(enumerate(r.carry), key=lambda item: -item[1].param.max_numel()):
    for axis,size in enumerate(c.param.max_shape):
      if size > 1 and axis not in so_far.carry[i] and (lanes:=_batch_axis(r, c.param, axis, so_far)) is not None:
        found.append(lanes)
        so_far |= lanes
  return found

def sharded_lanes(r:Recurrence) -> Lanes|None:
  """A batch axis that something is sharded on."""
  shard_axes = {c.param: c.initial.axis for c in r.carry} | {u: u.axis for u in r.captured}
  shard_axes |= {x.param: x.steps.axis - 1 for x in r.inputs if x.steps.axis is not None}
  return next((lanes for lanes in batch_axes(r) if any(d is not None and d == shard_axes.get(u) for u,(d,) in lanes.uses(r))), None)

class Part:
  """The recurrence of a block of lanes with the given sizes. `cut` takes that block out of a tensor."""
  def __init__(self, whole:Recurrence, lanes:Lanes, sizes:Sequence[sint], cut:Callable[[UOp, Axes], UOp]):
    self.whole, self.sizes, self.cut = whole, sizes, cut
    self.steps = dict(whole.inputs)
    self.inputs: list[Input] = []
    self.axes: dict[UOp, Axes] = {}  # of each new value
    self.of = functools.cache(self._of)
    carry = tuple(Carry(self.of(c.param, axes), cut(c.initial, axes), self.of(c.result, axes)) for c,axes in zip(whole.carry, lanes.carry))
    outputs = tuple(out._replace(value=self.of(out.value, axes)) for out,axes in zip(whole.outputs, lanes.outputs))
    self.recurrence = replace(whole, carry=carry, inputs=tuple(self.inputs), outputs=outputs)

  def _of(self, u:UOp, axes:Axes) -> UOp:
    if u not in self.whole.varying: return self.cut(u, axes) if any(d is not None for d in axes) or u in self.whole.captured else u
    if u in self.whole.params: new = stand_in(u, u.device, resized(u.shape, axes, self.sizes))
    else: new = self._resize(u, axes, [self.of(*use) for use in _operand_uses(u, axes)])
    if u in self.steps: self.inputs.append(Input(new, self.cut(self.steps[u], shifted(axes))))
    self.axes[new] = axes
    return new

  def _resize(self, u:UOp, axes:Axes, srcs:list[UOp]) -> UOp:
    if u.op not in GroupOp.Movement-{Ops.PERMUTE, Ops.FLIP}: return u.replace(src=tuple(srcs))
    shape = resized(u.shape, axes, self.sizes)
    if u.op is Ops.RESHAPE: return srcs[0].reshape(shape)
    if u.op is Ops.EXPAND: return srcs[0]._mop(u.op, shape[:len(u.marg)])
    return srcs[0]._mop(u.op, tuple((start, size) for (start, _),size in zip(u.marg, shape)))
