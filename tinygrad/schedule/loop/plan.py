# Picks a loop's schedule. None of it changes a result, beyond the rounding of a reduce.
from typing import Callable, NamedTuple
from tinygrad.helpers import ceildiv, round_up
from tinygrad.schedule.kernel.machine import FULL_ITEMS, LINE_FLOATS, TASKS_PER_GROUP, VECTOR_FLOATS, WARP, Machine
from tinygrad.schedule.kernel.tasks import Workers
from tinygrad.schedule.loop.cost import Tile, Work
from tinygrad.uop.axis import put
from tinygrad.uop.lanes import Lanes, is_reduced, same_size
from tinygrad.uop.loop import Loop, Role
from tinygrad.uop.ops import GroupOp, Ops, UOp, resolve

class LoopSchedule(NamedTuple):
  lanes: Lanes
  tile: tuple[int, ...]    # the lanes of a task along each batch axis. an output that is reduced over one is split among its tiles
  workers: Workers
  vector: int|None = None  # the batch axis that is innermost in every array. otherwise arrays are laid out as their values are
  splits_reduces: bool = True  # among the spare items of a team, which takes more local memory

  def split_axes(self, output:int) -> list[int]:
    return [b for b,axis in enumerate(self.lanes.outputs[output]) if is_reduced(axis) and resolve(self.tile[b] != self.lanes.sizes[b])]

  def splits(self, output:int) -> bool: return bool(self.split_axes(output))

KERNEL_OPS = GroupOp.Elementwise | GroupOp.Movement | {Ops.PARAM, Ops.REDUCE, Ops.STACK, Ops.DETACH, Ops.GATHER, Ops.SCATTER, Ops.GETTUPLE}

def fits_a_kernel(loop:Loop) -> bool:
  def fits(u:UOp) -> bool:
    if u.op is Ops.LOOP: return fits_a_kernel(inner:=u.arg.open(u.src)) and not same_size(inner.length, 0)
    return u.op in KERNEL_OPS and 0 not in u.shape and (u.op is not Ops.BITCAST or u.shape == u.src[0].shape)
  if loop.limit is not None and loop.device is not None and not Machine(loop.device).has_while: return False
  return all(map(fits, loop.varying)) and all(0 not in y.shape for y in loop.values)

def choose(loop:Loop) -> LoopSchedule:
  work = Work(loop)
  return _gpu_schedule(work) if work.machine.is_gpu else _cpu_schedule(work, loop.interval)

def with_fallback(schedule:LoopSchedule) -> list[LoopSchedule]:
  """The planner does not count the arrays of inner loops, so a team may have to make do with the least local memory."""
  return [schedule, schedule._replace(tile=(1,) * len(schedule.tile), splits_reduces=False)] if schedule.workers.team > 1 else [schedule]

def cpu_time(loop:Loop) -> float: return _fastest(Work(loop), loop.interval).time

# ***** checkpoints *****

INTERVALS = (16, 32)
SHORTEST_REPLAYED = 64

def is_worth_replaying(loop:Loop) -> bool:
  """A history is stored if it is short, or no larger than all else that the steps read and write. A table's is only its writes."""
  if any(c.role is Role.REPLAYED for c in loop.tables): return False
  is_large = sum(c.param.max_numel() for c in loop.replayed) > sum(x.max_numel() for x in loop.streams)
  return is_large and loop.most_steps >= SHORTEST_REPLAYED

def checkpoint_interval(loop:Loop) -> int:
  """For a loop that replays another. Each task holds a stretch, so those stay short beside the length, and are about equal."""
  length = loop.most_steps
  intervals = [ceildiv(length, ceildiv(length, most)) for most in INTERVALS if most == INTERVALS[0] or most**2 <= length]
  if not fits_a_kernel(loop): return intervals[-1]
  if (work:=Work(loop)).machine.is_gpu: return intervals[0]
  return min(intervals, key=lambda interval: _fastest(work, interval).time)

# ***** on a CPU *****

OPS_PER_ELEMENT = 8  # that take as long as an element of a pointwise scan

class _Candidate(NamedTuple):
  time: float
  tile: Tile
  vector: int|None

