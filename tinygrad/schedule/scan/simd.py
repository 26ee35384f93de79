# A turn that runs along a SIMD register, by Sklansky's network. Each level is a SIMD loop.
from tinygrad.schedule.scan.turn import State, Step, Turn, handed_on, partner, pinned
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp

NARROWEST = 4  # lanes of a register

def simd_turn(turn:Turn, state:State, follows:UOp) -> tuple[list[Step], State]:
  item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
  prefix = _held(turn, item, {item: dict(zip(state, turn.read(turn.start.maximum(0) + item, *[turn.scan.src[i] for i in state])))})
  for level in range(turn.size.bit_length() - 1):
    prefix = _narrow_level(turn, prefix, 1 << level) if 1 << level < NARROWEST else _upper_half(turn, prefix)

  item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
  step = Step(turn.start.maximum(0) + item, _join(turn, state, _at(prefix, item), follows), owned=UOp.const(True), loops=(item,))
  return [step], handed_on(turn, lambda j: turn.join(state, _at(prefix, UOp.const(j)), follows))

def _narrow_level(turn:Turn, prefix:State, half:int) -> State:
  item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
  return _held(turn, item, {item: _join(turn, _at(prefix, partner(item, half)), _at(prefix, item), (item & half) > 0)})

def _upper_half(turn:Turn, prefix:State) -> State:
  """The last level of a turn of 8. It computes nothing on the lower half, which the compiler would fill with any bits: a denormal is slow."""
  assert turn.size == 2 * NARROWEST
  item, = turn.k.loops(NARROWEST, kind=AxisType.SIMD)
  upper = turn.join(_at(prefix, UOp.const(NARROWEST - 1)), _at(prefix, NARROWEST + item), UOp.const(True))
  return _held(turn, item, {item: _at(prefix, item), NARROWEST + item: upper})

def _at(registers:State, index:UOp) -> State: return {i: r.index(index) for i,r in registers.items()}

def _held(turn:Turn, item:UOp, values:dict[UOp, State]) -> State:
  """Registers with the `values` at their places, for each item."""
  leaves = next(iter(values.values()))
  registers = {i: turn.k.scratch((turn.size,), turn.scan.src[i].dtype).after(*turn.lane.after, *turn.lane.loops) for i in leaves}
  filled = UOp.group(*[cell.store(state[i]) for place,state in values.items() for i,cell in _at(registers, place).items()]).end(item)
  return {i: r.after(filled) for i,r in registers.items()}

def _join(turn:Turn, left:State, right:State, follows:UOp) -> State:
  """Computes both sides of the select ahead of it. In C it would be a branch."""
  right = {i: pinned(turn.k, x, {Ops.INDEX}) for i,x in right.items()}
  return {i: follows.where(pinned(turn.k, y, GroupOp.ALU), right[i]) for i,y in turn.join(left, right, UOp.const(True)).items()}
