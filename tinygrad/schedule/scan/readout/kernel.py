# The kernel of a scan whose states are only read out: for each task, for each stretch, for each step, update the tile and reduce it.
from typing import NamedTuple
from tinygrad.helpers import all_int, ceildiv
from tinygrad.schedule.scan import plan as plans
from tinygrad.schedule.scan.builder import Builder, Output
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.readout.checkpoints import chunk_starts, new_checkpoints, save
from tinygrad.schedule.scan.readout.cone import Readout, axes_of
from tinygrad.schedule.scan.readout.destinations import Destination, destination
from tinygrad.schedule.scan.readout.order import Job
from tinygrad.schedule.scan.readout.outputs import Reduction, add_last_step
from tinygrad.schedule.scan.readout.program import Program
from tinygrad.schedule.scan.readout.replay import Replay
from tinygrad.schedule.scan.readout.staging import Stager
from tinygrad.schedule.scan.readout.states import States, SumStates, leaf_axes
from tinygrad.schedule.scan.readout.step import Step, StepReader
from tinygrad.schedule.scan.readout.tile import Tile
from tinygrad.schedule.scan.turn import State
from tinygrad.uop.ops import GroupOp, Ops, UOp, ssimplify
from tinygrad.uop.scan import reads_states

class Built(NamedTuple):
  calls: list[UOp]
  replaced: dict[UOp, UOp]
  checkpoints: State

def readout_kernel(graph:Graph, job:Job, readouts:set[UOp]) -> Built|None:
  """`readouts` are those of all jobs."""
  plan = plans.choose_readout(_problem(graph, job, StepReader(Builder(fuse=True), job.scan, readouts, {})), plans.renderer(job.scan.device))
  return None if plan is None else _Kernel(graph, job, plan, readouts).build()

def _problem(graph:Graph, job:Job, reader:StepReader) -> plans.ReadoutProblem:
  scan, scans = job.scan, [s for s in (job.scan, job.replays) if s is not None]
  # the states are not among the buffers that are read
  reader = reader.but({u: dict.fromkeys((-1, 0, 1), UOp.const(1, u.dtype)) for s in scans for u in graph.users[s]})
  inputs = [reader.value(x) for x in scan.src]
  may_chunk = not reader.held_values and _may_chunk(job)  # the totals of chunks have no states to read
  values = [reader.value(x) for s in scans for x in s.src] + [reader.value(r.node.src[0], r.at) for r in job.readouts if not r.is_last]
  accesses = [_access(u.src[1]) for u in UOp.sink(*values).toposort() if u.op is Ops.INDEX]
  axes = leaf_axes(scan, graph.carried(scan), inputs)
  state_bytes = sum(scan.src[i].element_size() for i in axes if axes[i] == max(axes.values(), key=len))
  reduces = [(r.reduced, r.node.element_size()) for r in job.readouts]
  return plans.ReadoutProblem(scan, accesses, reduces, state_bytes, job.replays is not None, may_chunk)

def _may_chunk(job:Job) -> bool:
  # a sum could fall by a rounding error from one chunk to the next, which only a comparison would show
  fused = UOp.sink(*[r.node.src[0] for r in job.readouts]).toposort(lambda u: u.op in GroupOp.Elementwise|GroupOp.Movement|{Ops.SINK})
  if plans.is_sum(job.scan) and any(u.op in GroupOp.Comparison and reads_states(u) for u in fused): return False
  # a last chunk that is short would end on idle stretches, which replay nothing
  return all_int(job.scan.src[0].shape) and (job.scan.arg.reverse or job.replays is None)

def _access(index:UOp) -> plans.Access:
  # a term with no factor, or with -1
  terms = [t.src[0] if t.op is Ops.MUL and t.src[1].vmax == -1 else t for t in index.get_idx().split_uop(Ops.ADD)]
  return plans.Access(axes_of(index), min(axes_of(*[t for t in terms if t.op is Ops.RANGE]), default=None))

class _Kernel:
  def __init__(self, graph:Graph, job:Job, plan:plans.ReadoutPlan, readouts:set[UOp]):
    self.graph, self.job, self.scan, self.length = graph, job, (scan:=job.scan), plans.stretch(job.scan)
    self.tile = Tile(k:=Builder(fuse=True), scan.src[0].shape, scan.arg.axis, plan)
    self.reader = StepReader(k, scan, readouts, {})
    self.replay = None if job.replays is None else Replay(self.tile, job.replays, job.checkpoints, self.reader)
    self.program, self.stager = Program(), Stager(self.tile)
    self.destinations: list[Destination] = []

    self.turns = ssimplify(ceildiv(plan.launch.chunk or scan.src[0].shape[scan.arg.axis], self.length))
    self.turn, self.number = k.loops(self.turns, self.length)
    self.stretch = self.tile.at[scan.arg.axis] * self.turns + (self.turns - 1 - self.turn if scan.arg.reverse else self.turn)
    inputs = [self._reader(self.number, {}).value(x) for x in scan.src]
    self.states = (SumStates if plans.is_sum(scan) else States)(self.tile, scan, graph.carried(scan), inputs)

  def build(self) -> Built:
    calls = self._add_start()
    if self.replay: self.program.before_stretch += self.replay.run(self.stretch, self.stager)
    self._add_step()
    checkpoints = self._add_checkpoints() if self.job.saves else {}
    self._add_last_steps()
    statements = self.program.statements(self.turn, self.number, self.stager.stage(self.program.step))
    call = self.tile.k.call("scan_readout", self.tile.emit(self.stager.prologue + statements))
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
    step = Step.of(self.scan, self.tile, self.stretch, self.number, self.length)
    holds = not self.scan.arg.reverse and any(r.is_last for r in self.job.readouts)
    update = self.states.step(step, self.turn * self.length + self.number, holds)
    self.program.before_step += update.small
    self.program.step += update.full
    self.program.after_stretch += self.states.after_stretch((self.turn + 1) * self.length)
    for r in self.job.readouts:
      if not r.is_last: Reduction(r, self._destination(r), step).add_to(self.program, self._reader(self.number, update.results))

  def _add_checkpoints(self) -> State:
    checkpoints = new_checkpoints(self.states)
    results = self.states.results(self.states.carry((self.turn + 1) * self.length))
    self.program.after_stretch += [save(self.tile, buffer, self.scan.arg.axis, self.stretch, results[i]) for i,buffer in checkpoints.items()]
    return checkpoints

  def _add_last_steps(self) -> None:
    index = UOp.const(0) + (0 if self.scan.arg.reverse else self.scan.src[0].shape[self.scan.arg.axis] - 1)
    number = UOp.const(self.length - 1) if self.scan.arg.reverse else index % self.length
    results = self.states.results(self.states.carry(self.turns * self.length))
    for r in self.job.readouts:
      if r.is_last: add_last_step(self.program, r, self._destination(r), Step(self.scan, self.tile, index), self._reader(number, results))
