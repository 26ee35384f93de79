# What the plan of a readout's kernel has to know: how the buffers are laid out, and what is reduced.
from typing import NamedTuple
from tinygrad.helpers import all_int
from tinygrad.schedule.scan.builder import Builder
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.readout.cone import axes_of
from tinygrad.schedule.scan.readout.job import Job
from tinygrad.schedule.scan.readout.states import leaf_axes
from tinygrad.schedule.scan.readout.step import StepReader
from tinygrad.uop.ops import Ops, UOp

class Access(NamedTuple):
  """How a kernel walks a buffer that it reads."""
  axes: set[int]
  contiguous: int|None  # the axis along which it moves one element at a time, either way

  @staticmethod
  def of(index:UOp) -> 'Access':
    unflipped = [t.src[0] if t.op is Ops.MUL and t.src[1].vmax == -1 else t for t in index.get_idx().split_uop(Ops.ADD)]
    return Access(axes_of(index), min(axes_of(*[t for t in unflipped if t.op is Ops.RANGE]), default=None))

class Reduce(NamedTuple):
  axes: set[int]
  itemsize: int

class Problem:
  def __init__(self, graph:Graph, job:Job, readouts:set[UOp]):
    self.job, self.scan, self.axis = job, job.scan, job.scan.arg.axis
    # of the axes of lanes, innermost first
    self.sizes = {d: n for d,n in reversed(list(enumerate(self.scan.src[0].max_shape))) if d != self.axis and n > 1}
    self.reduces = [Reduce(r.reduced, r.node.element_size()) for r in job.readouts if not r.is_last]

    # constants stand for the states, which are not read from buffers
    states = {u: dict.fromkeys((-1, 0, 1), UOp.const(1, u.dtype)) for scan in job.scans for u in graph.users[scan]}
    reader = StepReader(Builder(fuse=True), self.scan, readouts, states)
    values = [reader.value(x) for scan in job.scans for x in scan.src]
    values += [reader.value(r.node.src[0], r.at) for r in job.readouts if not r.is_last]
    self.accesses = [Access.of(u.src[1]) for u in UOp.sink(*values).toposort() if u.op is Ops.INDEX]
    self.lane_bytes = {scan: _lane_bytes(graph, scan, reader) for scan in job.scans}

    # a chunk regroups steps, which a comparison could show
    self.may_chunk = all_int(self.scan.src[0].shape) and not graph.is_compared(self.scan)
    # the totals of chunks have no states to read, and a forward scan's short last chunk would end on stretches that replay nothing
    if job.replays is not None: self.may_chunk &= self.scan.arg.reverse and not _reads_known(self.scan, reader.but({}))

  @property
  def step_reduces(self) -> list[Reduce]:
    """Those that are stored at every step."""
    return [r for r in self.reduces if self.axis not in r.axes]

  @property
  def streams(self) -> list[int|None]:
    """The contiguous axes of the buffers that are as large as the states."""
    return [a.contiguous for a in self.accesses if a.axes >= {self.axis, *self.sizes}]

def _lane_bytes(graph:Graph, scan:UOp, reader:StepReader) -> int:
  """Of the largest leaves."""
  axes = leaf_axes(scan, graph.carried(scan), [reader.value(x) for x in scan.src])
  return sum(scan.src[i].element_size() for i in axes if axes[i] == max(axes.values(), key=len))

def _reads_known(scan:UOp, reader:StepReader) -> bool:
  for x in scan.src: reader.value(x)
  return bool(reader.held_values)
