# Decides which kernel writes each readout.
import functools
from tinygrad.helpers import partition
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.readout.cone import Cone, Readout, find_cone
from tinygrad.schedule.scan.readout.order import Job, Order
from tinygrad.uop.ops import GroupOp, Ops, UOp

class Jobs:
  """Scans are added from the last to the first, so a gradient has its job before the scan that it replays."""
  def __init__(self, graph:Graph):
    self.graph = graph
    self.first: dict[UOp, Job] = {}  # by scan
    self.second: list[Job] = []      # for readouts that need the results of the first
    self.cones: dict[UOp, set[UOp]] = {}
    self.owner: dict[UOp, UOp] = {}  # the scan whose kernels compute a node

  @functools.cached_property
  def order(self) -> Order: return Order(self.graph)

  def add(self, scan:UOp) -> None:
    if (cone:=find_cone(self.graph, scan, self.owner)) is None: return
    backward = [self.first[s] for s in {self.owner[u] for u in cone.others}]
    if len(backward) > 1 or not all(_can_replay(job, scan) for job in backward): return
    own = [*[r.node for r in cone.readouts], *[job.scan for job in backward]]
    late, early = partition(cone.readouts, lambda r: self.order.needs_any(r.node, own))
    if self._compares_runs(early, late, bool(backward)): return

    first = {job.scan: job._replace(readouts=(*job.readouts, *late), replays=scan) for job in backward}
    first[scan] = Job(scan, tuple(early), saves=bool(backward))
    second = [Job(scan, tuple(late))] if late and not backward else []
    everything = [*(self.first | first).values(), *self.second, *second]
    if any(self.order.waits_for_itself(job, everything) for job in (*first.values(), *second)): return
    self._record(scan, cone, first, second)

  def _record(self, scan:UOp, cone:Cone, first:dict[UOp, Job], second:list[Job]) -> None:
    self.first |= first
    self.second += second
    self.cones[scan] = cone.nodes
    self.owner |= dict.fromkeys([scan, *cone.nodes, *[r.node for r in cone.readouts]], scan)

  def _compares_runs(self, early:list[Readout], late:list[Readout], is_replayed:bool) -> bool:
    """Two runs may round differently, so neither may look for a state that equals one of the other, as the gradient of a maximum does."""
    maxima = [r.node for r in early + late if not r.is_last and r.node.arg[0] is Ops.MAX]
    if is_replayed: return bool(maxima)
    return any(self.order.needs_any(r.node, maxima + [e.node for e in early if e.is_last]) for r in late)

  def with_epilogues(self, job:Job) -> Job:
    ready = self.order.needed_by(job)
    return job._replace(readouts=tuple(r._replace(after=self._epilogue(r.node, ready)) for r in job.readouts))

  def _epilogue(self, node:UOp, ready:int) -> tuple[UOp, ...]:
    """The ops after `node` that are each the only use of the last, and need nothing that its kernel does not wait for anyway."""
    chain = [node]
    while len(users:=list(self.graph.users[chain[-1]])) == 1 and self._joins(users[0], chain[-1], ready): chain.append(users[0])
    while chain[-1] is not node and chain[-1].op in GroupOp.Movement: chain.pop()
    return tuple(chain[1:])

  def _joins(self, u:UOp, last:UOp, ready:int) -> bool:
    if u.op not in GroupOp.Elementwise|{Ops.RESHAPE, Ops.PERMUTE} or u.is_virtual or u in self.owner or u.numel() != last.numel(): return False
    return not any(self.order.of(s) & ~ready for s in u.src if s is not last)

def _can_replay(job:Job, scan:UOp) -> bool:
  if job.replays is not None or job.saves or job.scan.arg.reverse == scan.arg.reverse: return False
  return job.scan.arg.axis == scan.arg.axis and job.scan.src[0].shape == scan.src[0].shape
