# Decides which kernel writes each readout.
import functools
from tinygrad.helpers import partition
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.readout.cone import Cone, Readout, find_cone
from tinygrad.schedule.scan.readout.job import Job
from tinygrad.schedule.scan.readout.order import Order
from tinygrad.uop.ops import Ops, UOp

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
    if not cone.others: self._add_alone(scan, cone)
    if len(others:={self.owner[u] for u in cone.others}) == 1: self._add_replayed(scan, cone, self.first[others.pop()])

  def _add_alone(self, scan:UOp, cone:Cone) -> None:
    late, early = self._split(cone.readouts, [])
    self._try(scan, cone, [Job(scan, early)], [Job(scan, late)] if late else [])

  def _add_replayed(self, scan:UOp, cone:Cone, backward:Job) -> None:
    if not _can_replay(backward, scan, cone): return
    late, early = self._split(cone.readouts, [backward.scan])
    self._try(scan, cone, [backward._replace(readouts=backward.readouts + late, replays=scan), Job(scan, early, saves=True)], [])

  def _split(self, readouts:list[Readout], scans:list[UOp]) -> tuple[tuple[Readout, ...], tuple[Readout, ...]]:
    """Those that need another one or one of `scans`, and the rest."""
    late, early = partition(readouts, lambda r: self.order.needs_any(r.node, [*[other.node for other in readouts], *scans]))
    return tuple(late), tuple(early)

  def _try(self, scan:UOp, cone:Cone, first:list[Job], second:list[Job]) -> None:
    """Takes the jobs, if the kernels then still have an order."""
    by_scan = self.first | {job.scan: job for job in first}
    if any(self.order.waits_for_itself(job, [*by_scan.values(), *self.second, *second]) for job in first + second): return
    self.first, self.second = by_scan, self.second + second
    self.cones[scan] = cone.nodes
    self.owner |= dict.fromkeys([scan, *cone.nodes, *[r.node for r in cone.readouts]], scan)

def _can_replay(job:Job, scan:UOp, cone:Cone) -> bool:
  if job.replays is not None or job.saves or job.scan.arg.reverse == scan.arg.reverse: return False
  # the gradient of a maximum looks for the state that equals it, which takes one more run
  if any(not r.is_last and r.node.arg[0] is Ops.MAX for r in cone.readouts): return False
  return job.scan.arg.axis == scan.arg.axis and job.scan.src[0].shape == scan.src[0].shape
