# A batch axis is one that no op of the step mixes along. Each index along it is a lane, which can run by itself.
from __future__ import annotations
import functools, operator, weakref
from dataclasses import replace
from typing import Callable, Iterable, Iterator, NamedTuple, Sequence, TypeGuard
from tinygrad.helpers import prod, unwrap
from tinygrad.uop.index import index_axis, table_axis
from tinygrad.uop.loop import Carry, Input, Keep, Loop, Output, Role
from tinygrad.uop.ops import GroupOp, Ops, UOp, sint, ssimplify
from tinygrad.uop.product import product_of
from tinygrad.uop.scan import MARKERS, operands, stand_in

# where each batch axis is in a value, or None if the value is the same in all its lanes.
# a reduce drops the leading axes of its src, so one that an output is reduced over counts back from 0.
# for an inner LOOP, it is the number of that loop's own batch axis
Axes = tuple[int|None, ...]

def is_present(axis:int|None) -> TypeGuard[int]: return axis is not None and axis >= 0
def is_reduced(axis:int|None) -> TypeGuard[int]: return axis is not None and axis < 0

class Use(NamedTuple):
  value: UOp
  axes: Axes

class _Mixes(Exception): pass

def axis_in(src:UOp, u:UOp, axis:int) -> int|None:
  """The axis of its operand `src` that `axis` of `u` runs along."""
  if u.op is Ops.REDUCE: return axis + u.arg[1]
  if is_reduced(axis): return axis
  if u.op in GroupOp.Elementwise|MARKERS|{Ops.EXPAND} or (u.op is Ops.STACK and axis > 0):
    if (d:=axis + src.ndim - u.ndim) < 0 or same_size(src.shape[d], 1): return None
    if same_size(src.shape[d], u.shape[axis]): return d
  if u.op is Ops.GETTUPLE and src.op is Ops.LOOP: return Inner.of(src).number(u.arg, axis)
  if u.op is Ops.GETTUPLE and src.op is Ops.SCAN and src.arg.body.pointwise: return axis
  if u.op in (Ops.SCAN, Ops.ARGSORT) and axis != u.arg.axis: return axis
  if u.op is Ops.PERMUTE: return u.marg[axis]
  if u.op is Ops.FLIP and not u.marg[axis]: return axis
  if u.op in (Ops.PAD, Ops.SHRINK) and same_size(src.shape[axis], u.shape[axis]): return axis
  if u.op is Ops.RESHAPE:
    for d,size in enumerate(src.shape):
      if same_size(size, u.shape[axis]) and same_size(prod(src.shape[:d]), prod(u.shape[:axis])): return d
  raise _Mixes

def same_size(a:sint, b:sint) -> bool: return isinstance(difference:=ssimplify(a - b), int) and difference == 0

def operand_uses(u:UOp, axes:Axes) -> list[Use]:
  if u.op is Ops.LOOP: return Inner.of(u).source_uses(axes)
  if u.op is Ops.GATHER: return [Use(u.src[0], tuple(table_axis(u, axis) for axis in axes)), Use(u.src[1], axes)]
  if u.op is Ops.SCATTER:
    if u.arg.axis in axes: raise _Mixes
    return [Use(u.src[0], axes), *[Use(s, tuple(None if axis is None else index_axis(u, axis) for axis in axes)) for s in u.src[1:]]]
  return [Use(s, tuple(None if axis is None else axis_in(s, u, axis) for axis in axes)) for s in operands(u)]

def resized(shape:Sequence[sint], axes:Axes, sizes:Sequence[sint]) -> tuple[sint, ...]:
  return tuple(sizes[axes.index(d)] if d in axes else size for d,size in enumerate(shape))

def shifted(axes:Axes, start:int=0) -> Axes:
  """Where the axes are once another is put in at `start`."""
  return tuple(axis + (axis >= start) if is_present(axis) else None for axis in axes)

