# A step that is repeated on a GPU, in few launches. Its matmuls and other reduces are ordinary kernels. One more does all the pointwise ops
# after those, and all before those of the next step.
from typing import NamedTuple
from tinygrad.dtype import dtypes
from tinygrad.engine.repeat import repeat
from tinygrad.helpers import all_int, dedup
from tinygrad.schedule.kernel.builder import Builder, Reader, guarded, new_buffer, simplify
from tinygrad.schedule.kernel.machine import TASKS_PER_GROUP, Machine
from tinygrad.schedule.kernel.statements import Assign
from tinygrad.schedule.kernel.tasks import Workers, spread_tiles
from tinygrad.schedule.kernel.team import digits
from tinygrad.schedule.loop.ordinary import on_buffers, scheduled
from tinygrad.schedule.loop.step import at_position
from tinygrad.uop.loop import Keep, Loop, steps_first
from tinygrad.uop.ops import GroupOp, Ops, UOp

def in_few_launches(loop:Loop, dests:list[UOp], args:list[UOp]) -> list[UOp]|None:
  """None if the loop has to keep to a launch for each copy."""
  shapes = [u.shape for u in loop.varying if u.op is not Ops.LOOP and u._shape is not None] + [y.shape for y in loop.values]
  if not Machine(loop.device).has_grid or loop.interval or loop.limit is not None or loop.most_steps > dtypes.int.max: return None
  return _Launches(loop, dests).all(args) if loop.values and all(all_int(shape) and 0 not in shape for shape in shapes) else None

def _runs_by_cell(u:UOp) -> bool:
  return u.op in GroupOp.Elementwise|GroupOp.Movement|{Ops.STACK} and (u.op is not Ops.BITCAST or u.shape == u.src[0].shape)

def _totals(loop:Loop) -> list[UOp]:
  """The last values of the step that are not pointwise."""
  after = UOp.sink(*loop.values).toposort(lambda u: u.op is Ops.SINK or (u in loop.varying and _runs_by_cell(u)))
  return dedup(s for u in after for s in u.src if s in loop.varying and s not in loop.params and not _runs_by_cell(s))

def _operands(loop:Loop, totals:list[UOp]) -> list[UOp]:
  """The last values before `totals` that are pointwise in the params, and small enough to store."""
  def is_stored(u:UOp) -> bool: return u.op not in GroupOp.Movement and u.dtype not in dtypes.weaks
  early, most = set(loop.params), sum(p.max_numel() for p in loop.params)
  for u in filter(_runs_by_cell, loop.varying):
    if (u.max_numel() <= most or not is_stored(u)) and all(s in early or s not in loop.varying for s in u.src): early.add(u)
  early = {*filter(is_stored, early), *loop.params}
  between = UOp.sink(*totals).toposort(lambda u: u.op is Ops.SINK or (u in loop.varying and u not in early), enter_calls=False)
  return dedup(s for u in between for s in u.src if s in early)

class _Places(NamedTuple):
  step: UOp
  next_step: UOp
  old_row: UOp
  new_row: UOp

class _Update(NamedTuple):
  dest: UOp
  value: UOp
  is_output: bool = False  # which a step beyond the length leaves alone

