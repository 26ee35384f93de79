from tinygrad.schedule.scan.builder import Builder
from tinygrad.schedule.scan.carry import Carry
from tinygrad.schedule.scan.lanes import Lane
from tinygrad.schedule.scan.turn import State, Turn
from tinygrad.uop.ops import UOp

class SumCarry(Carry):
  """
  Keeps a float sum as an offset plus the running sum of a block, which rounds far less than one long sum.
  The next offset is exactly the block's last result. So a sum of non-negative terms never falls, and never moves at a zero.
  """
  def __init__(self, k:Builder, scan:UOp, tile:tuple[int, ...], bases:State, turns_per_block:int):
    super().__init__(k, scan, [0], tile, bases)
    self.running, self.offset, self.turns_per_block = self.registers[0], k.scratch(tile, scan.src[0].dtype), turns_per_block

  def start(self, lane:Lane) -> list[UOp]:
    offset = (lane.at[self.axis] > 0).where(self.base(lane, 0), 0) if self.bases else 0
    return [lane.cell(self.running).store(0), lane.cell(self.offset).store(offset)]

  def follows(self, turn:Turn) -> UOp: return (turn.start > 0) & ~self._starts_block(turn)

  def results(self, turn:Turn, state:State) -> State: return {0: self._offset(turn) + state[0]}

  def store(self, turn:Turn, state:State) -> list[UOp]:
    return [turn.lane.cell(self.offset).store(self._offset(turn)), *super().store(turn, state)]

  def _starts_block(self, turn:Turn) -> UOp: return turn.number % self.turns_per_block < 1

  def _offset(self, turn:Turn) -> UOp:
    finished = ((turn.start > 0) & self._starts_block(turn)).where(turn.lane.cell(self.running), 0)
    return turn.lane.cell(self.offset) + finished