def _varies_along(x:UOp, axis:int) -> bool:
  """False if its views only repeat elements along that axis."""
  if x.max_shape[axis] == 1 or x.op not in GroupOp.Movement: return x.max_shape[axis] > 1
  try: return (inner:=axis_in(x.src[0], x, axis)) is not None and _varies_along(x.src[0], inner)
  except _Mixes: return True

def factors(reduce:UOp) -> dict[UOp, UOp]:
  """Each operand of the product that it adds up, in the layout of its src, and with size 1 along the axes that it lacks."""
  def laid_out(x:UOp, term:UOp) -> UOp:
    if term.op is Ops.MUL: return x.reshape((1,) * (term.ndim - x.ndim) + x.shape)
    x = laid_out(x, term.src[0])
    if term.op is Ops.RESHAPE: return x._broadcast_to(term.src[0].shape).reshape(term.shape)
    return x.permute(term.marg) if term.op is Ops.PERMUTE else x
  found = {x: laid_out(x, reduce.src[0]) for x in unwrap(product_of(reduce)).src}
  return {x: y.shrink_to(tuple(n if _varies_along(y, d) else 1 for d,n in enumerate(y.shape))) for x,y in found.items()}

class Lanes(NamedTuple):
  """Some batch axes of a loop."""
  sizes: tuple[sint, ...]
  carry: tuple[Axes, ...]
  outputs: tuple[Axes, ...]

  def __or__(self, other:Lanes) -> Lanes:
    def joined(mine:tuple[Axes, ...], theirs:tuple[Axes, ...]) -> tuple[Axes, ...]: return tuple(a + b for a,b in zip(mine, theirs))
    return Lanes(self.sizes + other.sizes, joined(self.carry, other.carry), joined(self.outputs, other.outputs))

  def only(self, kept:Sequence[int]) -> Lanes:
    def picked(values:Sequence) -> tuple: return tuple(values[b] for b in kept)
    return Lanes(picked(self.sizes), tuple(map(picked, self.carry)), tuple(map(picked, self.outputs)))

  def uses(self, loop:Loop) -> list[Use]:
    """Every value of the step and what it captures. An input or a captured tensor may be used along different axes."""
    return list(_walk(loop, map(Use, loop.values, self.outputs + self.carry)))

  def stored_axes(self, loop:Loop, output:int) -> Axes:
    out = loop.outputs[output]
    return shifted(self.outputs[output], out.value.ndim if out.keep in (Keep.SUM, Keep.LAST) else out.axis)

def _walk(loop:Loop, roots:Iterable[Use]) -> Iterator[Use]:
  seen, todo, results = set[Use](), list(roots), {c.param: c.result for c in loop.carry}
  while todo:
    if (use:=todo.pop()) in seen: continue
    seen.add(use)
    yield use
    if use.value in results: todo.append(Use(results[use.value], use.axes))
    elif use.value in loop.varying and use.value not in loop.params: todo += operand_uses(*use)

def _carry_axes(loop:Loop, known:dict[UOp, Axes], root:Use) -> dict[UOp, Axes]|None:
  """Adds the axis that `root` needs of each carry, unless one is needed along two."""
  found, carry = dict(known), {c.param for c in loop.carry}
  try: return found if all(found.setdefault(u, axes) == axes for u,axes in _walk(loop, [root]) if u in carry) else None
  except _Mixes: return None

def reduce_behind(y:UOp) -> UOp|None:
  """The REDUCE that `y` is, in this or another layout."""
  return reduce_behind(y.src[0]) if y.op in (Ops.RESHAPE, Ops.PERMUTE) else y if y.op is Ops.REDUCE else None

def _output_axes(loop:Loop, out:Output, size:sint) -> list[int|None]:
  """Lanes can each take their own part of a reduce in the step, which is then joined after the loop."""
  reduce, reduced = reduce_behind(out.value), tuple[sint, ...]()
  if reduce is not None and reduce in loop.varying and (out.keep is Keep.EVERY or reduce.arg[0] is Ops.ADD):
    reduced = reduce.src[0].shape[:reduce.arg[1]]
  return [*[d for d,n in (*enumerate(out.value.shape), *enumerate(reduced, -len(reduced))) if same_size(n, size)], None]

