# Fuses the reduces and last steps that follow a scan into its kernel, if that leaves no use for the states. Whatever is not fused stays
# in the graph, and so does any scan that it needs.
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.plan import fits_arguments
from tinygrad.schedule.scan.readout.epilogues import with_epilogues
from tinygrad.schedule.scan.readout.heads import pm_unslice
from tinygrad.schedule.scan.readout.job import Job
from tinygrad.schedule.scan.readout.jobs import Jobs
from tinygrad.schedule.scan.readout.kernel import Built, readout_kernel
from tinygrad.schedule.scan.readout.plan import reads_out, vector_axis
from tinygrad.schedule.scan.readout.problem import Problem
from tinygrad.uop.ops import Ops, UOp, graph_rewrite

def fuse_readouts(sink:UOp, max_bufs:dict[str, int]) -> UOp:
  if not any(u.op is Ops.SCAN and reads_out(u, is_compared=False) for u in sink.toposort(enter_calls=False)): return sink
  jobs = Jobs(graph:=Graph(unsliced:=graph_rewrite(sink, pm_unslice, name="unslice heads")))
  for scan in reversed(graph.users):
    if scan.op is Ops.SCAN and reads_out(scan, graph.is_compared(scan)): jobs.add(scan)
  replaced = _Lowering(jobs, max_bufs).replacements()
  return unsliced.substitute(replaced) if replaced else sink

class _Lowering:
  def __init__(self, jobs:Jobs, max_bufs:dict[str, int]):
    self.graph, self.cones, self.max_bufs = jobs.graph, jobs.cones, max_bufs
    self.jobs = with_epilogues(jobs)
    self.saving = {job.scan: job for job in self.jobs if job.saves}
    self.readouts = {u for job in self.jobs for r in job.readouts for u in (r.node, r.stored)}

  def replacements(self) -> dict[UOp, UOp]:
    return {old: new for job in self.jobs if not job.saves for old,new in self._with_replayed(job).items()}

  def _with_replayed(self, job:Job) -> dict[UOp, UOp]:
    """The replacements of `job` and of the scan that it replays. There are none unless both can be built."""
    first = Built([], {}, {}) if job.replays is None else self._build_saving(job.replays, job)
    if first is None or (second:=self._build(job._replace(checkpoints=first.checkpoints))) is None: return {}
    return first.replaced | second.replaced

  def _build_saving(self, scan:UOp, replaying:Job) -> Built|None:
    return self._build(self.saving[scan]._replace(replay_vector=vector_axis(Problem(self.graph, replaying, self.readouts))))

  def _build(self, job:Job) -> Built|None:
    if (built:=readout_kernel(self.graph, job, self.readouts)) is None: return None
    # the kernel would need the states in a buffer after all, as it reads another lane or step of them
    if any(not self.cones[scan].isdisjoint(call.src) for scan in job.scans for call in built.calls): return None
    if all(fits_arguments(call, job.scan.device, self.max_bufs) for call in built.calls): return built
    return self._build_in_halves(job) if len(job.readouts) + job.saves > 1 else None

  def _build_in_halves(self, job:Job) -> Built|None:
    """Runs the scan twice, as one kernel would take too many buffers."""
    half = len(job.readouts) // 2
    first = self._build(job._replace(readouts=job.readouts[:half]))
    second = self._build(job._replace(readouts=job.readouts[half:], saves=False))
    return first and second and Built(first.calls + second.calls, first.replaced | second.replaced, first.checkpoints)
