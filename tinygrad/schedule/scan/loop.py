# The kernel of a pointwise body: for each task, for each turn, for each lane of the task's tile, take the turn and store its results.
from tinygrad.helpers import ceildiv
from tinygrad.schedule.scan.builder import Builder, Output
from tinygrad.schedule.scan.carry import Carry
from tinygrad.schedule.scan.gpu import only_if, workgroup_turn
from tinygrad.schedule.scan.plan import Plan
from tinygrad.schedule.scan.sums import SumCarry
from tinygrad.schedule.scan.tiles import tile_lanes
from tinygrad.schedule.scan.turn import State, Step, Turn, serial_turn
from tinygrad.uop.ops import UOp, ssimplify

class Loop:
  """Scans each lane, carrying `leaves`. `bases` holds the scanned totals of the chunks, if the lanes go on from one another."""
  def __init__(self, k:Builder, scan:UOp, leaves:list[int], plan:Plan, bases:State):
    self.k, self.scan, self.plan = k, scan, plan
    self.tiling = tile_lanes(k, scan.src[0].shape, scan.arg.axis, plan)
    self.carry = Carry(k, scan, leaves, self.tiling.tile, bases)
    if plan.block: self.carry = SumCarry(k, scan, self.tiling.tile, bases, plan.block // plan.turn)

  def run(self, outputs:list[Output]) -> UOp:
    """Takes all the turns of one task, and writes `outputs` at every step."""
    lane = self.tiling.each_lane(self.k, *self.tiling.launch)
    turn = self._each_turn(UOp.group(*self.carry.start(lane)).end(*lane.loops))
    take = workgroup_turn if self.plan.group else serial_turn
    steps, state = take(turn, self.carry.load(turn.lane), self.carry.follows(turn))
    stores = [store for step in steps for store in self._stores(turn, step, outputs)]
    return UOp.group(*self.carry.store(turn, state), *stores).end(turn.number, *turn.lane.loops)

  def _each_turn(self, ready:UOp) -> Turn:
    axis, size = self.scan.arg.axis, self.plan.turn
    n = self.scan.src[0].shape[axis]
    number, = self.k.loops(turns:=ssimplify(ceildiv(self.plan.chunk or n, size)))
    lane = self.tiling.each_lane(self.k, ready, number)
    chunks_left = self.tiling.lanes[axis] - lane.at[axis]
    return Turn(self.k, self.scan, lane, number, start=(number - chunks_left * turns) * size + n, size=size)

  def _stores(self, turn:Turn, step:Step, outputs:list[Output]) -> list[UOp]:
    # an output reads the scan's results as if from buffers, at this very position. the step's values take the place of those loads
    results = {turn.read(step.position, self.scan.gettuple(i))[0]: y for i,y in self.carry.results(turn, step.state).items()}
    stores = [UOp.store(*turn.read(step.position, out.dest, out.value)).substitute(results, walk=True) for out in outputs]
    return [only_if(self.tiling.owned & step.owned, store) for store in stores] if self.plan.once else stores
