# The kernel of a pointwise body: for each task, for each turn, for each lane of the task's tile, take the turn and store its results.
from tinygrad.helpers import ceildiv
from tinygrad.schedule.scan.builder import Builder, Output
from tinygrad.schedule.scan.carry import Carry
from tinygrad.schedule.scan.gpu import only_if, workgroup_turn
from tinygrad.schedule.scan.lanes import Lane
from tinygrad.schedule.scan.plan import Plan
from tinygrad.schedule.scan.simd import simd_turn
from tinygrad.schedule.scan.strided import StridedTiling, through_arrays
from tinygrad.schedule.scan.sums import SumCarry
from tinygrad.schedule.scan.tiles import tile_lanes
from tinygrad.schedule.scan.turn import State, Step, Turn, serial_turn
from tinygrad.uop.ops import UOp, sint, ssimplify

class Loop:
  """Scans each lane, carrying `leaves`. `bases` holds the scanned totals of the chunks, if the lanes go on from one another."""
  def __init__(self, k:Builder, scan:UOp, leaves:list[int], plan:Plan, bases:State):
    self.k, self.scan, self.plan = k, scan, plan
    tiling = tile_lanes(k, scan.src[0].shape, scan.arg.axis, plan)
    self.tiling = StridedTiling(tiling, scan.arg.axis) if plan.strided else tiling
    self.carry = Carry(k, scan, leaves, self.tiling.tile, bases)
    if plan.block: self.carry = SumCarry(k, scan, self.tiling.tile, bases)

  def run(self, outputs:list[Output]) -> UOp:
    """Takes all the turns of one task, and writes `outputs` at every step."""
    lane = self.tiling.each_lane(self.k, *self.tiling.launch)
    ready = UOp.group(*self.carry.start(lane)).end(*lane.loops)
    if self.plan.block: return self._run_blocks(outputs, ready)
    number, = self.k.loops(turns:=self._count(self.plan.turn))
    return self._turn(outputs, number, turns, ready).end(number)

  def _run_blocks(self, outputs:list[Output], ready:UOp) -> UOp:
    blocks, turns = self._count(self.plan.block), self.plan.block // self.plan.turn
    block, within = self.k.loops(blocks, turns)
    lane = self.tiling.each_lane(self.k, ready, block)
    ready = UOp.group(*self.carry.start_block(lane, self._position(lane, block * turns, blocks * turns))).end(*lane.loops)
    return self._turn(outputs, block * turns + within, blocks * turns, ready).end(within).end(block)

  def _count(self, steps:int) -> sint:
    """How many times so many steps it takes to cover a lane."""
    return ssimplify(ceildiv(self.plan.chunk or self.scan.src[0].shape[self.scan.arg.axis], steps))

  def _position(self, lane:Lane, number:UOp, turns:sint) -> UOp:
    """Of the first step of a turn."""
    chunks_left = self.tiling.lanes[axis:=self.scan.arg.axis] - lane.at[axis]
    return (number - chunks_left * turns) * self.plan.turn + self.scan.src[0].shape[axis]

  def _turn(self, outputs:list[Output], number:UOp, turns:sint, ready:UOp) -> UOp:
    lane = self.tiling.each_lane(self.k, ready, *number.ranges)
    turn = Turn(self.k, self.scan, lane, number, self._position(lane, number, turns), self.plan.turn)
    steps, state = self._take(turn, self.carry.load(lane), self.carry.follows(turn))
    stores = [store for step in steps for store in self._stores(turn, step, outputs)]
    if self.plan.simd and stores: stores = [UOp.group(*stores).end(*steps[0].loops)]
    if self.plan.strided: return through_arrays(self.k, lane, [*self.carry.store(turn, state), *stores])
    return UOp.group(*self.carry.store(turn, state), *stores).end(*lane.loops)

  def _take(self, turn:Turn, state:State, follows:UOp) -> tuple[list[Step], State]:
    if self.plan.group: return workgroup_turn(self.tiling.launch[-1], self.plan, turn, state, follows)
    if self.plan.simd: return simd_turn(turn, state, follows)
    return serial_turn(turn, state, follows)

  def _stores(self, turn:Turn, step:Step, outputs:list[Output]) -> list[UOp]:
    # an output reads the scan's results as if from buffers, at this very position. the step's values take the place of those loads
    results = {turn.read(step.position, self.scan.gettuple(i))[0]: y for i,y in self.carry.results(turn.lane, step.state).items()}
    stores = [UOp.store(*turn.read(step.position, out.dest, out.value)).substitute(results, walk=True) for out in outputs]
    return [only_if(self.tiling.owned & step.owned, store) for store in stores] if self.plan.once else stores
