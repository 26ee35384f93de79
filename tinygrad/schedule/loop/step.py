# The statements of one step.
from typing import Callable
from tinygrad.helpers import partition
from tinygrad.schedule.kernel.assign import Assigner, Scope
from tinygrad.schedule.kernel.statements import Statement
from tinygrad.schedule.loop.cost import contiguous_axis
from tinygrad.schedule.loop.tile import TaskTile
from tinygrad.schedule.loop.values import Materialized
from tinygrad.uop.axis import cut
from tinygrad.uop.loop import Carry, Keep, Loop
from tinygrad.uop.ops import GroupOp, Ops, UOp

def at_position(x:UOp, position:UOp) -> UOp: return cut(x, 0, position, 1).reshape(x.shape[1:])

class Step:
  """`arrays` has one for each carry and each given value. `offsets` has one more for each compensated carry."""
  def __init__(self, assigner:Assigner, tile:TaskTile, loop:Loop, position:UOp, arrays:dict[UOp, UOp], offsets:dict[Carry, UOp]):
    self.assigner, self.tile, self.loop = assigner, tile, loop
    self.inputs = {x.param: x.steps for x in loop.inputs}
    self.offsets = {c.result: offset for c,offset in offsets.items()}
    self.known = arrays | {param: at_position(steps, position) for param,steps in self.inputs.items()}
    self.scope = Scope(self.known, loop.varying)

  def statements(self, next_carry:dict[Carry, UOp], homes:dict[UOp, UOp], keep:Callable[[int, Scope], list[Statement]]) -> list[Statement]:
    """Leaves each carry's result, and each value in `homes`, in the array that is given for it. `keep` writes an output."""
    loop = self.loop
    used = {*loop.values, *[s for u in loop.varying for s in u.src]}
    materialized = Materialized(loop, [*homes, *[param for param in self.inputs if param in used and self._is_copied(param)]])
    for c,array in next_carry.items(): homes = dict.fromkeys(self._written_to(array, c, materialized), array) | homes
    # the outputs of a carry go first, as it may be overwritten
    outputs = [i for i,out in enumerate(loop.outputs) if out.keep in (Keep.EVERY, Keep.SUM)]
    first, then = partition(outputs, lambda i: any(loop.outputs[i].value.base is c.param for c in loop.carry))

    program = [s for i in first for s in keep(i, self.scope)]
    for u in materialized.values: program += self._materialize(u, homes.get(u))
    program += [s for i in then for s in keep(i, self.scope)]
    moved = {c: array for c,array in next_carry.items() if array not in (homes.get(c.result), self.known.get(c.result))}
    return program + [s for c,array in moved.items() for s in self.assigner.assign(array, c.result, self.scope)]

  def _written_to(self, array:UOp, carry:Carry, materialized:Materialized) -> list[UOp]:
    """The values that are computed straight into the array for the carry's result."""
    if array is self.known[carry.param]: return materialized.overwriters(carry)
    return [carry.result] if carry.result in materialized.values and carry.result not in self.loop.params else []

  def _materialize(self, u:UOp, array:UOp|None) -> list[Statement]:
    if array is None: array = self.assigner.array(u, self.tile.vector_axis(u))
    program = self.assigner.assign(array, u, self.scope)
    self.known[u] = self.offsets[u] + array if u in self.offsets else array
    return program

  def _is_copied(self, param:UOp) -> bool:
    """An input is read where it lies, unless it has to be computed, padded or transposed."""
    steps, vector = self.inputs[param], self.tile.vector_axis(param)
    if steps.device is None: return False
    is_computed = self.assigner.k.fuse and steps.base.op in GroupOp.Elementwise
    is_padded = any(u.op is Ops.PAD for u in steps.toposort(lambda u: u.op in GroupOp.Movement))
    return is_computed or is_padded or vector not in (None, contiguous_axis(steps))
