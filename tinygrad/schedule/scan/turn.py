# A turn is the few steps that a lane takes at a time. Turns are aligned with the end of the axis, so the first may start before the head.
from typing import Callable, NamedTuple
from tinygrad.schedule.scan.builder import Builder, Index
from tinygrad.schedule.scan.lanes import Lane
from tinygrad.uop.axis import put
from tinygrad.uop.ops import GroupOp, Ops, UOp

State = dict[int, UOp]  # by leaf

class Step(NamedTuple):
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

def serial_turn(turn:Turn, state:State, follows:UOp) -> tuple[list[Step], State]:
  """Returns the steps that go on from `state`, and the state to hand to the next turn."""
  steps = []
  for j in range(turn.size):
    position = turn.start.maximum(0) + j
    inputs = {i: pinned(turn.k, x) for i,x in enumerate(turn.read(position, *turn.scan.src))}
    state = turn.join(state, inputs, follows | (j > 0))
    steps.append(Step(position, state, owned=position < turn.start + turn.size))
  return steps, handed_on(turn, lambda j: steps[j].state)

def handed_on(turn:Turn, state_at:Callable[[int], State]) -> State:
  # a turn that starts before the head was moved up to it. the last such turn owns the remainder of the length, so it hands on that
  # step. with no remainder, what is handed on is never used
  early = state_at((turn.scan.src[0].max_shape[turn.scan.arg.axis] - 1) % turn.size)
  return {i: (turn.start < 0).where(early[i], y) for i,y in state_at(turn.size - 1).items()}

def partner(step:UOp, half:UOp|int) -> UOp:
  """In a level of Sklansky's network, the upper half of each span joins the end of its lower half."""
  return (step & -2*half) + half - 1

def pinned(k:Builder, x:UOp, ops:set[Ops]=GroupOp.ALU) -> UOp:
  """Passes `x` through a register, or the rewrites would regroup it with the carry: total+(x-c) does not round as total+x-c does."""
  if x.op not in ops: return x
  register = k.scratch((1,), x.dtype)
  return register.after(register.index(0).store(x)).index(0)
