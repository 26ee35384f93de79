# A task's program. Each statement is a group of stores, which is run on every cell of the task's tile that it depends on.
from __future__ import annotations
import functools
from typing import Iterable, NamedTuple, Sequence
from tinygrad.dtype import AddrSpace, DType, dtypes
from tinygrad.helpers import ceildiv, prod
from tinygrad.schedule.scan.builder import Builder, Index
from tinygrad.schedule.scan.gpu import only_if
from tinygrad.schedule.scan.readout.plan import ReadoutPlan
from tinygrad.schedule.scan.tiles import spread_tiles
from tinygrad.schedule.scan.turn import pinned
from tinygrad.uop.axis import put
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp, sint, ssimplify

class Repeat(NamedTuple):
  counter: UOp
  body: list[Statement]

Statement = UOp | Repeat

class Array(NamedTuple):
  """A value for each of some cells of a tile, in each of a few slots."""
  buffer: UOp
  cells: tuple[UOp, ...]

  def offset(self, slot:sint=0) -> UOp:
    index = UOp.const(0) + slot
    for c in self.cells: index = index * c.src[0] + c
    return index

  def at(self, slot:sint=0) -> UOp: return self.buffer.index(self.offset(slot))

class Tile:
  """
  A cell is a range that stands for a loop over the tile. The vector axis has two: `lane` within a SIMD register or a workgroup, which is
  the innermost, and one over those registers.
  """
  def __init__(self, k:Builder, shape:tuple[sint, ...], axis:int, plan:ReadoutPlan):
    self.k, self.plan = k, plan
    chunks = ssimplify(ceildiv(shape[axis], plan.launch.chunk)) if plan.launch.chunk else 1
    self.sizes = tuple(plan.tile.get(d, 1) for d in range(len(shape)))
    self.tiling = spread_tiles(k, put(shape, axis, chunks), self.sizes, plan.launch)
    self.items = k.loops(plan.vector_width, kind=AxisType.LOCAL) if plan.launch.grid else ()

    order = sorted(range(len(shape)), key=lambda d: d == plan.vector)  # of the axes, from the outermost loop
    counts = put(self.sizes, plan.vector, self.sizes[plan.vector] // plan.vector_width)
    self.outer = {d: k.loops(counts[d])[0].simplify() for d in order}
    self.lane, = k.loops(plan.vector_width)
    self.cells = tuple(c for c in (*self.outer.values(), self.lane) if c.op is Ops.RANGE)
    offsets = self.outer | {plan.vector: self.outer[plan.vector] * plan.vector_width + self.lane}
    self.at = tuple(corner + offsets[d] for d,corner in enumerate(self.tiling.corner))  # on the scan axis, the number of the chunk
    self.buffers: set[UOp] = set()

  def cells_of(self, u:UOp) -> tuple[UOp, ...]: return tuple(c for c in self.cells if c in u.ranges)

  def cells_along(self, axes:Iterable[int], *more:UOp) -> tuple[UOp, ...]: return self.cells_of(UOp.sink(*[self.at[d] for d in axes], *more))

  def array(self, cells:Iterable[UOp], dtype:DType, slots:int=1, space:AddrSpace=AddrSpace.REG) -> Array:
    # a work item's registers hold only its own lane
    cells = tuple(c for c in cells if not (c is self.lane and self.items and space is AddrSpace.REG))
    self.buffers.add(buffer:=self.k.scratch((slots * prod(int(c.vmax)+1 for c in cells),), dtype, space))
    return Array(buffer, cells)

  def number(self, d:int) -> UOp:
    """Of this tile along an axis."""
    return (self.tiling.corner[d] + (self.sizes[d] - 1)) // self.sizes[d]

  def owns(self, axes:Iterable[int]) -> UOp:
    """False at the cells that a last tile shares with its neighbour."""
    uneven = [d for d in axes if self.sizes[d] > 1 and self.tiling.lanes[d] % self.sizes[d]]
    return UOp.const(True).uprod([self.at[d] >= self.number(d) * self.sizes[d] for d in uneven])

  def once(self, store:UOp, owned:UOp) -> UOp:
    """On a GPU, a store that only repeats another one is skipped."""
    return only_if(self.tiling.owned & owned, store) if self.plan.launch.once else store

  def spread(self, store:UOp, cells:Sequence[UOp]) -> Statement:
    """Shares out the `cells` of a store among the work items, with the last of them running along the items."""
    sizes = [int(c.vmax) + 1 for c in cells]
    turn, = self.k.loops(ceildiv(prod(sizes), self.plan.vector_width))
    number = turn * self.plan.vector_width + self.lane
    digits = {c: number // prod(sizes[i+1:]) % sizes[i] for i,c in enumerate(cells)}
    return Repeat(turn, [only_if(number < prod(sizes), store.substitute(digits, walk=True))])

  def emit(self, program:list[Statement]) -> UOp: return self._sequence(program, (*self.tiling.launch, *self.items))

  def _sequence(self, program:list[Statement], inside:Index, before:tuple[UOp, ...]=()) -> UOp:
    """Puts each statement in loops of its own, after the one before it."""
    for s in program:
      before = (self._sequence(s.body, (*inside, s.counter), before).end(s.counter) if isinstance(s, Repeat) else self._loops(s, inside, before),)
    return UOp.group(*before)

  def _loops(self, statement:UOp, inside:Index, before:tuple[UOp, ...]) -> UOp:
    if not self.items: statement = without_branches(self.k, statement)
    items = dict(zip([self.lane], self.items))
    cells = [c for c in self.cells_of(statement) if c not in items]
    loops = tuple(self.k.loops(c.src[0], kind=AxisType.SIMD if c is self.lane else AxisType.LOOP)[0] for c in cells)
    # an access to local memory gets a barrier, which has to stay outside the loops
    arrays = {b: b.after(*inside, *before, *(loops if b.addrspace is AddrSpace.REG else ())) for b in self.buffers}
    # the statement may touch no array, and the next one still has to wait for those before it
    return UOp.group(*before, statement.substitute(items | dict(zip(cells, loops)) | arrays, walk=True)).end(*loops)

def without_branches(k:Builder, statement:UOp) -> UOp:
  """C evaluates only one side of a select. A load on that side would keep the loop from being vectorized."""
  @functools.cache
  def rebuilt(u:UOp) -> UOp:
    srcs = tuple(map(rebuilt, u.src))
    if u.op is Ops.WHERE and u.dtype not in dtypes.weaks and u.src[0].op is not Ops.CONST: srcs = (srcs[0], *[held(s) for s in srcs[1:]])
    return u.replace(src=srcs)
  @functools.cache
  def held(u:UOp) -> UOp: return pinned(k, u, GroupOp.Elementwise-{Ops.WHERE}|{Ops.INDEX}) if u.dtype not in dtypes.weaks else u
  return rebuilt(statement)
