# Spreads lanes over tiles, and the tiles over workers as their tasks. All tiles have one size: a last one overlaps its neighbour,
# and spare workers repeat the last task.
from typing import NamedTuple
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import ceildiv, prod, round_up
from tinygrad.schedule.kernel.builder import Builder, Index, new_buffer
from tinygrad.schedule.kernel.machine import LINE_FLOATS, MAX_GRID
from tinygrad.uop.axis import cut
from tinygrad.uop.ops import AxisType, Ops, UOp, sint, ssimplify, to_max_shape

class Workers(NamedTuple):
  width: int = 1   # threads, or the tasks of a workgroup
  team: int = 1    # work items that share a task
  stride: int = 1  # between those. the items in between have the neighbouring tasks

class Launch(NamedTuple):
  loops: Index
  task: UOp    # its number
  member: UOp  # of the team

class Tiling(NamedTuple):
  lanes: tuple[sint, ...]  # along each axis
  tile: tuple[int, ...]
  launch: Launch
  corner: Index            # the first lane of this task
  owned: UOp               # false in a task that only repeats another one

def spread_tiles(k:Builder, lanes:tuple[sint, ...], tile:tuple[int, ...], workers:Workers) -> Tiling:
  counts = tuple(ssimplify(ceildiv(n, size)) for n,size in zip(lanes, tile))
  workers = workers._replace(width=min(workers.width, prod(to_max_shape(counts))))
  rounds = ssimplify(ceildiv(prod(counts), workers.width))
  launch = _grid_launch(k, rounds, workers) if k.machine.has_grid else thread_launch(k, rounds, workers.width)
  task = launch.task.minimum(prod(counts) - 1)
  corner = [(task // prod(counts[d+1:]) % counts[d] * tile[d]).minimum(lanes[d] - tile[d]).maximum(0) for d in range(len(lanes))]
  return Tiling(lanes, tile, launch, tuple(map(_unsigned, corner)), owned=launch.task < prod(counts))

def thread_launch(k:Builder, rounds:sint, threads:int) -> Launch:
  thread, number = loops = k.loops(threads, kind=AxisType.THREAD) + k.loops(rounds)
  return Launch(loops, thread * rounds + number, UOp.const(0))

def _grid_launch(k:Builder, groups:sint, workers:Workers) -> Launch:
  """Rows of workgroups, which round `groups` up. Left to itself, a grid fits only a count with the right factors."""
  rows = ceildiv(to_max_shape((groups,))[0], MAX_GRID)
  row, column = k.loops(rows, columns:=ssimplify(ceildiv(groups, rows)), kind=AxisType.GLOBAL)
  tasks, team, stride = round_up(workers.width, workers.stride), workers.team, workers.stride
  item, = k.loops(tasks * team, kind=AxisType.LOCAL)
  task = (row * columns + column) * tasks + item // (team * stride) * stride + item % stride
  return Launch((row, column, item), task, (item // stride % team).simplify())

def _unsigned(index:UOp) -> UOp:
  """Changes nothing, but shows clang that the index needs no sign extension."""
  return index & (2**int(index.vmax).bit_length() - 1)

def spilled(k:Builder, done:UOp, room:int, thread:UOp) -> UOp:
  """Moves the arrays beyond `room` bytes into a buffer, with a part for each thread or work item. The smallest stay."""
  offsets: dict[UOp, int] = {}
  sizes: dict[DType, int] = {}
  for array in sorted((u for u in done.toposort() if u.op is Ops.BUFFER and u.addrspace is AddrSpace.REG), key=UOp.nbytes):
    room -= array.nbytes()
    if room >= 0 or array.max_numel() == 1: continue
    offsets[array] = sizes.get(array.dtype, 0)
    sizes[array.dtype] = offsets[array] + round_up(array.max_numel(), LINE_FLOATS)

  buffers = {dtype: new_buffer(UOp.const(0, dtype), ((int(thread.vmax) + 1) * size,), k.machine.device).base for dtype,size in sizes.items()}
  starts = {array: k.element(buffers[array.dtype], (thread * sizes[array.dtype] + offset,)) for array,offset in offsets.items()}
  return done.substitute({array: cut(start.src[0], 0, start.src[1], array.max_numel()) for array,start in starts.items()}, walk=True)