def _fit_output(loop:Loop, out:Output, size:sint, taken:Axes, known:dict[UOp, Axes]) -> tuple[Axes, dict[UOp, Axes]]|None:
  """The first axis of the output that agrees with the `known` axes of the carries, and all that is known of those then."""
  for axis in _output_axes(loop, out, size):
    if axis is not None and axis in taken: continue
    if (found:=_carry_axes(loop, known, Use(out.value, (axis,)))) is not None: return (axis,), found
  return None

def _batch_axis(loop:Loop, param:UOp, axis:int, others:Lanes) -> Lanes|None:
  """Follows that axis of a carry to the other carries and to the outputs. None if the step mixes along it."""
  if (known:=_carry_axes(loop, {}, Use(param, (axis,)))) is None: return None
  outputs: dict[int, Axes] = {}
  pending = {i: {c.param for c in loop.only([i]).carry} for i in range(len(loop.outputs))}
  while pending:
    # an output that reads none of the known carries would have to guess
    i = next((i for i,reads in pending.items() if not reads.isdisjoint(known)), min(pending))
    if (fit:=_fit_output(loop, loop.outputs[i], param.shape[axis], others.outputs[i], known)) is None: return None
    outputs[i], known = fit
    del pending[i]
  carry = tuple(known.get(c.param, (None,)) for c in loop.carry)
  if any(d is not None and d in taken for (d,),taken in zip(carry, others.carry)): return None
  return Lanes((param.shape[axis],), carry, tuple(outputs[i] for i in sorted(outputs)))

def no_lanes(loop:Loop) -> Lanes: return Lanes((), ((),) * len(loop.carry), ((),) * len(loop.outputs))

def batch_axes(loop:Loop) -> list[Lanes]:
  """Those of the largest carry come first, from its outermost."""
  found, so_far = [], no_lanes(loop)
  for i,c in sorted(enumerate(loop.carry), key=lambda item: -item[1].param.max_numel()):
    for axis,size in enumerate(c.param.max_shape):
      if size > 1 and axis not in so_far.carry[i] and (lanes:=_batch_axis(loop, c.param, axis, so_far)) is not None:
        found.append(lanes)
        so_far |= lanes
  return found

def sharded_lanes(loop:Loop) -> Lanes|None:
  """A batch axis that something is sharded on, and that outputs are at most summed over."""
  shard_axes = {c.param: c.initial.axis for c in loop.carry} | {u: u.axis for u in loop.captured}
  shard_axes |= {x.param: x.steps.axis - 1 for x in loop.inputs if x.steps.axis is not None}
  def fits(uses:list[Use]) -> bool:
    only_sums = all(u.arg[0] is Ops.ADD for u,(d,) in uses if u.op is Ops.REDUCE and is_reduced(d))
    return only_sums and any(d is not None and d == shard_axes.get(u) for u,(d,) in uses)
  return next((lanes for lanes in batch_axes(loop) if fits(lanes.uses(loop))), None)

def shard_axis(node:UOp, output:int) -> int|None:
  if all(x.axis is None for x in node.src) or (lanes:=sharded_lanes(loop:=node.arg.open(node.src))) is None: return None
  return lanes.stored_axes(loop, output)[0]

# ***** a loop in a step *****

_inner: weakref.WeakKeyDictionary[UOp, Inner] = weakref.WeakKeyDictionary()

