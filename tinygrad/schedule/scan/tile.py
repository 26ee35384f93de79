# A lane is one line of elements along the axis, or one chunk of such a line. A task scans a tile of lanes.
from typing import NamedTuple
from tinygrad.helpers import ceildiv, prod, round_up
from tinygrad.schedule.kernel.builder import Builder, Index
from tinygrad.schedule.kernel.machine import VECTOR_FLOATS
from tinygrad.schedule.kernel.tasks import Workers, spread_tiles
from tinygrad.schedule.scan.plan import ScanSchedule, Vectors
from tinygrad.uop.axis import put
from tinygrad.uop.ops import AxisType, Ops, UOp, sint, smin, ssimplify, to_max_shape

class Lane(NamedTuple):
  loops: Index   # over the tile
  at: Index      # into the scan's tensors. on the scan axis, the number of the chunk
  after: Index   # what its registers wait for

  def cell(self, registers:UOp) -> UOp: return registers.after(*self.after, *self.loops).index(*self.loops)

class LaneTile:
  def __init__(self, k:Builder, shape:tuple[sint, ...], axis:int, schedule:ScanSchedule):
    lanes = put(shape, axis, ssimplify(ceildiv(shape[axis], schedule.chunk)) if schedule.chunk else 1)
    self.k, self.axis, self.vectorize = k, axis, schedule.vectors is Vectors.LANES
    self.shape = _sizes(to_max_shape(lanes[:axis+1]), schedule.rows) + _sizes(to_max_shape(lanes[axis+1:]), schedule.width, VECTOR_FLOATS)
    # the items of a workgroup are in the order of memory: lanes before the axis, steps, lanes after it
    workers = Workers(schedule.workers, schedule.turn // schedule.run, schedule.group) if schedule.group else Workers(schedule.workers)
    self.tiling = spread_tiles(k, lanes, self.shape, workers)

  def each_lane(self, *after:UOp) -> Lane:
    innermost = max((d for d,size in enumerate(self.shape) if size > 1), default=None) if self.vectorize else None
    kinds = [AxisType.SIMD if d == innermost else AxisType.LOOP for d in range(len(self.shape))]
    loops = tuple(self.k.loops(smin(n, size), kind=kind)[0] for n,size,kind in zip(self.tiling.lanes, self.shape, kinds))
    return Lane(loops, tuple(map(UOp.add, self.tiling.corner, loops)), after)

  def end(self, lane:Lane, stores:list[UOp]) -> UOp: return UOp.group(*stores).end(*lane.loops)

def _sizes(lanes:tuple[int, ...], budget:int, multiple:int=1) -> tuple[int, ...]:
  """Sizes that cover about `budget` lanes, innermost first, and divide each axis as evenly as they can."""
  if not lanes: return ()
  size = min(lanes[-1], round_up(ceildiv(lanes[-1], ceildiv(lanes[-1], max(1, budget))), min(budget, multiple)))
  return (*_sizes(lanes[:-1], max(1, budget // size)), size)

class StridedTile(LaneTile):
  """
  Lanes that are far apart in memory can still share SIMD registers. Plain loops copy their elements into arrays and back out, and the
  turn runs on those, in one loop over the whole tile. Left to itself, a compiler would keep it scalar, or use gathers, which are slower still.
  """
  def __init__(self, k:Builder, shape:tuple[sint, ...], axis:int, schedule:ScanSchedule):
    super().__init__(k, shape, axis, schedule)
    self.inner = prod(self.tiling.tile[axis+1:])
    self.shape = (VECTOR_FLOATS * self.inner,)

  def each_lane(self, *after:UOp) -> Lane:
    """The last row is repeated to fill the registers."""
    (cell,), tile = self.k.loops(*self.shape, kind=AxisType.SIMD), self.tiling.tile
    number = (cell // self.inner).minimum(prod(tile) // self.inner - 1) * self.inner + cell % self.inner
    within = [number // prod(tile[d+1:]) % size for d,size in enumerate(tile)]
    return Lane((cell,), tuple(map(UOp.add, self.tiling.corner, within)), after)

  def end(self, lane:Lane, stores:list[UOp]) -> UOp: return through_arrays(self.k, lane, stores)

def through_arrays(k:Builder, lane:Lane, stores:list[UOp]) -> UOp:
  """Ends the one loop of `lane` around `stores`."""
  cell, = lane.loops
  reads = list(filter(_is_element, UOp.sink(*[store.src[1] for store in stores]).toposort(lambda u: u not in lane.after)))
  writes = [store.src[0] for store in stores if _is_element(store.src[0])]
  arrays = {u: k.scratch((int(cell.vmax) + 1,), u.dtype).after(*lane.after) for u in reads + writes}

  loops, flat = _plain_loops(k, cell)
  loaded = [UOp.group(*[arrays[u].index(flat).store(u.substitute({cell: flat})) for u in reads]).end(*loops)] if reads else []
  turn = UOp.group(*stores).substitute({u: array.after(*loaded).index(cell) for u,array in arrays.items()}, walk=True).end(cell)
  loops, flat = _plain_loops(k, cell)
  return UOp.group(*[u.substitute({cell: flat}).store(arrays[u].after(turn).index(flat)) for u in writes]).end(*loops) if writes else turn

def _is_element(u:UOp) -> bool: return u.op is Ops.INDEX and u.src[0].op is Ops.PARAM

def _plain_loops(k:Builder, cell:UOp) -> tuple[Index, UOp]:
  """Short enough to be unrolled."""
  row, column = loops = k.loops(VECTOR_FLOATS, inner:=(int(cell.vmax) + 1) // VECTOR_FLOATS)
  return loops, row * inner + column
