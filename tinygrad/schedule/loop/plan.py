# Picks a loop's schedule. None of it changes a result, beyond the rounding of a reduce.
from typing import Callable, Iterator, NamedTuple
from tinygrad.helpers import ceildiv, prod, round_up
from tinygrad.schedule.kernel.fragments import Fragments
from tinygrad.schedule.kernel.machine import FULL_ITEMS, LINE_FLOATS, TASKS_PER_GROUP, VECTOR_FLOATS, WARP, Machine
from tinygrad.schedule.kernel.tasks import Workers
from tinygrad.schedule.loop.cost import Tile, Work
from tinygrad.schedule.loop.values import OWN_STATEMENT
from tinygrad.uop.axis import put
from tinygrad.uop.lanes import Lanes, is_reduced, same_size
from tinygrad.uop.loop import Loop, Role
from tinygrad.uop.ops import GroupOp, Ops, UOp, resolve

class LoopSchedule(NamedTuple):
  lanes: Lanes
  tile: tuple[int, ...]    # the lanes of a task along each batch axis. an output that is reduced over one is split among its tiles
  workers: Workers
  vector: int|None = None  # the batch axis that is innermost in every array. otherwise arrays are laid out as their values are
  has_room: bool = True    # in a team's local memory, for split reduces and for prefetched inputs
  fragments: Fragments|None = None  # of the arrays that a team keeps in registers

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
  if not work.machine.is_gpu: return _cpu_schedule(work, loop.interval)
  schedule = _gpu_schedule(work)
  if schedule.workers.team == 1 and not _repeats_most_ops(work, schedule.tile): return schedule
  return _fragment_schedule(work) or schedule

def with_fallbacks(loop:Loop, schedule:LoopSchedule) -> Iterator[LoopSchedule]:
  """The planner sees neither a statement that needs another item's fragment, nor the arrays of inner loops."""
  yield schedule
  if schedule.fragments: yield from with_fallbacks(loop, _gpu_schedule(Work(loop)))
  elif schedule.workers.team > 1: yield schedule._replace(tile=(1,) * len(schedule.tile), has_room=False)

def cpu_time(loop:Loop) -> float: return _fastest(Work(loop), loop.interval).time

# ***** checkpoints *****

INTERVALS = (16, 32)
SHORTEST_REPLAYED = 64
HEAVY_CHECKPOINTS = 1 / 4  # of the bytes that a loop has to move

def is_worth_replaying(loop:Loop) -> bool:
  """A history is stored if it is short, or no larger than all else that the steps read and write. A table's is only its writes."""
  if any(c.role is Role.REPLAYED for c in loop.tables): return False
  is_large = sum(c.param.max_numel() for c in loop.replayed) > sum(x.max_numel() for x in loop.streams)
  return is_large and loop.most_steps >= SHORTEST_REPLAYED

def checkpoint_interval(loop:Loop) -> int:
  """For a loop that replays another. Each task holds a stretch, so those stay short beside the length, and are about equal."""
  length = loop.most_steps
  short, long = (ceildiv(length, ceildiv(length, most)) for most in INTERVALS)
  intervals = [short, long] if INTERVALS[-1]**2 <= length else [short]
  if not fits_a_kernel(loop): return intervals[-1]
  if not (work:=Work(loop)).machine.is_gpu: return min(intervals, key=lambda interval: _fastest(work, interval).time)
  # a GPU holds stretches only for the items that are running
  is_heavy = work.checkpoint_bytes(work.sizes) / short > HEAVY_CHECKPOINTS * work.stream_bytes(work.sizes)
  return long if is_heavy and length > SHORTEST_REPLAYED else short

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
FRAGMENT_BYTES = 256     # of an item's registers, which leaves as many again for the rest of a step
PARTIAL_BYTES = 2**11    # of the arrays that a team splits its reduces in
FEWEST_CELLS, MOST_CELLS = 4, 8  # of an item, that make up for the barriers of a step
SMALL_SHARE = 1 / 8      # of the bytes that a loop has to move
FEWEST_GROUPS = 128      # about one for each core
BARRIER_OPS = 64         # on one work item, that take as long as a statement does on a team
MOST_SERIAL_OPS = 2**12  # of a step on one work item, that take about as long as launching its kernels

