# A turn is the few steps that a lane takes at a time. Turns are aligned with the end of the axis, so the first may start before the head.
from typing import Callable, NamedTuple
from tinygrad.schedule.kernel.builder import Builder, Index
from tinygrad.schedule.scan.tile import Lane
from tinygrad.uop.axis import put
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp

State = dict[int, UOp]  # by leaf

class Taken(NamedTuple):
  """One step of a turn."""
  position: UOp  # counted from the head
  state: State
  owned: UOp     # false if another step has the same position
  loops: Index = ()  # that it is taken in, within its turn

class Turn(NamedTuple):
  k: Builder
  scan: UOp
  lane: Lane
  number: UOp  # within the lane
  start: UOp   # the position of its first step
  size: int

  def read(self, position:UOp, *tensors:UOp) -> tuple[UOp, ...]:
    axis = self.scan.arg.axis
    if self.scan.arg.reverse: position = self.scan.src[0].shape[axis] - 1 - position
    return self.k.read(put(self.lane.at, axis, position), *tensors)

  def join(self, left:State, right:State, follows:UOp) -> State:
    """The body's results, or just `right` unless it `follows` something."""
    body = self.scan.arg.body
    results = body([left.get(i, p) for i,p in enumerate(body.carry)], [right.get(i, p) for i,p in enumerate(body.inputs)])
    return {i: follows.where(results[i], right[i]) for i in left}

def serial_turn(turn:Turn, state:State, follows:UOp) -> tuple[list[Taken], State]:
  """Returns the steps that go on from `state`, and the state to hand to the next turn."""
  steps = []
  for j in range(turn.size):
    position = turn.start.maximum(0) + j
    inputs = {i: turn.k.in_register(x) for i,x in enumerate(turn.read(position, *turn.scan.src))}
    state = turn.join(state, inputs, follows | (j > 0))
    steps.append(Taken(position, state, owned=position < turn.start + turn.size))
  return steps, handed_on(turn, lambda j: steps[j].state)

def handed_on(turn:Turn, state_at:Callable[[int], State]) -> State:
  # a turn that starts before the head was moved up to it. the last such turn owns the remainder of the length, so it hands on that
  # step. with no remainder, what is handed on is never used
  early = state_at((turn.scan.src[0].max_shape[turn.scan.arg.axis] - 1) % turn.size)
  return {i: (turn.start < 0).where(early[i], y) for i,y in state_at(turn.size - 1).items()}

def partner(step:UOp, half:UOp|int) -> UOp:
  """In a level of Sklansky's network, the upper half of each span joins the end of its lower half."""
  return (step & -2*half) + half - 1

# ***** along a SIMD register, by Sklansky's network. each level is a SIMD loop *****

NARROWEST = 4  # slots of a register

def simd_turn(turn:Turn, state:State, follows:UOp) -> tuple[list[Taken], State]:
  item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
  prefix = _in_registers(turn, item, {item: dict(zip(state, turn.read(turn.start.maximum(0) + item, *[turn.scan.src[i] for i in state])))})
  for level in range(turn.size.bit_length() - 1):
    prefix = _narrow_level(turn, prefix, 1 << level) if 1 << level < NARROWEST else _upper_half(turn, prefix)

  item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
  step = Taken(turn.start.maximum(0) + item, _join(turn, state, _at(prefix, item), follows), owned=UOp.const(True), loops=(item,))
  return [step], handed_on(turn, lambda j: turn.join(state, _at(prefix, UOp.const(j)), follows))

def _narrow_level(turn:Turn, prefix:State, half:int) -> State:
  item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
  return _in_registers(turn, item, {item: _join(turn, _at(prefix, partner(item, half)), _at(prefix, item), (item & half) > 0)})

def _upper_half(turn:Turn, prefix:State) -> State:
  """The last level of a turn of 8. It computes nothing on the lower half, which the compiler would fill with any bits: a denormal is slow."""
  assert turn.size == 2 * NARROWEST
  item, = turn.k.loops(NARROWEST, kind=AxisType.SIMD)
  upper = turn.join(_at(prefix, UOp.const(NARROWEST - 1)), _at(prefix, NARROWEST + item), UOp.const(True))
  return _in_registers(turn, item, {item: _at(prefix, item), NARROWEST + item: upper})

def _at(registers:State, index:UOp) -> State: return {i: r.index(index) for i,r in registers.items()}

def _in_registers(turn:Turn, item:UOp, values:dict[UOp, State]) -> State:
  """Registers with the `values` at their places, for each item."""
  leaves = next(iter(values.values()))
  registers = {i: turn.k.scratch((turn.size,), turn.scan.src[i].dtype).after(*turn.lane.after, *turn.lane.loops) for i in leaves}
  filled = UOp.group(*[cell.store(state[i]) for place,state in values.items() for i,cell in _at(registers, place).items()]).end(item)
  return {i: r.after(filled) for i,r in registers.items()}

def _join(turn:Turn, left:State, right:State, follows:UOp) -> State:
  """Computes both sides of the select ahead of it. In C it would be a branch."""
  right = {i: turn.k.in_register(x, {Ops.INDEX}) for i,x in right.items()}
  return {i: follows.where(turn.k.in_register(y, GroupOp.ALU), right[i]) for i,y in turn.join(left, right, UOp.const(True)).items()}
