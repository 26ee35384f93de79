# A compiler may not move a load over a barrier, and a team then waits for memory in each phase that reads an input. So a step starts by
# loading the next one's inputs into registers, and ends by storing those in local arrays.
from typing import Callable
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import all_int
from tinygrad.schedule.kernel.builder import Builder
from tinygrad.schedule.kernel.statements import Assign, For, Statement
from tinygrad.schedule.kernel.vector import flat, loads, trips, with_own_loops
from tinygrad.schedule.loop.step import Frame, at_position
from tinygrad.uop.loop import Input, Loop
from tinygrad.uop.ops import AxisType, UOp, sint

MOST_PREFETCHED = 4  # elements of an input, for each item

StepBuilder = Callable[[UOp, UOp, dict[UOp, UOp]], list[Statement]]  # given its number, its position, and arrays for some inputs

def each_step(frame:Frame, loop:Loop, count:sint, position:Callable[[UOp], UOp], body:StepBuilder) -> list[Statement]:
  """`position` gives that of a step's number."""
  assigner, (number,) = frame.assigner, frame.assigner.k.loops(count)
  arrays = {x: frame.array(x.param) for x in loop.inputs if _is_prefetched(frame, loop, x)}
  def copies(number:UOp) -> list[Statement]:
    place = assigner.index(loop.length, position((number < count).where(number, 0)).maximum(0))
    return [s for x,array in arrays.items() for s in assigner.copy(array, at_position(x.steps, place), fuse=True)]

  step = body(number, assigner.index(loop.length, position(number)), {x.param: array for x,array in arrays.items()})
  for copy in copies(number + 1):
    fetches, store = _through_registers(assigner.k, copy)
    step = [*fetches, *step, store]
  return [*copies(UOp.const(0)), For((number,), step)]

def _is_prefetched(frame:Frame, loop:Loop, x:Input) -> bool:
  team = frame.assigner.team
  if team.size == 1 or not team.has_room or x.steps.device is None or x.param not in loop.used: return False
  return all_int(x.param.shape) and x.param.max_numel() <= MOST_PREFETCHED * team.size

def _through_registers(k:Builder, copy:Statement) -> tuple[list[Assign], Statement]:
  """Its loads from buffers, and the rest of it. An op on a load would wait for that."""
  assert isinstance(copy, Assign)
  registers = {x: k.scratch((trips(*copy.axes),), x.dtype).index(flat(copy.axes)) for x in loads(copy.value) if x.addrspace is AddrSpace.GLOBAL}
  fetches = [with_own_loops(k, Assign(register, x, copy.axes), AxisType.SCALAR, AxisType.SCALAR) for x,register in registers.items()]
  return fetches, copy.substitute(registers)
