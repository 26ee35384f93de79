# The statements of one step.
from __future__ import annotations
from typing import Callable, NamedTuple
from tinygrad.helpers import partition
from tinygrad.schedule.kernel.assign import Assigner, Scope
from tinygrad.schedule.kernel.statements import Statement
from tinygrad.schedule.loop.cost import contiguous_axis
from tinygrad.schedule.loop.values import Materialized
from tinygrad.uop.axis import cut
from tinygrad.uop.index import overwrite
from tinygrad.uop.lanes import Inner, is_present
from tinygrad.uop.loop import Carry, Keep, Loop
from tinygrad.uop.ops import GroupOp, Ops, UOp, identity_element
from tinygrad.uop.writes import is_overwrite

def at_position(x:UOp, position:UOp) -> UOp: return cut(x, 0, position, 1).reshape(x.shape[1:])

class Frame(NamedTuple):
  """What the steps of one loop are built with."""
  assigner: Assigner
  vector_axes: dict[UOp, int]  # of the values whose arrays have another axis innermost than their last
  walk: Callable[[Frame, Loop, list[UOp]], list[Statement]]  # the statements of an inner loop, given an array for each output

  def array(self, like:UOp) -> UOp: return self.assigner.array(like, self.vector_axes.get(like))

class Step:
  """`arrays` has one for each carry and each given value, and may have some for inputs. `offsets` has one more for each compensated carry."""
  def __init__(self, frame:Frame, loop:Loop, position:UOp, arrays:dict[UOp, UOp], offsets:dict[Carry, UOp]):
    self.frame, self.assigner, self.loop = frame, frame.assigner, loop
    self.inputs = {x.param: x.steps for x in loop.inputs if x.param not in arrays}
    self.offsets = {c.result: offset for c,offset in offsets.items()}
    self.known = arrays | {param: at_position(steps, position) for param,steps in self.inputs.items()}
    self.scope = Scope(self.known, loop.varying)

  def statements(self, next_carry:dict[Carry, UOp], homes:dict[UOp, UOp], keep:Callable[[int, Scope], list[Statement]]) -> list[Statement]:
    """Leaves each carry's result, and each value in `homes`, in the array that is given for it. `keep` writes an output."""
    loop = self.loop
    materialized = Materialized(loop, [*homes, *[param for param in self.inputs if param in loop.used and self._is_copied(param)]])
    in_place: set[UOp] = set()
    for c,chain in loop.tables.items():
      if next_carry[c] is self.known[c.param] and materialized.try_to_order_writes(c, chain): in_place.update(chain)
    next_carry = {c: array for c,array in next_carry.items() if c.result not in in_place or c not in loop.tables}
    for c,array in next_carry.items(): homes = dict.fromkeys(self._written_to(array, c, materialized), array) | homes
    # the outputs of a carry go first, as it may be overwritten
    outputs = [i for i,out in enumerate(loop.outputs) if out.keep in (Keep.EVERY, Keep.SUM)]
    first, then = partition(outputs, lambda i: any(loop.outputs[i].value.base is c.param for c in loop.carry))

    program = [s for i in first for s in keep(i, self.scope)]
    for u in materialized.values:
      if u.op is Ops.GETTUPLE: program += self._inner_loop(u.src[0], homes) if u not in self.known else []
      elif u in in_place and u.op is Ops.SCATTER: program += self._write(u, self._stored(u.src[0]))
      elif u.op is Ops.SCATTER: program += self._scatter(u, homes.get(u), materialized)
      else: program += self._materialize(u, homes.get(u))
    program += [s for i in then for s in keep(i, self.scope)]
    moved = {c: array for c,array in next_carry.items() if array not in (homes.get(c.result), self.known.get(c.result))}
    return program + [s for c,array in moved.items() for s in self.assigner.assign(array, c.result, self.scope)]

  def _written_to(self, array:UOp, carry:Carry, materialized:Materialized) -> list[UOp]:
    """The values that are computed straight into the array for the carry's result."""
    if array is self.known[carry.param]: return materialized.overwriters(carry)
    return [carry.result] if carry.result in materialized.values and carry.result not in self.loop.params else []

  def _materialize(self, u:UOp, array:UOp|None) -> list[Statement]:
    if array is None: array = self.frame.array(u)
    program = self.assigner.assign(array, u, self.scope)
    self.known[u] = self.offsets[u] + array if u in self.offsets else array
    return program

  def _stored(self, u:UOp) -> UOp:
    """A view of a value that has an array, as a view of that array."""
    if u in self.known or u not in self.loop.varying: return self.known.get(u, u)
    return u.replace(src=(self._stored(u.src[0]), *u.src[1:]))

  def _write(self, scatter:UOp, array:UOp) -> list[Statement]:
    self.known[scatter] = array
    return self.assigner.scatter(array, scatter, self.scope)

  def _scatter(self, u:UOp, array:UOp|None, materialized:Materialized) -> list[Statement]:
    """Into an array of its own, which starts as its table."""
    if array is None: array = self.frame.array(u)
    table, index, _ = u.src
    if is_overwrite(u) or not materialized.is_read_only_where_written(u):
      return self.assigner.assign(array, table, self.scope) + self._write(u, array)
    identity = UOp.const(identity_element(u.arg.op, u.dtype), u.dtype).expand(index.shape)
    return self.assigner.scatter(array, overwrite(table, index, identity, u.arg.axis), self.scope) + self._write(u, array)

  def _inner_loop(self, node:UOp, homes:dict[UOp, UOp]) -> list[Statement]:
    results = [u for u in self.loop.varying if u.op is Ops.GETTUPLE and u.src[0] is node]
    loop = node.arg.open([self._stored(s) for s in node.src]).only([u.arg for u in results])
    self.known |= {u: homes[u] if u in homes else self.frame.array(u) for u in results}
    vector_axes: dict[UOp, int] = {}
    if (axis:=self.frame.vector_axes.get(results[0])) is not None and (number:=(inner:=Inner(loop)).find(0, axis)) is not None:
      vector_axes = {u: d for u,(d,) in inner.uses((number,)) if is_present(d)}
    return self.frame.walk(self.frame._replace(vector_axes=vector_axes), loop, [self.known[u] for u in results])

  def _is_copied(self, param:UOp) -> bool:
    """An input is read where it lies, unless it has to be computed, padded or transposed."""
    steps, vector = self.inputs[param], self.frame.vector_axes.get(param)
    if steps.device is None: return False
    is_computed = self.assigner.k.fuse and steps.base.op in GroupOp.Elementwise
    is_padded = any(u.op is Ops.PAD for u in steps.toposort(lambda u: u.op in GroupOp.Movement))
    return is_computed or is_padded or vector not in (None, contiguous_axis(steps))