class Inner:
  """What it captures may vary with the outer step, so that counts as given."""
  def __init__(self, loop:Loop):
    self.loop = replace(loop, given=tuple(loop.captured), outside=frozenset())
    self.batch_axes = batch_axes(self.loop)
    self.known_uses: dict[Axes, list[Use]] = {}

  @staticmethod
  def of(node:UOp) -> Inner:
    if node not in _inner: _inner[node] = Inner(node.arg.open(node.src))
    return _inner[node]

  def find(self, output:int, axis:int) -> int|None:
    """The batch axis that an axis of a result runs along, unless another result is reduced over it."""
    return next((b for b,lanes in enumerate(self.batch_axes)
                 if lanes.stored_axes(self.loop, output) == (axis,) and not any(is_reduced(d) for d, in lanes.outputs)), None)

  def number(self, output:int, axis:int) -> int:
    if (found:=self.find(output, axis)) is None: raise _Mixes
    return found

  def lanes(self, numbers:Axes) -> Lanes:
    absent = Lanes((1,), ((None,),) * len(self.loop.carry), ((None,),) * len(self.loop.outputs))
    return functools.reduce(operator.or_, [absent if b is None else self.batch_axes[b] for b in numbers], no_lanes(self.loop))

  def uses(self, numbers:Axes) -> list[Use]:
    if numbers not in self.known_uses: self.known_uses[numbers] = self.lanes(numbers).uses(self.loop)
    return self.known_uses[numbers]

  def source_uses(self, numbers:Axes) -> list[Use]:
    steps, initial = dict(self.loop.inputs), [c.initial for c in self.loop.carry]
    read = [Use(steps[u], shifted(axes)) if u in steps else Use(u, axes) for u,axes in self.uses(numbers) if u in steps or u in self.loop.given]
    return [*map(Use, initial, self.lanes(numbers).carry), *read]

# ***** fewer lanes *****

class Part:
  """The loop of a block of lanes with the given sizes. `cut` takes that block out of a tensor."""
  def __init__(self, whole:Loop, lanes:Lanes, sizes:Sequence[sint], cut:Callable[[UOp, Axes], UOp]):
    self.whole, self.sizes, self.cut = whole, sizes, cut
    self.steps = dict(whole.inputs)
    self.inputs: list[Input] = []
    self.axes: dict[UOp, Axes] = {}  # of each new value
    self.of = functools.cache(self._of)
    carry = tuple(self._carry(c, axes) for c,axes in zip(whole.carry, lanes.carry))
    outputs = tuple(out._replace(value=self.of(out.value, axes)) for out,axes in zip(whole.outputs, lanes.outputs))
    self.loop = replace(whole, carry=carry, inputs=tuple(self.inputs), outputs=outputs, given=())

  def _carry(self, c:Carry, axes:Axes) -> Carry:
    initial = self.cut(c.initial, shifted(axes) if c.role is Role.REPLAYED else axes)
    return Carry(self.of(c.param, axes), initial, self.of(c.result, axes), c.role)

  def _of(self, u:UOp, axes:Axes) -> UOp:
    if u not in self.whole.varying: return self.cut(u, axes) if any(map(is_present, axes)) or u in self.whole.captured else u
    if u in self.whole.given: return self.cut(u, axes)
    if u.op is Ops.LOOP: return Part(Inner.of(u).loop, Inner.of(u).lanes(axes), self.sizes, self.of).loop.node()
    if u in self.whole.params: new = stand_in(u, u.device, resized(u.shape, axes, self.sizes))
    else: new = self._resize(u, axes, [self.of(*use) for use in operand_uses(u, axes)])
    if u in self.steps: self.inputs.append(Input(new, self.cut(self.steps[u], shifted(axes))))
    self.axes[new] = axes
    return new

  def _resize(self, u:UOp, axes:Axes, srcs:list[UOp]) -> UOp:
    if u.op not in GroupOp.Movement-{Ops.PERMUTE, Ops.FLIP}: return u.replace(src=tuple(srcs))
    shape = resized(u.shape, axes, self.sizes)
    if u.op is Ops.RESHAPE: return srcs[0].reshape(shape)
    if u.op is Ops.EXPAND: return srcs[0]._mop(u.op, shape[:len(u.marg)])
    return srcs[0]._mop(u.op, tuple((start, size) for (start, _),size in zip(u.marg, shape)))
