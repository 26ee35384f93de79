# The kernel of a pointwise body: for each task, for each turn, for each lane of the task's tile, take the turn and store its results.
from dataclasses import replace
from typing import NamedTuple
from tinygrad.helpers import ceildiv
from tinygrad.schedule.kernel.builder import Builder, guarded, new_buffer, written_by
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.scan.carry import Registers, SumRegisters, with_errors
from tinygrad.schedule.scan.plan import ScanSchedule, Vectors, in_order
from tinygrad.schedule.scan.tile import Lane, LaneTile, StridedTile
from tinygrad.schedule.scan.turn import State, Taken, Turn, serial_turn, simd_turn
from tinygrad.schedule.scan.workgroup import workgroup_turn
from tinygrad.uop.axis import put
from tinygrad.uop.ops import UOp, sint, ssimplify

class Write(NamedTuple):
  dest: UOp   # a view of a buffer
  value: UOp  # a tensor

class Sweep:
  """Scans each lane, carrying `leaves`. `bases` holds the scanned totals of the chunks, if the lanes go on from one another."""
  def __init__(self, k:Builder, scan:UOp, leaves:list[int], schedule:ScanSchedule, bases:State):
    self.k, self.scan, self.schedule = k, scan, schedule
    self.tile = (StridedTile if schedule.vectors is Vectors.STRIDED else LaneTile)(k, scan.src[0].shape, scan.arg.axis, schedule)
    self.tiling = self.tile.tiling
    self.carry = SumRegisters(k, scan, self.tile.shape, bases) if schedule.block else Registers(k, scan, leaves, self.tile.shape, bases)

  def call(self, name:str, done:UOp) -> UOp: return self.k.call(name, done, in_vectors=self.schedule.run > 1)

  def run(self, outputs:list[Write]) -> UOp:
    """Takes all the turns of one task, and writes `outputs` at every step."""
    lane = self.tile.each_lane(*self.tiling.launch.loops)
    ready = UOp.group(*self.carry.start(lane)).end(*lane.loops)
    if self.schedule.block: return self._run_blocks(outputs, ready)
    number, = self.k.loops(turns:=self._count(self.schedule.turn))
    return self._turn(outputs, number, turns, ready).end(number)

  def _run_blocks(self, outputs:list[Write], ready:UOp) -> UOp:
    blocks, turns = self._count(self.schedule.block), self.schedule.block // self.schedule.turn
    block, within = self.k.loops(blocks, turns)
    lane = self.tile.each_lane(ready, block)
    ready = UOp.group(*self.carry.start_block(lane, self._position(lane, block * turns, blocks * turns))).end(*lane.loops)
    return self._turn(outputs, block * turns + within, blocks * turns, ready).end(within).end(block)

  def _count(self, steps:int) -> sint:
    """How many times so many steps it takes to cover a lane."""
    return ssimplify(ceildiv(self.schedule.chunk or self.scan.src[0].shape[self.scan.arg.axis], steps))

  def _position(self, lane:Lane, number:UOp, turns:sint) -> UOp:
    """Of the first step of a turn."""
    chunks_left = self.tiling.lanes[axis:=self.scan.arg.axis] - lane.at[axis]
    return (number - chunks_left * turns) * self.schedule.turn + self.scan.src[0].shape[axis]

  def _turn(self, outputs:list[Write], number:UOp, turns:sint, ready:UOp) -> UOp:
    lane = self.tile.each_lane(ready, *number.ranges)
    turn = Turn(self.k, self.scan, lane, number, self._position(lane, number, turns), self.schedule.turn)
    steps, state = self._take(turn, self.carry.load(lane), self.carry.follows(turn))
    stores = [store for step in steps for store in self._stores(turn, step, outputs)]
    if self.schedule.vectors is Vectors.STEPS and stores: stores = [UOp.group(*stores).end(*steps[0].loops)]
    return self.tile.end(lane, [*self.carry.store(turn, state), *stores])

  def _take(self, turn:Turn, state:State, follows:UOp) -> tuple[list[Taken], State]:
    if self.schedule.group: return workgroup_turn(self.tiling.launch, self.schedule, turn, state, follows)
    if self.schedule.vectors is Vectors.STEPS: return simd_turn(turn, state, follows)
    return serial_turn(turn, state, follows)

  def _stores(self, turn:Turn, step:Taken, outputs:list[Write]) -> list[UOp]:
    # an output reads the scan's results as if from buffers, at this very position. the step's values take the place of those loads
    results = {turn.read(step.position, self.scan.gettuple(i))[0]: y for i,y in self.carry.results(turn.lane, step.state).items()}
    stores = [UOp.store(*turn.read(step.position, out.dest, out.value)).substitute(results, walk=True) for out in outputs]
    return self.once(stores, step.owned)

  def once(self, stores:list[UOp], owned:UOp) -> list[UOp]:
    """A GPU stores no element twice, as WGSL adds up the stores of narrow types."""
    return [guarded(store.src[0], self.tiling.owned & owned).store(store.src[1]) for store in stores] if self.k.machine.is_gpu else stores

# ***** a long scan with few lanes takes two kernels before that: one reduces each chunk, and one scans those totals *****

def chunk_bases(machine:Machine, scan:UOp, leaves:list[int], schedule:ScanSchedule, fuse:bool) -> tuple[list[UOp], State]:
  """The two calls, and what they give for each of `leaves`: the last result of each chunk."""
  info, shape = scan.arg, scan.src[0].shape
  per_chunk = put(shape, info.axis, ssimplify(ceildiv(shape[info.axis], schedule.chunk)))
  totals = [new_buffer(x, per_chunk, machine.device) for x in scan.src]
  reduced = _totals_kernel(Builder(machine, fuse), scan, {i: totals[i] for i in info.body.regrouped(leaves)}, schedule)
  of_totals = replace(info, reverse=False).node(*[written_by(total, reduced) for total in totals])
  if schedule.block: of_totals, leaves = with_errors(of_totals), [0, 1]
  joined, bases = _serial_kernel(Builder(machine), of_totals, leaves)
  return [reduced, joined], bases

def _totals_kernel(k:Builder, scan:UOp, totals:State, schedule:ScanSchedule) -> UOp:
  sweep = Sweep(k, scan, list(totals), schedule, {})
  lane = sweep.tile.each_lane(sweep.run([]))
  stores = [k.read(lane.at, totals[i])[0].store(y) for i,y in sweep.carry.results(lane, sweep.carry.load(lane)).items()]
  return sweep.call("scan_totals", UOp.group(*sweep.once(stores, sweep.tiling.launch.member < 1)).end(*lane.loops))

def _serial_kernel(k:Builder, scan:UOp, wanted:list[int]) -> tuple[UOp, State]:
  """Takes the steps strictly in order, so that each base is the one before it joined with one total."""
  bases = {i: new_buffer(scan.src[i], scan.src[i].shape, k.machine.device) for i in wanted}
  sweep = Sweep(k, scan, scan.arg.body.carried(wanted), in_order(scan, k.machine), {})
  call = sweep.call("scan_serial", sweep.run([Write(base, scan.gettuple(i)) for i,base in bases.items()]))
  return call, {i: written_by(base, call) for i,base in bases.items()}
