# Runs any step on any device: the step is scheduled once, and its kernels are called for each step. A buffer counts the steps.
from dataclasses import replace
from typing import Callable
from tinygrad.dtype import dtypes
from tinygrad.engine.repeat import repeat
from tinygrad.helpers import dedup, flatten, round_up
from tinygrad.schedule.kernel.builder import Builder, Index, new_buffer
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.statements import Assign, emit
from tinygrad.schedule.loop.launches import in_few_launches
from tinygrad.schedule.loop.ordinary import on_buffers, scheduled
from tinygrad.uop.loop import Carry, Keep, Loop, Output, steps_first
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, UOp, sint

def repeated(loop:Loop, dests:list[UOp]) -> UOp:
  """The one call that writes each output to its destination."""
  args = dedup([x.base for x in dests] + [x.base for x in loop.sources if x.device is not None])
  params = {x: UOp.param(slot, x.dtype, (x.max_numel(),), loop.device).reshape(x.max_shape).shrink_to(x.shape) for slot,x in enumerate(args)}
  def inside(x:UOp) -> UOp: return x.substitute(params, walk=True)
  loop = replace(replace(loop, outside=frozenset()).substitute(params), inputs=tuple(x._replace(steps=inside(x.steps)) for x in loop.inputs))
  loop = replace(loop, carry=tuple(c._replace(initial=inside(c.initial)) for c in loop.carry))
  dests, given = [inside(x) for x in dests], list(params.values())
  return UOp(Ops.LINEAR, src=tuple(in_few_launches(loop, dests, given) or _Calls(loop, dests, given).all())).call(*args)

Position = Callable[[UOp], UOp]

