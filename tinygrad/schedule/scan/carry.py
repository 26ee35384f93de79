from tinygrad.schedule.scan.builder import Builder
from tinygrad.schedule.scan.lanes import Lane
from tinygrad.schedule.scan.turn import State, Turn
from tinygrad.uop.axis import put
from tinygrad.uop.ops import UOp

class Carry:
  """What each lane of a tile hands from one turn to the next: its last results. With `bases`, a chunk goes on from the one before it."""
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
