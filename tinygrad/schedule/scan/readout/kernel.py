# The kernel of a scan whose states are only read out: for each task, for each stretch, for each step, update the tile and reduce it.
from typing import NamedTuple
from tinygrad.helpers import ceildiv, unwrap
from tinygrad.schedule.scan.builder import Builder, Output
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.plan import STACK_BYTES, is_sum, renderer
from tinygrad.schedule.scan.readout import plan as plans
from tinygrad.schedule.scan.readout.checkpoints import chunk_starts, new_checkpoints, save
from tinygrad.schedule.scan.readout.cone import Readout
from tinygrad.schedule.scan.readout.destinations import Destination, destination
from tinygrad.schedule.scan.readout.job import Job
from tinygrad.schedule.scan.readout.outputs import Reduction, add_last_step
from tinygrad.schedule.scan.readout.problem import Problem
from tinygrad.schedule.scan.readout.program import Program
from tinygrad.schedule.scan.readout.replay import Replay
from tinygrad.schedule.scan.readout.staging import Stager
from tinygrad.schedule.scan.readout.states import States, SumStates
from tinygrad.schedule.scan.readout.step import TileStep, StepReader
from tinygrad.schedule.scan.readout.tile import Tile
from tinygrad.schedule.scan.spill import spilled
from tinygrad.schedule.scan.turn import State
from tinygrad.uop.ops import UOp, ssimplify

class Built(NamedTuple):
  calls: list[UOp]
  replaced: dict[UOp, UOp]
  checkpoints: State

def readout_kernel(graph:Graph, job:Job, readouts:set[UOp]) -> Built|None:
  """`readouts` are those of all jobs."""
  plan = plans.choose(Problem(graph, job, readouts), renderer(job.scan.device))
  return None if plan is None else _Kernel(graph, job, plan, readouts).build()

class _Kernel:
  def __init__(self, graph:Graph, job:Job, plan:plans.ReadoutPlan, readouts:set[UOp]):
    self.graph, self.job, self.scan, self.length = graph, job, (scan:=job.scan), plans.stretch(job.scan)
    self.tile = Tile(k:=Builder(fuse=True), scan.src[0].shape, scan.arg.axis, plan)
    self.reader = StepReader(k, scan, readouts, {})
    self.replay = None if job.replays is None else Replay(self.tile, job.replays, unwrap(job.checkpoints), self.reader)
    self.program = Program()
    self.stager = Stager(self.tile)
    self.destinations: list[Destination] = []

    self.stretches = ssimplify(ceildiv(plan.launch.chunk or scan.src[0].shape[scan.arg.axis], self.length))
    self.walked, self.number = k.loops(self.stretches, self.length)  # the stretches before this one, and the steps before this one in it
    self.stretch = self.tile.at[scan.arg.axis] * self.stretches + (self.stretches - 1 - self.walked if scan.arg.reverse else self.walked)
    inputs = [self._reader(self.number, {}).value(x) for x in scan.src]
    self.states = (SumStates if is_sum(scan) else States)(self.tile, scan, graph.carried(scan), inputs)

  def build(self) -> Built:
    calls = self._add_start()
    if self.replay: self.program.before_stretch += self.replay.run(self.stretch, self.stager)
    self._add_step()
    checkpoints = self._add_checkpoints() if self.job.saves else {}
    self._add_last_steps()
    self.program.step, staged = self.stager.stage(self.program.step)
    self.program.before_step += staged
    self.program.start += self.stager.prologue
    done = self.tile.emit(self.program.statements(self.walked, self.number))
    if not self.tile.items: done = spilled(self.tile.k, done, STACK_BYTES, self.tile.tiling.launch[0], self.scan.device)
    call = self.tile.k.call("scan_readout", done)
    replaced = {dest.node: dest.replacement(call) for dest in self.destinations}
    return Built([*calls, call], replaced, {i: Output(buffer, buffer).after(call) for i,buffer in checkpoints.items()})

  def _reader(self, number:UOp, results:State) -> StepReader:
    """For step `number` of a stretch."""
    replayed = self.replay.known(number) if self.replay else {}
    return self.reader.but(replayed | {self.scan.gettuple(i): {0: y} for i,y in results.items()})

  def _destination(self, readout:Readout) -> Destination:
    self.destinations.append(destination(self.graph, self.tile, self.reader, readout))
    return self.destinations[-1]

  def _add_start(self) -> list[UOp]:
    chunk, chunks = self.tile.at[self.scan.arg.axis], self.tile.tiling.lanes[self.scan.arg.axis]
    chunks_before = chunks - 1 - chunk if self.scan.arg.reverse else chunk
    calls, bases = chunk_starts(self.states, chunks_before) if self.tile.plan.launch.chunk else ([], {})
    self.program.start += self.states.start(bases, chunks_before > 0)
    return calls

  def _add_step(self) -> None:
    step = TileStep.of(self.scan, self.tile, self.stretch, self.number, self.length)
    holds = not self.scan.arg.reverse and any(r.is_last for r in self.job.readouts)
    update = self.states.step(step, self.walked * self.length + self.number, holds)
    self.program.before_step += update.small
    self.program.step += update.full
    self.program.after_stretch += self.states.after_stretch((self.walked + 1) * self.length)
    for r in self.job.readouts:
      if not r.is_last: Reduction(r, self._destination(r), step).add_to(self.program, self._reader(self.number, update.results))

  def _add_checkpoints(self) -> State:
    checkpoints = new_checkpoints(self.states, contiguous:=unwrap(self.job.replay_vector))
    results = self.states.results(self.states.carry((self.walked + 1) * self.length))
    for i,buffer in checkpoints.items():
      self.program.after_stretch += save(self.tile, buffer, self.scan.arg.axis, self.stretch, results[i], contiguous)
    return checkpoints

  def _add_last_steps(self) -> None:
    index = UOp.const(0) + (0 if self.scan.arg.reverse else self.scan.src[0].shape[self.scan.arg.axis] - 1)
    number = UOp.const(self.length - 1) if self.scan.arg.reverse else index % self.length
    results = self.states.results(self.states.carry(self.stretches * self.length))
    for r in self.job.readouts:
      if r.is_last: add_last_step(self.program, r, self._destination(r), TileStep(self.scan, self.tile, index), self._reader(number, results))
