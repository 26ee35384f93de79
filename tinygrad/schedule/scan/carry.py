# What the lanes of a tile hand from one turn to the next.
from dataclasses import replace
from tinygrad.schedule.kernel.builder import Builder, two_sum
from tinygrad.schedule.scan.tile import Lane
from tinygrad.schedule.scan.turn import State, Turn
from tinygrad.uop.axis import put
from tinygrad.uop.ops import UOp
from tinygrad.uop.scan import Body, params

class Registers:
  """Each lane's last results. With `bases`, a chunk goes on from the one before it."""
  def __init__(self, k:Builder, scan:UOp, leaves:list[int], tile:tuple[int, ...], bases:State):
    self.k, self.axis, self.bases = k, scan.arg.axis, bases
    self.registers = {i: k.scratch(tile, scan.src[i].dtype) for i in leaves}

  def base(self, lane:Lane, leaf:int) -> UOp:
    return self.k.read(put(lane.at, self.axis, (lane.at[self.axis] - 1).maximum(0)), self.bases[leaf])[0]

  def start(self, lane:Lane) -> list[UOp]:
    # the head's step is computed and thrown away, and ones are the least likely to trap in it
    return [lane.cell(r).store(self.base(lane, i) if self.bases else 1) for i,r in self.registers.items()]

  def start_block(self, lane:Lane, position:UOp) -> list[UOp]: return []

  def load(self, lane:Lane) -> State: return {i: lane.cell(r) for i,r in self.registers.items()}

  def follows(self, turn:Turn) -> UOp: return turn.start > 0 if self.bases else (turn.start > 0) & (turn.number > 0)

  def results(self, lane:Lane, state:State) -> State: return state

  def store(self, turn:Turn, state:State) -> list[UOp]: return [turn.lane.cell(r).store(state[i]) for i,r in self.registers.items()]

# ***** a float sum *****
# A float sum is an offset plus a running sum. After each block of steps, the offset takes all that it can of the running sum, and leaves
# it the rounding error. That changes no result, so a sum of non-negative terms never falls, and never moves at a zero.

def with_errors(scan:UOp) -> UOp:
  """A sum with a second leaf, for what each result has lost."""
  carry, inputs = (params(role, scan.src * 2, scalar=True) for role in ("carry", "input"))
  body = Body(carry, inputs, two_sum(carry[0], carry[1] + inputs[0]))
  return replace(scan.arg, body=body).node(scan.src[0], scan.src[0].const_like(0))

class SumRegisters(Registers):
  """A chunk is summed from zero, just as it was for its total. Its base, which is `with_errors`, is added to each result."""
  def __init__(self, k:Builder, scan:UOp, tile:tuple[int, ...], bases:State):
    super().__init__(k, scan, [0], tile, bases)
    self.running, self.offset = self.registers[0], k.scratch(tile, scan.src[0].dtype)

  def start(self, lane:Lane) -> list[UOp]: return [lane.cell(self.running).store(0), lane.cell(self.offset).store(0)]

  def start_block(self, lane:Lane, position:UOp) -> list[UOp]:
    offset, running = lane.cell(self.offset), lane.cell(self.running)
    total, error = two_sum(offset, (position > 0).where(running, 0))
    return [offset.store(total), running.store(error)]

  def follows(self, turn:Turn) -> UOp: return turn.start > 0

  def results(self, lane:Lane, state:State) -> State:
    within = lane.cell(self.offset) + state[0]
    if not self.bases: return {0: within}
    base, error = ((lane.at[self.axis] > 0).where(self.base(lane, i), 0) for i in (0, 1))
    return {0: base + self.k.in_register(error + self.k.in_register(within))}
