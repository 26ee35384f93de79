# A lane is one line of elements along the axis, or one chunk of such a line. A task scans a tile of lanes.
from typing import NamedTuple
from tinygrad.schedule.scan.builder import Builder, Index
from tinygrad.uop.ops import AxisType, UOp, sint, smin

class Lane(NamedTuple):
  loops: Index   # over the tile
  at: Index      # into the scan's tensors. on the scan axis, the number of the chunk
  after: Index   # what its registers wait for

  def cell(self, registers:UOp) -> UOp: return registers.after(*self.after, *self.loops).index(*self.loops)

class Launch(NamedTuple):
  loops: Index
  task: UOp  # its number

class Tiling(NamedTuple):
  lanes: tuple[sint, ...]  # along each axis
  tile: tuple[int, ...]
  launch: Index            # over the tasks
  corner: Index            # the first lane of this task
  owned: UOp               # false in a task that only repeats another one
  vectorize: bool = False  # the innermost loop over a tile runs across SIMD registers

  def each_lane(self, k:Builder, *after:UOp) -> Lane:
    innermost = max((d for d,size in enumerate(self.tile) if size > 1), default=None) if self.vectorize else None
    kinds = [AxisType.SIMD if d == innermost else AxisType.LOOP for d in range(len(self.tile))]
    loops = tuple(k.loops(smin(n, size), kind=kind)[0] for n,size,kind in zip(self.lanes, self.tile, kinds))
    return Lane(loops, tuple(map(UOp.add, self.corner, loops)), after)
