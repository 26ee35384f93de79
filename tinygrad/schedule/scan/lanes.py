# A lane is one line of elements along the axis, or one chunk of such a line. A task scans a tile of lanes.
from typing import NamedTuple
from tinygrad.schedule.scan.builder import Builder, Index
from tinygrad.uop.ops import UOp, sint, smin

class Lane(NamedTuple):
  loops: Index   # over the tile
  at: Index      # into the scan's tensors. on the scan axis, the number of the chunk
  after: Index   # what its registers wait for

  def cell(self, registers:UOp) -> UOp: return registers.after(*self.after, *self.loops).index(*self.loops)

class Tiling(NamedTuple):
  lanes: tuple[sint, ...]  # along each axis
  tile: tuple[int, ...]
  launch: Index            # over the tasks
  corner: Index            # the first lane of this task
  owned: UOp               # false in a task that only repeats another one

  def each_lane(self, k:Builder, *after:UOp) -> Lane:
    loops = k.loops(*map(smin, self.lanes, self.tile))
    return Lane(loops, tuple(map(UOp.add, self.corner, loops)), after)
