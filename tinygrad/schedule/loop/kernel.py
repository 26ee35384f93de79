# One kernel for a whole loop. A task takes a tile of lanes through every step, with the carry and the step's values in arrays.
import functools
from dataclasses import replace
from typing import NamedTuple
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import ceildiv, round_up
from tinygrad.schedule.fuse.graph import find
from tinygrad.schedule.kernel.assign import Assigner, Scope
from tinygrad.schedule.kernel.builder import Builder, two_sum
from tinygrad.schedule.kernel.machine import LOCAL_ALIGNMENT, Machine
from tinygrad.schedule.kernel.statements import For, Statement, emit
from tinygrad.schedule.kernel.tasks import spilled
from tinygrad.schedule.loop.plan import LoopSchedule
from tinygrad.schedule.loop.replay import Replay
from tinygrad.schedule.loop.step import Step, at_position
from tinygrad.schedule.loop.tile import TaskTile
from tinygrad.schedule.loop.values import halves
from tinygrad.uop.loop import Carry, Keep, Loop, Role, steps_first
from tinygrad.uop.ops import Ops, UOp, sint, ssimplify
from tinygrad.uop.scan_tree import fresh

class Built(NamedTuple):
  call: UOp
  joined: dict[int, UOp]  # the value of each output that the call leaves as partial results, and not in its destination

def one_kernel(loop:Loop, schedule:LoopSchedule, dests:list[UOp]) -> Built|None:
  """None if it takes more arguments or more local memory than a kernel may."""
  machine = Machine(loop.device)
  for fuse in (True, False):
    program = _Program(Builder(machine, fuse), loop, schedule, dests)
    if (call:=program.call()) is None or not machine.can_call(call): continue
    return Built(call, {i: program.tile.joined(i, call) for i in program.tile.partials})
  return None

class _Program:
  def __init__(self, k:Builder, whole:Loop, schedule:LoopSchedule, dests:list[UOp]):
    self.k, self.tile = k, TaskTile(k, whole, schedule)
    self.loop = _without_aliases(self.tile.loop)
    forward, self.backward, saved = halves(self.loop)
    self.assigner = Assigner(k, self.tile.tiling.launch, self.tile.corner)
    self.dests = [self.tile.destination(i, dest) for i,dest in enumerate(dests)]
    self.bare = dict(zip(self.tile.corner, self.tile.tiling.corner))  # ranges that stand for an index

    self.carry = {c.param: self._array(c.param) for c in self.backward.carry}
    self.offsets = {c: self._array(c.param) for c in self.loop.carry if c.role is Role.COMPENSATED}
    self.sums = {i: self._array(out.value) for i,out in enumerate(self.loop.outputs) if out.keep is Keep.SUM}
    self.replay = Replay(self.assigner, self.tile, forward, saved)

  def call(self) -> UOp|None:
    machine, launch = self.k.machine, self.tile.tiling.launch
    steps = self._stretches() if self.loop.interval else self._steps(UOp.const(0), self.loop.length)
    statements = [*self._start(), *self.assigner.in_loop.prologue, steps, *self._end()]
    done = emit(self.k, statements, launch.loops, in_team=self.assigner.team > 1)
    if not machine.has_grid: done = spilled(self.k, done, launch)
    elif self._shared_bytes(done) > machine.local_bytes: return None
    return self.k.call("scan_steps", done.substitute(self.bare, walk=True))

  def _shared_bytes(self, done:UOp) -> int:
    return sum(round_up(u.nbytes(), LOCAL_ALIGNMENT) for u in find(done, {Ops.BUFFER}) if u.addrspace is AddrSpace.LOCAL)

  def _array(self, like:UOp) -> UOp: return self.assigner.array(like, self.tile.vector_axis(like))

  def _store(self, output:int, dest:UOp, array:UOp) -> list[Statement]: return self.assigner.copy(dest, array, self.tile.writes(output))

  def _index(self, size:sint, value:UOp) -> UOp:
    """Views simplify better on a bare range."""
    bare, = self.k.loops(size)
    self.bare[bare] = value
    return bare

  # ***** before and after the steps *****

  def _between_stretches(self, param:UOp) -> UOp: return next((x for c,x in self.offsets.items() if c.param is param), self.carry[param])

  def _start(self) -> list[Statement]:
    zeroed = [*self.sums.values(), *[self.carry[c.param] for c in self.offsets]]
    initial = [s for c in self.backward.carry for s in self.assigner.copy(self._between_stretches(c.param), c.initial)]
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
    return For((walked,), [*saves, *self._replayed(stretch, count), self._steps(first, count), *self._hand_over()])

  def _hand_over(self) -> list[Statement]:
    """A compensated carry is an offset plus a running sum. The offset takes all that it can of that, and leaves it the rounding error."""
    program: list[Statement] = []
    for c,offset in self.offsets.items():
      running, spare = self.carry[c.param], self._array(c.param)
      total, error = two_sum(offset, running)
      program += [s for dest,value in ((spare, total), (running, error), (offset, spare)) for s in self.assigner.copy(dest, value)]
    return program

  def _replayed(self, stretch:UOp, count:sint) -> list[Statement]:
    if not self.loop.replayed: return []
    number, = self.k.loops(count)
    position = self._index(self.loop.length, stretch * self.loop.interval + (number if self.loop.reverse else count - 1 - number))
    return [*self.replay.start(stretch), For((number,), self.replay.step(self._index(self.loop.interval, number), position))]

  # ***** steps *****

  def _steps(self, first:UOp, count:sint) -> For:
    """Those at `count` positions from `first`."""
    number, = self.k.loops(count)
    position = self._index(self.loop.length, first + (count - 1 - number if self.loop.reverse else number))
    loads, given = self.replay.given(self._index(self.loop.interval or 1, count - 1 - number))
    step = Step(self.assigner, self.tile, self.backward, position, self.carry | given, self.offsets)
    body = step.statements({c: self.carry[c.param] for c in self.backward.carry}, homes={}, keep=functools.partial(self._keep, position))
    return For((number,), [*loads, *body])

  def _keep(self, position:UOp, output:int, scope:Scope) -> list[Statement]:
    """Adds this step's value to the array of its sum, or stores it."""
    out = self.loop.outputs[output]
    if out.keep is Keep.SUM: return self.assigner.assign(self.sums[output], out.value, scope, adds=True)
    dest = at_position(steps_first(self.dests[output], out.axis), position)
    return self.assigner.assign(dest, out.value, scope, only_if=self.tile.writes(output))

def _without_aliases(loop:Loop) -> Loop:
  """A result that is a view of a carry gets an array, or it could be read after that carry has moved on."""
  carry = {c.param for c in loop.carry}
  def is_alias(c:Carry) -> bool: return c.result.base in carry and c.result is not c.param
  return replace(loop, carry=tuple(c._replace(result=fresh(c.result)) if is_alias(c) else c for c in loop.carry))