def _gpu_schedule(work:Work) -> LoopSchedule:
  single, tile = (1,) * len(work.sizes), _unsplit(work)
  def fits_an_item(tile:Tile) -> bool: return work.state_bytes(tile) <= ITEM_BYTES
  # neighbouring items are neighbours along the last batch axis. if that is reduced, they must not each walk a long row of memory
  strides = len(tile) - 1 in work.reduced and (not fits_an_item(tile) or bool(work.full_streams))
  if not work.machine.has_grid or (work.widest(single) < WARP and fits_an_item(single) and not strides and not _leaves_items_idle(work)):
    return LoopSchedule(work.lanes, _fitted(work, fits_an_item), Workers(TASKS_PER_GROUP))
  if _spills_its_tables(work): return LoopSchedule(work.lanes, single, Workers(TASKS_PER_GROUP))
  def fits_a_team(tile:Tile) -> bool: return work.array_bytes(tile) + PARTIAL_BYTES <= work.machine.local_bytes
  tile = _grown(work, _fitted(work, fits_a_team), fits_a_team)
  return LoopSchedule(work.lanes, tile, Workers(team=min(LARGEST_TEAM, round_up(work.widest(tile), WARP))))

def _unsplit(work:Work) -> Tile:
  """One lane, but all of those that an output is reduced over at each step: each split stores that output once more."""
  return tuple(size if b in work.reduced else 1 for b,size in enumerate(work.whole))

def _fitted(work:Work, fits:Callable[[Tile], bool]) -> Tile:
  tile = _unsplit(work)
  while not fits(tile) and prod(tile) > 1: tile = _half_of(tile)
  return tile

def _half_of(tile:Tile) -> Tile: return put(tile, tile.index(max(tile)), ceildiv(max(tile), 2))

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

# ***** on a GPU, with the state in fragments *****

def _repeats_most_ops(work:Work, tile:Tile) -> bool:
  """As items do that each take the exp of a gate which many lanes share."""
  return work.tasks(tile) * work.step_ops(tile) > 2 * work.step_ops(work.sizes)

def _fragment_schedule(work:Work) -> LoopSchedule|None:
  """For a large state that each op goes through once. A matmul with it, a lookup or an inner loop would need the cells of other items."""
  if not work.machine.has_grid or any(u.op in OWN_STATEMENT for u in work.loop.varying): return None
  def is_small_or_fits(tile:Tile) -> bool: return work.widest(tile) < FEWEST_CELLS * LARGEST_TEAM or _fits_registers(work, tile)
  fitted = _fitted(work, lambda tile: is_small_or_fits(tile) and not _is_needlessly_large(work, tile))
  tile = _grown(work, fitted, is_small_or_fits)
  cells = prod(shape:=work.state_shape(tile))
  if cells < FEWEST_CELLS * LARGEST_TEAM or any(x.cells(tile) > cells for x in work.op_costs) or not _fits_registers(work, tile): return None
  return LoopSchedule(work.lanes, tile, Workers(team=LARGEST_TEAM), fragments=Fragments.of(shape, LARGEST_TEAM))

def _fits_registers(work:Work, tile:Tile) -> bool:
  if (fragments:=Fragments.of(work.state_shape(tile), LARGEST_TEAM)) is None: return False
  need = work.fragment_bytes(tile, fragments)
  stack = need.history * (INTERVALS[-1] + 1)
  return need.registers <= FRAGMENT_BYTES and stack + ITEM_BYTES <= ITEM_ROOM and need.local <= work.machine.local_bytes

def _is_needlessly_large(work:Work, tile:Tile) -> bool:
  """Its halves would store few partial results. A replay is most of a gradient's work, so that fills the cores whatever it stores."""
  if prod(tile) == 1 or work.widest(tile) <= MOST_CELLS * LARGEST_TEAM or not _fits_registers(work, half:=_half_of(tile)): return False
  if work.history and work.tasks(tile) < FEWEST_GROUPS: return True
  return work.partial_bytes(half) <= SMALL_SHARE * work.stream_bytes(half)