def _threads(work:Work) -> int: return work.machine.threads(work.ops // OPS_PER_ELEMENT)

def _fastest(work:Work, interval:int) -> _Candidate:
  """For each vector axis, halves the tile along the axis where that costs least, down to one lane. Returns the best on the way."""
  threads, tried = _threads(work), list[_Candidate]()
  for vector in _vector_axes(work):
    tiles, innermost = [work.whole], work.innermost if vector is None else vector
    while tiles:
      tried.append(best:=min(_Candidate(work.cpu_time(tile, vector, interval, threads), tile, vector) for tile in tiles))
      tiles = [put(best.tile, b, half) for b,size in enumerate(best.tile) if (half:=_halved(size, b == innermost)) < size]
  return min(tried, key=lambda candidate: candidate.time)

def _cpu_schedule(work:Work, interval:int) -> LoopSchedule:
  _, tile, vector = _fastest(work, interval)
  # a value that is used both along an axis and across it is computed twice, so an axis that is not split is left out
  axes = [b for b,size in enumerate(work.sizes) if tile[b] < size or b == vector]
  return LoopSchedule(work.lanes.only(axes), tuple(tile[b] for b in axes), Workers(_threads(work)), None if vector is None else axes.index(vector))

def _vector_axes(work:Work) -> list[int|None]:
  fixed = [b for b,size in enumerate(work.lanes.sizes) if isinstance(size, int)] if work.machine.has_vectors else []
  # with its innermost axis among them, the state's own layout is one of those
  return [*fixed] if work.innermost in fixed else [None, *fixed]

def _halved(size:int, in_vectors:bool) -> int:
  multiple = 1 if not in_vectors else LINE_FLOATS if size > 2 * LINE_FLOATS else VECTOR_FLOATS
  return round_up(ceildiv(size, 2), multiple)

# ***** on a GPU *****

ITEM_BYTES = 1024  # of arrays, that stay in registers
ITEM_ROOM = 2**13  # the most that WGSL takes. arrays beyond it go to a buffer
LARGEST_TEAM = 256
PARTIAL_BYTES = 2**11    # of the arrays that a team splits its reduces in
FEWEST_CELLS, MOST_CELLS = 4, 8  # of an item, that make up for the barriers of a step
FEWEST_GROUPS = 128      # about one for each core
BARRIER_OPS = 64         # on one work item, that take as long as a statement does on a team
MOST_SERIAL_OPS = 2**12  # of a step on one work item, that take about as long as launching its kernels

def _gpu_schedule(work:Work) -> LoopSchedule:
  """A task takes one lane, but as many as fit of those that an output is reduced over at each step: each split stores that output once more."""
  single = (1,) * len(work.sizes)
  tile = tuple(size if b in work.reduced else 1 for b,size in enumerate(work.whole))
  def fitted(fits:Callable[[Tile], bool], tile:Tile=tile) -> Tile:
    while not fits(tile) and tile != single: tile = put(tile, tile.index(max(tile)), ceildiv(max(tile), 2))
    return tile
  def fits_an_item(tile:Tile) -> bool: return work.state_bytes(tile) <= ITEM_BYTES
  # neighbouring items are neighbours along the last batch axis. if that is reduced, they must not each walk a long row of memory
  strides = len(tile) - 1 in work.reduced and (not fits_an_item(tile) or bool(work.full_streams))
  if not work.machine.has_grid or (work.widest(single) < WARP and fits_an_item(single) and not strides and not _leaves_items_idle(work)):
    return LoopSchedule(work.lanes, fitted(fits_an_item), Workers(TASKS_PER_GROUP))
  if _spills_its_tables(work): return LoopSchedule(work.lanes, single, Workers(TASKS_PER_GROUP))
  def fits_a_team(tile:Tile) -> bool: return work.array_bytes(tile) + PARTIAL_BYTES <= work.machine.local_bytes
  tile = _grown(work, fitted(fits_a_team), fits_a_team)
  return LoopSchedule(work.lanes, tile, Workers(team=min(LARGEST_TEAM, round_up(work.widest(tile), WARP))))

def _leaves_items_idle(work:Work) -> bool:
  """With an item for each lane, though the step has enough work to share out."""
  single, statements = (1,) * len(work.sizes), len(work.state + work.arrays)
  return work.tasks(single) < FULL_ITEMS and work.widest(single) > 1 and work.step_ops(single) >= BARRIER_OPS * statements

def _grown(work:Work, tile:Tile, fits:Callable[[Tile], bool]) -> Tile:
  for b in reversed(range(len(tile))):
    while tile[b] < work.whole[b] and fits(more:=put(tile, b, min(2 * tile[b], work.whole[b]))) and _pays(work, b, tile, more): tile = more
  return tile

def _pays(work:Work, b:int, tile:Tile, more:Tile) -> bool:
  """More lanes fill a warp, or share what a task makes of an input. Beyond that they share loads, if there are tasks to spare."""
  shares_inputs, shares_weights = (any(not x.has(b) for x in read) for read in (work.inputs, work.weights))
  if work.widest(more) <= WARP or (shares_inputs and work.widest(tile) < FEWEST_CELLS * LARGEST_TEAM): return True
  return (shares_inputs or shares_weights) and work.widest(more) <= MOST_CELLS * LARGEST_TEAM and work.tasks(more) >= FEWEST_GROUPS

def _spills_its_tables(work:Work) -> bool:
  """A short step on a table that overflows local memory runs on one item, with that table in a buffer."""
  single = (1,) * len(work.sizes)
  return bool(work.loop.tables) and work.array_bytes(single) > work.machine.local_bytes and work.step_ops(single) <= MOST_SERIAL_OPS

def overflows_a_team(loop:Loop) -> bool: return (work:=Work(loop)).array_bytes((1,) * len(work.sizes)) > work.machine.local_bytes

def gpu_load(loop:Loop) -> tuple[int, int]:
  """The work items, and about the bytes of a task's arrays."""
  schedule = _gpu_schedule(work:=Work(loop))
  return work.tasks(schedule.tile) * schedule.workers.team, work.array_bytes(schedule.tile)
