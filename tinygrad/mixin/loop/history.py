# Gives the step of a gradient the carries of the forward loop, from the outputs that Loop.history names.
from dataclasses import replace
from tinygrad.uop.index import gather
from tinygrad.uop.loop import Carry, Input, Keep, Loop, Output, Role, by_lane, step_numbers, steps_first
from tinygrad.uop.ops import UOp
from tinygrad.uop.scan import stand_in
from tinygrad.uop.writes import is_overwrite, masks_of_writes, overwritten, undone

def with_history(backward:Loop, forward:Loop, history:dict[Output, UOp]) -> Loop:
  reader, tables = _History(forward, history), forward.tables
  if forward.limit is not None: backward = reader.up_to_the_limit(backward, forward.limit)
  used = UOp.maketuple(*backward.values).toposort(lambda u: u not in forward.outside, enter_calls=False) if tables else {}
  before = {c.param: reader.stored(c.param) for c in forward.carry if c not in tables and c is not forward.limit}
  for c,chain in tables.items():
    after, saved = stand_in(c.param, forward.device), reader.undo_log(c.param, chain)
    before[c.param] = undone(after, chain, saved)
    # to stay in place, the step undoes all writes, makes those again whose result it reads, and undoes them once more
    redone = [u for u in chain if u in used]
    carry = Carry(after, history[Output(Keep.LAST, c.param)], undone(redone[-1], redone, saved) if redone else c.param)
    backward = replace(backward, carry=(*backward.carry, carry))
  return replace(backward, inputs=(*backward.inputs, *reader.inputs)).substitute(before)

class _History:
  def __init__(self, forward:Loop, outputs:dict[Output, UOp]):
    self.forward, self.outputs, self.inputs = forward, outputs, list[Input]()
    self.runs: UOp|None = None  # with a limit, the lanes that take this step. the others have no history

  def _input(self, steps:UOp) -> UOp:
    self.inputs.append(Input(stand_in(steps, self.forward.device, steps.shape[1:]), steps))
    return self.inputs[-1].param

  def _steps(self, value:UOp) -> UOp: return steps_first(self.outputs[out:=self.forward.every(value)], out.axis)

  def up_to_the_limit(self, backward:Loop, limit:Carry) -> Loop:
    """The last limits say which lanes run, so the condition is not asked again."""
    self.taken = self.outputs[Output(Keep.LAST, limit.param)]
    self.runs = self._input(step_numbers(self.forward.length)) < limit.param
    backward = backward.substitute({limit.result: limit.param})
    return replace(backward, carry=(*backward.carry, Carry(limit.param, self.taken, limit.param, Role.LIMIT)))

  def stored(self, param:UOp) -> UOp:
    """A lane that has stopped gets the carry of its last step, on which the body was sound."""
    current = self._input(steps:=self._steps(param))
    if self.runs is None: return current
    last = gather(steps.detach(), by_lane((self.taken - 1).maximum(0), param).expand(param.shape), 0)
    return by_lane(self.runs, param).where(current, last)

  def undo_log(self, table:UOp, chain:list[UOp]) -> dict[UOp, UOp]:
    saved = {x: self._input(self._steps(x)) for write in filter(is_overwrite, chain) for x in (write.src[1], overwritten(write))}
    if self.runs is None: return saved
    for write,runs in masks_of_writes(by_lane(self.runs, table).expand(table.shape), chain).items():
      saved[write.src[1]] = gather(runs, index:=saved[write.src[1]], write.arg.axis).where(index, -1)
    return saved
