# A float sum is an offset plus a running sum. After each block of steps, the offset takes all that it can of the running sum, and leaves
# it the rounding error. That changes no result, so a sum of non-negative terms never falls, and never moves at a zero.
import math
from dataclasses import replace
from tinygrad.schedule.scan.builder import Builder
from tinygrad.schedule.scan.carry import Carry
from tinygrad.schedule.scan.lanes import Lane
from tinygrad.schedule.scan.turn import State, Turn, pinned
from tinygrad.uop.ops import UOp
from tinygrad.uop.scan import Body, params

def two_sum(a:UOp, b:UOp) -> tuple[UOp, UOp]:
  """The rounded sum, and what the rounding lost. The selects also keep a compiler from cancelling the terms."""
  a_leads = _magnitude(b) < _magnitude(a)
  large, small = a_leads.where(a, b), a_leads.where(b, a)
  is_finite = _magnitude(a + b) < math.inf
  taken = is_finite.where((a + b) - large, 0)
  return a + b, is_finite.where(small - taken, 0)

def _magnitude(x:UOp) -> UOp: return x.maximum(-x)

def hand_over(offset:UOp, running:UOp, counts:UOp|None=None) -> list[UOp]:
  total, error = two_sum(offset, running if counts is None else counts.where(running, 0))
  return [offset.store(total), running.store(error)]

def with_errors(scan:UOp) -> UOp:
  """A sum with a second leaf, for what each result has lost."""
  carry, inputs = (params(role, scan.src * 2, scalar=True) for role in ("carry", "input"))
  body = Body(carry, inputs, two_sum(carry[0], carry[1] + inputs[0]))
  return replace(scan.arg, body=body).node(scan.src[0], scan.src[0].const_like(0))

class SumCarry(Carry):
  """A chunk is summed from zero, just as it was for its total. Its base, which is `with_errors`, is added to each result."""
  def __init__(self, k:Builder, scan:UOp, tile:tuple[int, ...], bases:State):
    super().__init__(k, scan, [0], tile, bases)
    self.running, self.offset = self.registers[0], k.scratch(tile, scan.src[0].dtype)

  def start(self, lane:Lane) -> list[UOp]: return [lane.cell(self.running).store(0), lane.cell(self.offset).store(0)]

  def start_block(self, lane:Lane, position:UOp) -> list[UOp]:
    return hand_over(lane.cell(self.offset), lane.cell(self.running), counts=position > 0)

  def follows(self, turn:Turn) -> UOp: return turn.start > 0

  def results(self, lane:Lane, state:State) -> State:
    within = lane.cell(self.offset) + state[0]
    if not self.bases: return {0: within}
    base, error = ((lane.at[self.axis] > 0).where(self.base(lane, i), 0) for i in (0, 1))
    return {0: base + pinned(self.k, error + pinned(self.k, within))}