class _Calls:
  """The steps cover the longest length, in whole stretches. Those beyond the length compute, but change nothing."""
  def __init__(self, loop:Loop, dests:list[UOp], args:list[UOp]):
    self.loop, self.machine, self.dests, self.args = loop, Machine(loop.device), dests, args
    self.interval = loop.interval or 1
    self.count = round_up(loop.most_steps, self.interval)
    self.taken = self._buffer(UOp.const(0, dtypes.int64 if self.count > dtypes.int.max else dtypes.int))
    self.buffers = {p: self._buffer(p) for p in loop.params}
    self.rows = {c: new_buffer(c.param, (self.interval, *c.param.shape), loop.device) for c in loop.replayed}

  def _buffer(self, like:UOp) -> UOp: return new_buffer(like, like.shape, self.loop.device)

  def _outputs(self, keep:Keep) -> list[tuple[Output, UOp]]:
    return [(out, dest) for out,dest in zip(self.loop.outputs, self.dests) if out.keep is keep]

  def all(self) -> list[UOp]:
    own = [c for c in self.loop.carry if c not in self.rows]
    zeros = [(x, x.const_like(0)) for x in (self.taken, *[dest for _,dest in self._outputs(Keep.SUM)])]
    start = scheduled(zeros + [(self.buffers[c.param], c.initial) for c in own])
    stretch = self._checkpoints() + self._replay() + self._repeat(self._step(own), self.interval)
    steps = self._repeat(stretch, self.count // self.interval) if self.loop.limit is None else self._up_to(self.loop.limit, stretch)
    return start + steps + scheduled([(dest, self.buffers[out.value]) for out,dest in self._outputs(Keep.LAST)])

  def _repeat(self, calls:list[UOp], rounds:int, goes_on:UOp|None=None) -> list[UOp]:
    lasting = (*self.args, self.taken, *self.buffers.values(), *self.rows.values())
    return repeat(calls, rounds, [x.base for x in lasting if x.max_numel()], goes_on)

  def _up_to(self, limit:Carry, step:list[UOp]) -> list[UOp]:
    """The host reads after each step whether a lane still runs."""
    highest, goes_on = self.buffers[limit.param].max().maximum(1), self._buffer(limit.param.max())
    skip = scheduled([(self.taken, self.count - highest)]) if self.loop.reverse else []
    check = scheduled([(goes_on, (self.taken < (self.count if self.loop.reverse else highest)).cast(goes_on.dtype))])
    return skip + self._repeat(step + check, self.count, goes_on.base)

  # ***** the position of a step, given the steps that have been taken *****

  def _onward(self, taken:UOp) -> UOp: return self.count - 1 - taken if self.loop.reverse else taken

  def _back(self, taken:UOp) -> UOp:
    """Within each stretch, a replay goes the other way."""
    return (position:=self._onward(taken)) - position % self.interval * 2 + self.interval - 1

  def _first(self, taken:UOp) -> UOp: return self._onward(taken) // self.interval * self.interval

  # ***** calls *****

  def _checkpoints(self) -> list[UOp]:
    def stretch(position:UOp) -> UOp: return position // self.interval
    saves = [self._store_row(steps_first(dest, out.axis), self.buffers[out.value], self._first, stretch)
             for out,dest in self._outputs(Keep.CHECKPOINT)]
    return flatten(saves + [self._load_row(self.buffers[c.param], c.initial, self._first, stretch) for c in self.rows])

  def _replay(self) -> list[UOp]:
    if not self.rows: return []
    saves = [call for c,rows in self.rows.items() for call in self._store_row(rows, self.buffers[c.param], self._back, self._row, always=True)]
    calls, new = self._computed([c.result for c in self.rows], self._back)
    step = saves + calls + self._moves(list(self.rows), new, self._back)
    return self._repeat(step, self.interval) + scheduled([(self.taken, self.taken - self.interval)])

  def _row(self, position:UOp) -> UOp: return position % self.interval

  def _step(self, carry:list[Carry]) -> list[UOp]:
    loads = [call for c,rows in self.rows.items() for call in self._load_row(self.buffers[c.param], rows, self._onward, self._row)]
    held = {c.param for c in self.loop.carry}
    outputs = [out.value for keep in (Keep.EVERY, Keep.SUM) for out,_ in self._outputs(keep) if out.value not in held]
    calls, new = self._computed(outputs + [c.result for c in carry], self._onward)
    for out,dest in self._outputs(Keep.EVERY): calls += self._store_row(steps_first(dest, out.axis), (self.buffers | new)[out.value], self._onward)
    for out,dest in self._outputs(Keep.SUM): calls += self._move(dest, (self.buffers | new)[out.value], self._onward, UOp.add)
    return loads + calls + self._moves(carry, new, self._onward)

  def _computed(self, values:list[UOp], at:Position) -> tuple[list[UOp], dict[UOp, UOp]]:
    """Every value gets a buffer, as it may be a carry that is about to move on."""
    read = UOp.maketuple(*values).toposort(enter_calls=False)
    calls = [call for x in self.loop.inputs if x.param in read for call in self._load_row(self.buffers[x.param], x.steps, at)]
    new = {y: self._buffer(y) for y in values}
    return calls + scheduled(list(zip(new.values(), on_buffers(list(new), self.buffers)))), new

  def _moves(self, carry:list[Carry], new:dict[UOp, UOp], at:Position) -> list[UOp]:
    return [call for c in carry for call in self._move(self.buffers[c.param], new[c.result], at)] + scheduled([(self.taken, self.taken + 1)])

  # ***** copies. `at` gives the position of the step, and `row` the row for that position *****

  def _load_row(self, dest:UOp, rows:UOp, at:Position, row:Position=lambda position: position) -> list[UOp]:
    return self._kernel(dest.shape, at, True, lambda k, position, index: (k.read(index, dest)[0], _element(k, rows, row(position), index)))

  def _store_row(self, rows:UOp, value:UOp, at:Position, row:Position=lambda position: position, always:bool=False) -> list[UOp]:
    return self._kernel(value.shape, at, always, lambda k, position, index: (_element(k, rows, row(position), index), k.read(index, value)[0]))

  def _move(self, dest:UOp, value:UOp, at:Position, update:Callable[[UOp, UOp], UOp]=lambda old, new: new) -> list[UOp]:
    return self._kernel(dest.shape, at, False, lambda k, _, index: (k.read(index, dest)[0], update(*k.read(index, dest, value))))

  def _kernel(self, shape:tuple[sint, ...], at:Position, always:bool, copy:Callable[[Builder, UOp, Index], tuple[UOp, UOp]]) -> list[UOp]:
    """`copy` gives a target and its value. Unless `always`, nothing is stored beyond the length."""
    if 0 in shape: return []
    k = Builder(self.machine)
    # the bounds keep the index in 32 bits
    position = at(k.read((), self.taken)[0].maximum(0).minimum(self.count - 1).cast(dtypes.weakint))
    statement = Assign(*copy(k, position, index:=k.loops(*shape, kind=AxisType.WEAK)), index)
    if not always: statement = statement.only_if((position < self.loop.length).simplify())
    call = k.call("scan_step", emit(k, [statement]), serial=False)
    return [call.src[0].replace(arg=KernelInfo(aligned=False)).call(*[x.buf_uop for x in call.src[1:]])]

def _element(k:Builder, rows:UOp, row:UOp, index:Index) -> UOp:
  """An idle step takes the last row."""
  return k.read((row.minimum(rows.shape[0] - 1).maximum(0), *index), rows)[0]
