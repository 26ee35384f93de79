# Spreads the lanes over tiles, and the tiles over workers. No loop has a remainder: a last tile overlaps its neighbour,
# and spare workers repeat the last task.
from tinygrad.helpers import ceildiv, prod, round_up
from tinygrad.schedule.scan.builder import Builder
from tinygrad.schedule.scan.gpu import grid_launch
from tinygrad.schedule.scan.lanes import Launch, Tiling
from tinygrad.schedule.scan.plan import SIMD_LANES, Plan, even_size
from tinygrad.uop.axis import put
from tinygrad.uop.ops import AxisType, UOp, sint, ssimplify, to_max_shape

def tile_lanes(k:Builder, shape:tuple[sint, ...], axis:int, plan:Plan) -> Tiling:
  lanes = put(shape, axis, ssimplify(ceildiv(shape[axis], plan.chunk)) if plan.chunk else 1)
  tile = _tile(to_max_shape(lanes[:axis+1]), plan.rows) + _tile(to_max_shape(lanes[axis+1:]), plan.width, SIMD_LANES)
  return spread_tiles(k, lanes, tile, plan)._replace(vectorize=plan.vectorize)

def spread_tiles(k:Builder, lanes:tuple[sint, ...], tile:tuple[int, ...], plan:Plan) -> Tiling:
  counts = tuple(ssimplify(ceildiv(n, size)) for n,size in zip(lanes, tile))
  workers = min(plan.workers, prod(to_max_shape(counts)))
  rounds = ssimplify(ceildiv(prod(counts), workers))
  launch = grid_launch(k, rounds, workers, plan) if plan.grid else thread_launch(k, rounds, workers)
  task = launch.task.minimum(prod(counts) - 1)
  corner = [(task // prod(counts[d+1:]) % counts[d] * tile[d]).minimum(lanes[d] - tile[d]).maximum(0) for d in range(len(lanes))]
  return Tiling(lanes, tile, launch.loops, tuple(map(_unsigned, corner)), owned=launch.task < prod(counts))

def thread_launch(k:Builder, rounds:sint, workers:int) -> Launch:
  thread, number = loops = k.loops(workers, kind=AxisType.THREAD) + k.loops(rounds)
  return Launch(loops, thread * rounds + number)

def _tile(lanes:tuple[int, ...], budget:int, multiple:int=1) -> tuple[int, ...]:
  """Sizes that cover about `budget` lanes, innermost first, and divide each axis as evenly as they can."""
  if not lanes: return ()
  size = min(lanes[-1], round_up(even_size(lanes[-1], budget), min(budget, multiple)))
  return (*_tile(lanes[:-1], max(1, budget // size)), size)

def _unsigned(index:UOp) -> UOp:
  """Changes nothing, but shows clang that the index needs no sign extension."""
  return index & (2**int(index.vmax).bit_length() - 1)
