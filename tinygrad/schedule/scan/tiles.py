# Spreads the lanes over tiles, and the tiles over workers. No loop has a remainder: a last tile overlaps its neighbour,
# and spare workers repeat the last task.
from tinygrad.helpers import ceildiv, prod, round_up
from tinygrad.schedule.scan.builder import Builder
from tinygrad.schedule.scan.gpu import grid_launch
from tinygrad.schedule.scan.lanes import Tiling
from tinygrad.schedule.scan.plan import SIMD_LANES, Plan
from tinygrad.uop.axis import put
from tinygrad.uop.ops import AxisType, UOp, sint, ssimplify, to_max_shape

def tile_lanes(k:Builder, shape:tuple[sint, ...], axis:int, plan:Plan) -> Tiling:
  lanes = put(shape, axis, ssimplify(ceildiv(shape[axis], plan.chunk)) if plan.chunk else 1)
  tile = _tile(to_max_shape(lanes[:axis+1]), plan.rows) + _tile(to_max_shape(lanes[axis+1:]), plan.width, SIMD_LANES)
  counts = tuple(ssimplify(ceildiv(n, size)) for n,size in zip(lanes, tile))
  workers = min(plan.workers, prod(to_max_shape(counts)))
  rounds = ssimplify(ceildiv(prod(counts), workers))
  launch = k.loops(workers, kind=AxisType.THREAD) + k.loops(rounds) if not plan.grid else grid_launch(k, rounds, workers)

  number = launch[0]
  for r in launch[1:]: number = number * r.src[0] + r
  task = number.minimum(prod(counts) - 1)
  corner = [(task // prod(counts[d+1:]) % counts[d] * tile[d]).minimum(lanes[d] - tile[d]).maximum(0) for d in range(len(shape))]
  return Tiling(lanes, tile, launch, tuple(map(_unsigned, corner)), owned=number < prod(counts))

def _tile(lanes:tuple[int, ...], budget:int, multiple:int=1) -> tuple[int, ...]:
  """Sizes that cover about `budget` lanes, innermost first, and divide each axis as evenly as they can."""
  if not lanes: return ()
  even = ceildiv(lanes[-1], ceildiv(lanes[-1], budget))
  size = min(lanes[-1], round_up(even, min(budget, multiple)))
  return (*_tile(lanes[:-1], max(1, budget // size)), size)

def _unsigned(index:UOp) -> UOp:
  """Changes nothing, but shows clang that the index needs no sign extension."""
  return index & (2**int(index.vmax).bit_length() - 1)
