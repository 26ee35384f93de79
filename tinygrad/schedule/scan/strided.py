# Lanes that are far apart in memory can still share SIMD registers. Plain loops copy their elements into arrays and back out, and the
# turn runs on those. Left to itself, a compiler would keep the turn scalar, or use gathers, which are slower still.
from tinygrad.helpers import prod
from tinygrad.schedule.scan.builder import Builder, Index
from tinygrad.schedule.scan.lanes import Lane, Tiling
from tinygrad.schedule.scan.plan import SIMD_LANES
from tinygrad.uop.ops import AxisType, Ops, UOp

class StridedTiling:
  """Stands for a Tiling, with one loop over the whole tile. Its last row is repeated to fill the registers."""
  def __init__(self, of:Tiling, axis:int):
    self.lanes, self.launch, self.corner, self.owned = of.lanes, of.launch, of.corner, of.owned
    self.real_tile, self.inner = of.tile, prod(of.tile[axis+1:])
    self.tile = (SIMD_LANES * self.inner,)

  def each_lane(self, k:Builder, *after:UOp) -> Lane:
    cell, = k.loops(*self.tile, kind=AxisType.SIMD)
    number = (cell // self.inner).minimum(prod(self.real_tile) // self.inner - 1) * self.inner + cell % self.inner
    within = [number // prod(self.real_tile[d+1:]) % size for d,size in enumerate(self.real_tile)]
    return Lane((cell,), tuple(map(UOp.add, self.corner, within)), after)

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
  row, column = loops = k.loops(SIMD_LANES, inner:=(int(cell.vmax) + 1) // SIMD_LANES)
  return loops, row * inner + column
