# A kernel's outputs all wait for all of its inputs, so readouts can share one only if that leaves an order to run the kernels in.
import functools, operator
from typing import Iterable
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.readout.job import Job
from tinygrad.uop.ops import GroupOp, Ops, UOp

def _union(sets:Iterable[int]) -> int: return functools.reduce(operator.or_, sets, 0)

class Order:
  """Which scans and readouts each node has to wait for. A set of them is an int, with a bit for each."""
  def __init__(self, graph:Graph):
    self.bit: dict[UOp, int] = {}
    self.needs: dict[UOp, int] = {}
    states: set[UOp] = set()
    for u in graph.users:
      self.needs[u] = _union(map(self.of, u.src))
      if u.op is not Ops.SCAN and states.isdisjoint(u.src): continue
      if u.op in GroupOp.Elementwise|GroupOp.Movement|{Ops.SCAN, Ops.GETTUPLE}: states.add(u)
      if u.op in (Ops.SCAN, Ops.REDUCE, Ops.SHRINK): self.bit[u] = 1 << len(self.bit)

  def of(self, u:UOp) -> int: return self.needs.get(u, 0) | self.bit.get(u, 0)

  def needs_any(self, u:UOp, others:list[UOp]) -> bool: return any(self.needs[u] & self.bit[other] for other in others)

  def made_by(self, job:Job) -> int: return _union(self.bit[r.node] for r in job.readouts) | (self.bit[job.scan] if job.saves else 0)

  def needed_by(self, job:Job) -> int:
    operands = [s for r in job.readouts for last,u in zip((r.node, *r.after), r.after) for s in u.src if s is not last]
    needs = _union(self.needs[u] for u in (job.scan, *[r.node for r in job.readouts])) | _union(map(self.of, operands))
    return needs & ~self.bit[job.scan]

  def waits_for_itself(self, job:Job, jobs:list[Job]) -> bool:
    needs, before = self.needed_by(job), 0
    others = [(self.made_by(other), self.needed_by(other)) for other in jobs]
    while needs != before:
      before = needs
      for made, needed in others: needs |= needed if made & needs else 0
    return bool(needs & self.made_by(job))
