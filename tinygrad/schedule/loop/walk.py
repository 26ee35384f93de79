# The statements that take a loop through its steps, with the carry and the step's values in arrays. An inner loop gets the same.
import functools
from dataclasses import replace
from typing import Callable
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.schedule.kernel.assign import Scope
from tinygrad.schedule.kernel.builder import two_sum
from tinygrad.schedule.kernel.statements import Assign, For, Statement, While
from tinygrad.schedule.loop.prefetch import each_step
from tinygrad.schedule.loop.replay import Replay
from tinygrad.schedule.loop.step import Frame, Step, at_position
from tinygrad.schedule.loop.values import halves
from tinygrad.uop.loop import Carry, Keep, Loop, Role, steps_first
from tinygrad.uop.ops import UOp, sint, ssimplify
from tinygrad.uop.scan_tree import fresh

Writes = Callable[[int], UOp|None]  # for an output, which of its elements to store

def walk(frame:Frame, loop:Loop, dests:list[UOp], writes:Writes=lambda _: None) -> list[Statement]:
  return _Walk(frame, _without_aliases(loop), dests, writes).statements()

class _Walk:
  def __init__(self, frame:Frame, loop:Loop, dests:list[UOp], writes:Writes):
    self.frame, self.assigner, self.k, self.loop, self.dests, self.writes = frame, frame.assigner, frame.assigner.k, loop, dests, writes
    forward, self.backward, saved = halves(loop)
    self.carry = {c.param: frame.array(c.param) for c in self.backward.carry}
    self.offsets = {c: frame.array(c.param) for c in loop.carry if c.role is Role.COMPENSATED}
    self.sums = {i: frame.array(out.value) for i,out in enumerate(loop.outputs) if out.keep is Keep.SUM}
    self.replay = Replay(frame, forward, saved)

  def statements(self) -> list[Statement]:
    if self.loop.limit is not None: steps = self._up_to(self.carry[self.loop.limit.param])
    else: steps = [self._stretches()] if self.loop.interval else self._steps(UOp.const(0), self.loop.length)
    return [*self._start(), *steps, *self._end()]

  def _store(self, output:int, dest:UOp, array:UOp) -> list[Statement]: return self.assigner.copy(dest, array, self.writes(output))

  # ***** before and after the steps *****

  def _between_stretches(self, param:UOp) -> UOp: return next((x for c,x in self.offsets.items() if c.param is param), self.carry[param])

  def _start(self) -> list[Statement]:
    zeroed = [*self.sums.values(), *[self.carry[c.param] for c in self.offsets]]
    initial = [s for c in self.backward.carry for s in self.assigner.copy(self._between_stretches(c.param), c.initial, fuse=True)]
    return initial + [s for array in zeroed for s in self.assigner.copy(array, array.const_like(0))]

  def _end(self) -> list[Statement]:
    last = {i: self._between_stretches(out.value) for i,out in enumerate(self.loop.outputs) if out.keep is Keep.LAST}
    return [s for i,array in (self.sums | last).items() for s in self._store(i, self.dests[i], array)]

  # ***** stretches *****

  def _stretches(self) -> For:
    loop = self.loop
    walked, = self.k.loops(stretches:=ssimplify(ceildiv(loop.length, loop.interval)))
    stretch = stretches - 1 - walked if loop.reverse else walked
    first, is_even = stretch * loop.interval, isinstance(loop.length, int) and loop.length % loop.interval == 0
    count = loop.interval if is_even else (loop.length - first).minimum(loop.interval).maximum(1)
    saves = [s for i,out in enumerate(loop.outputs) if out.keep is Keep.CHECKPOINT
             for s in self._store(i, at_position(steps_first(self.dests[i], out.axis), stretch), self._between_stretches(out.value))]
    return For((walked,), [*saves, *self._replayed(stretch, count), *self._steps(first, count), *self._hand_over()])

  def _hand_over(self) -> list[Statement]:
    """A compensated carry is an offset plus a running sum. The offset takes all that it can of that, and leaves it the rounding error."""
    program: list[Statement] = []
    for c,offset in self.offsets.items():
      running, spare = self.carry[c.param], self.frame.array(c.param)
      total, error = two_sum(offset, running)
      program += [s for dest,value in ((spare, total), (running, error), (offset, spare)) for s in self.assigner.copy(dest, value)]
    return program

  def _replayed(self, stretch:UOp, count:sint) -> list[Statement]:
    if not self.loop.replayed: return []
    def position(number:UOp) -> UOp: return stretch * self.loop.interval + (number if self.loop.reverse else count - 1 - number)
    return [*self.replay.start(stretch), *each_step(self.frame, self.replay.forward, count, position, self.replay.step)]

  # ***** steps *****

  def _steps(self, first:UOp, count:sint) -> list[Statement]:
    """Those at `count` positions from `first`."""
    def body(number:UOp, position:UOp, inputs:dict[UOp, UOp]) -> list[Statement]:
      loads, given = self.replay.given(self.assigner.index(self.loop.interval or 1, count - 1 - number))
      return [*loads, *self._step(position, given | inputs)]
    return each_step(self.frame, self.backward, count, lambda number: first + (count - 1 - number if self.loop.reverse else number), body)

  def _up_to(self, limits:UOp) -> list[Statement]:
    """The steps before the highest limit, and at least one. That limit falls on the way forward."""
    (counter,), register = self.k.loops(self.loop.length), self.k.scratch((1,), dtypes.int32).index(0)
    peak = limits.max()
    array = self.assigner.array(peak, None)
    update, (highest,) = self.assigner.assign(array, peak, Scope({}, {peak})), self.k.read((), array)
    onward = Assign(register, (counter + (-1 if self.loop.reverse else 1)).cast(dtypes.int32))
    if self.loop.reverse: return [*update, Assign(register, highest - 1), While(counter, register, [*self._step(counter, {}), onward], register > -1)]
    return [Assign(register, register.const_like(0)), While(counter, register, [*self._step(counter, {}), *update, onward], register < highest)]

  def _step(self, position:UOp, given:dict[UOp, UOp]) -> list[Statement]:
    step = Step(self.frame, self.backward, position, self.carry | given, self.offsets)
    return step.statements({c: self.carry[c.param] for c in self.backward.carry}, homes={}, keep=functools.partial(self._keep, position))

  def _keep(self, position:UOp, output:int, scope:Scope) -> list[Statement]:
    """Adds this step's value to the array of its sum, or stores it."""
    out = self.loop.outputs[output]
    if out.keep is Keep.SUM: return self.assigner.assign(self.sums[output], out.value, scope, adds=True)
    dest = at_position(steps_first(self.dests[output], out.axis), position)
    return self.assigner.assign(dest, out.value, scope, only_if=self.writes(output))

def _without_aliases(loop:Loop) -> Loop:
  """A result that is a view of a carry gets an array, or it could be read after that carry has moved on."""
  carry = {c.param for c in loop.carry}
  tables = loop.tables
  carry |= {u for chain in tables.values() for u in chain}
  def is_alias(c:Carry) -> bool: return c.result.base in carry and c.result is not c.param and c not in tables
  return replace(loop, carry=tuple(c._replace(result=fresh(c.result)) if is_alias(c) else c for c in loop.carry))
