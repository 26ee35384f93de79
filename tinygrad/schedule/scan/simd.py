# A turn that runs along a SIMD register, by Sklansky's network. Each level is a loop over the register, which the compiler vectorizes.
from tinygrad.schedule.scan.turn import State, Step, Turn, handed_on, pinned
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp

def simd_turn(turn:Turn, state:State, follows:UOp) -> tuple[list[Step], State]:
  item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
  prefix = _held(turn, item, dict(zip(state, turn.read(turn.start.maximum(0) + item, *[turn.scan.src[i] for i in state]))))
  for level in range(turn.size.bit_length() - 1):
    # the upper half of a span joins the end of its lower half
    item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
    half = 1 << level
    partner = (item & -2*half) + half - 1
    prefix = _held(turn, item, _join(turn, _at(prefix, partner), _at(prefix, item), (item & half) > 0))

  item, = turn.k.loops(turn.size, kind=AxisType.SIMD)
  step = Step(turn.start.maximum(0) + item, _join(turn, state, _at(prefix, item), follows), owned=UOp.const(True), loops=(item,))
  return [step], handed_on(turn, lambda j: turn.join(state, _at(prefix, UOp.const(j)), follows))

def _at(registers:State, index:UOp) -> State: return {i: r.index(index) for i,r in registers.items()}

def _held(turn:Turn, item:UOp, values:State) -> State:
  """Registers with the `values` of each item."""
  registers = {i: turn.k.scratch((turn.size,), turn.scan.src[i].dtype).after(*turn.lane.after, *turn.lane.loops) for i in values}
  filled = UOp.group(*[cell.store(values[i]) for i,cell in _at(registers, item).items()]).end(item)
  return {i: r.after(filled) for i,r in registers.items()}

def _join(turn:Turn, left:State, right:State, follows:UOp) -> State:
  """Computes both sides of the select ahead of it. In C it would be a branch."""
  right = {i: pinned(turn.k, x, {Ops.INDEX}) for i,x in right.items()}
  return {i: follows.where(pinned(turn.k, y, GroupOp.ALU), right[i]) for i,y in turn.join(left, right, UOp.const(True)).items()}