class _Launches:
  """
  No work item may write what another reads. So each carry has two rows, which take turns, and each item counts the steps for itself.
  The steps cover the longest length. Those beyond the length compute, but change nothing.
  """
  def __init__(self, loop:Loop, dests:list[UOp]):
    self.loop, self.machine, self.count = loop, Machine(loop.device), loop.most_steps
    self.outputs = list(zip(loop.outputs, dests))
    self.totals = {u: new_buffer(u, u.shape, loop.device) for u in _totals(loop)}
    self.operands = {u: new_buffer(u, u.shape, loop.device) for u in _operands(loop, list(self.totals))}
    self.rows = {c.param: new_buffer(c.param, (2, *c.param.shape), loop.device) for c in loop.carry}
    self.taken = new_buffer(UOp.const(0, dtypes.int), (max(u.max_numel() for u in (*loop.values, *self.operands)),), loop.device)

  def all(self, args:list[UOp]) -> list[UOp]|None:
    if not self.machine.can_call(pointwise:=self._pointwise()): return None
    totals = scheduled(list(zip(self.totals.values(), on_buffers(list(self.totals), self.operands))))
    lasting = [x.base for x in (*args, self.taken, *self.rows.values(), *self.operands.values()) if x.max_numel()]
    last = [(dest, self.rows[out.value][self.count % 2]) for out,dest in self.outputs if out.keep is Keep.LAST]
    return self._start() + repeat([*totals, pointwise], self.count, lasting) + scheduled(last)

  def _operands_of(self, params:dict[UOp, UOp]) -> list[tuple[UOp, UOp]]:
    return list(zip(self.operands.values(), on_buffers(list(self.operands), params)))

  def _start(self) -> list[UOp]:
    initial, first = {c.param: c.initial for c in self.loop.carry}, self.count - 1 if self.loop.reverse else 0
    inputs = {param: steps.pad_to(steps.max_shape)[first] for param,steps in self.loop.inputs}
    zeroed = [self.taken, *[dest for out,dest in self.outputs if out.keep is Keep.SUM]]
    assigns = [(x, x.const_like(0)) for x in zeroed] + [(self.rows[param], x) for param,x in initial.items()] + self._operands_of(initial | inputs)
    return scheduled([(dest, value.expand(dest.shape)) for dest,value in assigns])

  def _writes(self, at:_Places, runs:UOp) -> list[_Update]:
    loop = self.loop
    def inputs(position:UOp) -> dict[UOp, UOp]: return {param: at_position(steps, position) for param,steps in loop.inputs}
    before = {param: at_position(rows, at.old_row) for param,rows in self.rows.items()}
    values = dict(zip(loop.values, on_buffers(loop.values, before | inputs(at.step) | self.totals)))
    after = {c.param: runs.where(values[c.result], before[c.param]) for c in loop.carry}
    writes = [_Update(at_position(self.rows[param], at.new_row), value) for param,value in after.items()]
    writes += [_Update(dest, value) for dest,value in self._operands_of(after | inputs(at.next_step))]
    for out,dest in self.outputs:
      if out.keep is Keep.EVERY: writes.append(_Update(at_position(steps_first(dest, out.axis), at.step), values[out.value], is_output=True))
      if out.keep is Keep.SUM: writes.append(_Update(dest, dest + values[out.value], is_output=True))
    return writes

  def _pointwise(self) -> UOp:
    loop, k = self.loop, Builder(self.machine)
    cell = spread_tiles(k, self.taken.shape, (1,), Workers(TASKS_PER_GROUP)).launch.task
    counter = guarded(k.read((cell,), self.taken)[0], cell < self.taken.max_numel())
    # the bounds keep the indices in 32 bits
    taken = counter.maximum(0).minimum(self.count - 1).cast(dtypes.weakint)
    position, onward = (self.count - 1 - taken, -1) if loop.reverse else (taken, 1)
    step, next_step = (p.minimum(loop.length - 1).maximum(0) for p in (position, position + onward))
    # views simplify better on bare ranges
    bare = _Places(*k.loops(loop.length, loop.length, 2, 2))
    places = dict(zip(bare, _Places(step, next_step, taken % 2, 1 - taken % 2)))
    runs, flag = (position < loop.length).simplify(), UOp.param(-1, dtypes.bool, ())

    reader, stores = _WholeReader(k, {flag: runs}), [counter.store(counter + 1)]
    for dest,value,is_output in self._writes(bare, flag):
      index = k.loops(*dest.shape)
      target, element = simplify(UOp.sink(reader.at(dest, index), reader.at(value, index))).substitute(places | digits(cell, index), walk=True).src
      s = Assign(target, element).only_if((cell < dest.max_numel()) & (runs if is_output else True))
      stores.append(s.target.store(s.value))
    call = k.call("scan_step", UOp.group(*stores))
    return call.src[0].call(*[x.buf_uop for x in call.src[1:]])

class _WholeReader(Reader):
  """Computes every pointwise op, however often it is read."""
  def __init__(self, k:Builder, scalars:dict[UOp, UOp]):
    super().__init__(k, size=0)
    self.scalars = scalars

  def _at(self, u:UOp, index:tuple[UOp, ...]) -> UOp: return self.scalars[u] if u in self.scalars else super()._at(u, index)
  def _fuses(self, u:UOp) -> bool: return _runs_by_cell(u)
