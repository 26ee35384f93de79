# Every choice of a lowering and of a size for a pointwise scan. None of them changes a result, beyond rounding.
import math
from enum import Enum, auto
from typing import NamedTuple
from tinygrad.helpers import all_int, ceildiv, prod, round_up
from tinygrad.schedule.kernel.machine import FULL_GROUPS, FULL_ITEMS, INT_DIVISIONS, LAUNCH_WORK, LINE_FLOATS, TASKS_PER_GROUP, VECTOR_FLOATS, WARP
from tinygrad.schedule.kernel.machine import Machine, is_costly
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import is_const

# ***** scans with no kernel of their own *****

class Saving(Enum):
  """The memory that a scan saves by fusing into what uses it."""
  NONE = auto()
  RESULT = auto()        # its result needs no buffer
  LARGE_RESULT = auto()  # and that would be larger than all that it is computed from

MAX_POOLED_LENGTH = {Saving.NONE: 4, Saving.RESULT: 32, Saving.LARGE_RESULT: 512}
MAX_UNROLLED_LENGTH = 32

def is_small_slice(part:UOp, whole:UOp) -> bool: return 2 * part.max_numel() <= whole.max_numel()

def pools(scan:UOp, saving:Saving) -> bool:
  """Whether a lone add or mul runs as a quadratic reduce."""
  x, body, n = scan.src[0], scan.arg.body, scan.src[0].shape[scan.arg.axis]
  if not (body.is_lone(Ops.ADD) or body.is_lone(Ops.MUL)) or (isinstance(n, UOp) and n.vmin == 0): return False
  if body.is_lone(Ops.ADD) and is_const(x): return True
  longest = x.max_shape[scan.arg.axis]
  return longest * x.max_numel() <= LAUNCH_WORK or longest <= MAX_POOLED_LENGTH[saving]

def unrolls(scan:UOp, leaves:list[int], saving:Saving) -> bool:
  """Whether each step is written out. A result then repeats all the steps before it, so they must be few and cheap."""
  body, n = scan.arg.body, scan.src[0].shape[scan.arg.axis]
  if not isinstance(n, int): return False
  is_cheap = len(leaves) == 1 and not is_costly(*body.results, *scan.src)
  return n == 2 or (is_cheap and saving is not Saving.NONE and n <= MAX_UNROLLED_LENGTH)

# ***** pointwise bodies *****

class Vectors(Enum):
  """What shares a SIMD register."""
  NONE = auto()
  LANES = auto()    # the innermost loop over a tile
  STRIDED = auto()  # the lanes of a tile, though they are not neighbours
  STEPS = auto()    # those of a turn

class ScanSchedule(NamedTuple):
  chunk: int = 0       # split the axis into chunks this long: reduce them, scan their totals, rescan. 0 is one pass
  block: int = 0       # steps between the times that a float sum makes up for its rounding. 0 is a plain carry
  turn: int = 1        # steps that a lane takes at a time
  rows: int = 1        # lanes before the axis that take turns, which hides the latency of the carry
  width: int = 1       # lanes after the axis that step together, in SIMD registers
  workers: int = 1     # threads, or the tasks of a workgroup
  group: int = 0       # lanes after the axis whose turns a workgroup takes together. 0 is a lane for each item
  vectors: Vectors = Vectors.NONE
  run: int = 1         # steps of such a turn that each item takes

def is_sum(scan:UOp) -> bool: return scan.arg.body.is_lone(Ops.ADD) and scan.src[0].is_floating_point()

class _Extent(NamedTuple):
  outer: int    # lanes before the axis
  length: int
  inner: int    # lanes after the axis
  fixed: bool   # no size is a Variable
  is_sum: bool  # of floats

  @staticmethod
  def of(scan:UOp) -> '_Extent':
    x, axis = scan.src[0], scan.arg.axis
    return _Extent(prod(x.max_shape[:axis]), x.max_shape[axis], prod(x.max_shape[axis+1:]), all_int(x.shape), is_sum(scan))

  @property
  def lanes(self) -> int: return self.outer * self.inner

  @property
  def size(self) -> int: return self.lanes * self.length

  @property
  def sum_chunk(self) -> int:
    """Long, but leaving enough chunks to share out. A Variable length gets less, as a chunk is its unit of work."""
    return round_up(int(self.length**(2/3)) // (2 if self.fixed else 8) + 1, 256)

BLOCK = 8  # additions in a row, which lose up to about 2 ulp

def choose(scan:UOp, machine:Machine, costly:bool) -> ScanSchedule:
  p = _Extent.of(scan)
  schedule = _gpu_schedule(scan, p, machine) if machine.is_gpu else _cpu_schedule(scan, p, machine, costly)
  return _in_blocks(schedule, p) if p.is_sum else schedule

def in_order(scan:UOp, machine:Machine) -> ScanSchedule:
  """For the totals of chunks, which are too few to wake a thread for."""
  return ScanSchedule(turn=_steps_ahead(scan, LOADS_AHEAD), workers=TASKS_PER_GROUP) if machine.is_gpu else ScanSchedule()

def rounds_as_a_loop(scan:UOp, machine:Machine) -> bool:
  """Whether every lowering that it may get takes its steps in order."""
  if not rounds(scan): return True
  schedules = [choose(scan, machine, costly) for costly in (False, True)]
  return not pools(scan, Saving.LARGE_RESULT) and not any(s.chunk or s.block or s.group or s.vectors is Vectors.STEPS for s in schedules)

def _in_blocks(schedule:ScanSchedule, p:_Extent) -> ScanSchedule:
  turns = BLOCK if schedule.vectors is Vectors.STEPS else max(1, BLOCK // schedule.turn)
  block = schedule.turn * min(turns, ceildiv(p.length, schedule.turn))
  return schedule._replace(block=block, chunk=round_up(schedule.chunk, block))

# ***** on a CPU *****

MAX_WIDTH = 2048
TURN = 4
ROWS, SUM_ROWS = 2, 4     # more would overflow a cache set. a sum has only two streams
CHUNK = 256               # short, so that a decaying product ends before it turns denormal
LONGEST_PASS = 2**20
FEWEST_ROWS = 4
# the two more launches of chunks pay off soonest for a costly step, and latest for a light one on integers, which has no latency to hide
CHUNKED_FROM = {"costly": 2**15, "heavy": 2**19, "float": 2**19, "int": 2**22}
MAX_LIGHT_OPS = 4

def _cpu_schedule(scan:UOp, p:_Extent, machine:Machine, costly:bool) -> ScanSchedule:
  threads = machine.threads(p.size)
  if _runs_along_simd(scan, p, machine): return _simd_schedule(scan, p, threads)
  if costly and _is_strided(p, machine): return _strided_schedule(scan, p, threads)
  # a costly step is left rolled, so that it vectorizes
  turn = min(p.length, TURN) if (p.is_sum or p.inner < VECTOR_FLOATS) and p.fixed and not costly else 1
  chunk = _cpu_chunk(scan, p, threads, turn, costly)
  share = ceildiv(p.lanes * ceildiv(p.length, chunk or p.length), threads)
  side_by_side = VECTOR_FLOATS if costly else SUM_ROWS if p.is_sum else ROWS
  rows = min(max(share, ROWS), ceildiv(side_by_side, p.inner))
  widest = min(MAX_WIDTH, max(1, machine.stack_bytes // sum(x.element_size() for x in scan.src)))
  # and is never left to a scalar remainder
  if costly and p.inner % VECTOR_FLOATS: widest = min(widest, max(1, p.inner - p.inner % VECTOR_FLOATS))
  schedule = ScanSchedule(chunk, turn=turn, rows=rows, width=min(widest, max(LINE_FLOATS, share)), workers=threads)
  return schedule._replace(vectors=Vectors.LANES) if (costly and p.fixed) or p.inner >= VECTOR_FLOATS else schedule

def _cpu_chunk(scan:UOp, p:_Extent, threads:int, turn:int, costly:bool) -> int:
  kind = "costly" if costly else "heavy" if not _is_light(scan) else "float" if rounds(scan) else "int"
  tiles = p.outer * ceildiv(p.inner, LINE_FLOATS)
  # chunks take every step twice. that pays if they fill SIMD registers, or hide the latency of float ops, or give idle threads work
  if costly and p.inner < VECTOR_FLOATS: has_few_lanes = 2 * p.outer < VECTOR_FLOATS * threads
  elif kind == "heavy": has_few_lanes = tiles < threads or p.lanes == 1
  else: has_few_lanes = 2 * tiles < threads or (kind == "float" and p.inner == 1 and p.outer < FEWEST_ROWS)
  return _chunk(p, turn) if (has_few_lanes and p.size >= CHUNKED_FROM[kind]) or drifts(scan) else 0

def _body_ops(scan:UOp) -> list[UOp]: return [u for u in UOp.sink(*scan.arg.body.results).toposort() if u.op in GroupOp.ALU]

def _is_light(scan:UOp) -> bool: return len(ops := _body_ops(scan)) <= MAX_LIGHT_OPS and not is_costly(*ops)

def rounds(scan:UOp) -> bool: return any(u.op in (Ops.ADD, Ops.MUL) and u.is_floating_point() for u in UOp.sink(*scan.arg.body.results).toposort())

def drifts(scan:UOp) -> bool: return scan.src[0].max_shape[scan.arg.axis] > LONGEST_PASS and rounds(scan) and not is_sum(scan)

def _chunk(p:_Extent, turn:int) -> int:
  chunk = p.sum_chunk if p.is_sum else CHUNK
  # the first chunk is the remainder, and must hold a whole turn
  while 0 < p.length % chunk < turn: chunk += turn * BLOCK
  return chunk

STRIDED_TURN = 2

def _is_strided(p:_Extent, machine:Machine) -> bool: return machine.has_vectors and not machine.small_stack and p.fixed and p.inner < VECTOR_FLOATS

def _strided_schedule(scan:UOp, p:_Extent, threads:int) -> ScanSchedule:
  chunk = _cpu_chunk(scan, p, threads, STRIDED_TURN, costly=True)
  return ScanSchedule(chunk, turn=STRIDED_TURN, rows=VECTOR_FLOATS, width=VECTOR_FLOATS, workers=threads, vectors=Vectors.STRIDED)

HEAVY_SIMD_FROM = 2**12    # steps, which are worth the longer compile
SELECTS_SIMD_FROM = 2**17  # elements, likewise
MAX_HEAVY_SIMD_ROWS = 2
MAX_SIMD_OPS = 48

def _runs_along_simd(scan:UOp, p:_Extent, machine:Machine) -> bool:
  """Sklansky's network (turn.py) takes each step three times. That pays for a light body, and for some heavy ones."""
  if not (machine.has_vectors and p.fixed and p.inner == 1 and p.length >= VECTOR_FLOATS): return False
  waits_on_carry = p.outer <= MAX_HEAVY_SIMD_ROWS and p.length >= HEAVY_SIMD_FROM
  # on scalars, each compiler has its own mind about which selects become branches
  selects = p.size >= SELECTS_SIMD_FROM and any(u.op is Ops.WHERE for u in _body_ops(scan))
  return _is_light(scan) or ((waits_on_carry or selects) and _vectorizes(scan) and not machine.small_stack)

def _vectorizes(scan:UOp) -> bool:
  ops = _body_ops(scan)
  divides = any(u.op in INT_DIVISIONS and u.src[1].vmin != u.src[1].vmax for u in ops)  # no SIMD instruction does that
  return len(ops) <= MAX_SIMD_OPS and not divides and not is_costly(*ops)

def _simd_schedule(scan:UOp, p:_Extent, threads:int) -> ScanSchedule:
  # chunks take every step twice and move half as much again, which a second thread does not make up for
  has_few_lanes = 2 * p.lanes < threads and p.size >= CHUNKED_FROM["float"]
  return ScanSchedule(_chunk(p, VECTOR_FLOATS) if has_few_lanes or drifts(scan) else 0, turn=VECTOR_FLOATS, workers=threads, vectors=Vectors.STEPS)

# ***** on a GPU *****

GROUP_ITEMS = 256
RUN = 4           # floats of one vector load
LOADS_AHEAD = 32  # values that an item loads before it stores any. a compiler cannot move a load over a store that may alias it
MOST_STEPS_AHEAD = BLOCK  # a sum makes up for its rounding only between turns
SHORT_LANE = 64
LEAST_GROUP_CHUNK = 4096

def _gpu_schedule(scan:UOp, p:_Extent, machine:Machine) -> ScanSchedule:
  item_per_lane = ScanSchedule(turn=_steps_ahead(scan, MOST_STEPS_AHEAD), workers=TASKS_PER_GROUP)
  if not machine.has_grid: return item_per_lane
  fits = 3 / 2 * GROUP_ITEMS * sum(x.element_size() for x in scan.src) <= machine.local_bytes  # the totals of all levels
  if p.inner < WARP and fits: return _workgroup_schedule(p)
  if p.lanes >= FULL_ITEMS or p.length <= SHORT_LANE: return item_per_lane
  return item_per_lane._replace(chunk=round_up(max(WARP, min(math.isqrt(p.length), p.size // FULL_ITEMS)), item_per_lane.turn))

def _steps_ahead(scan:UOp, most:int) -> int:
  length = scan.src[0].shape[scan.arg.axis]
  return min(most, length, _power_of_two_below(max(1, LOADS_AHEAD // len(scan.src)))) if isinstance(length, int) else 1

def _power_of_two_below(n:int) -> int: return 1 << (n.bit_length() - 1)

def _workgroup_schedule(p:_Extent) -> ScanSchedule:
  """A workgroup takes a stretch of memory: all lanes after the axis, as many steps as fit, and several rows if they are short."""
  team = min(_power_of_two_below(GROUP_ITEMS // p.inner), _power_of_two_below(2 * ceildiv(p.length, RUN) - 1))
  rows = GROUP_ITEMS // (team * p.inner)
  schedule = ScanSchedule(turn=team * RUN, workers=rows * p.inner, group=p.inner, run=RUN)
  if p.outer >= FULL_GROUPS or p.length * p.inner <= LEAST_GROUP_CHUNK: return schedule
  return schedule._replace(chunk=round_up(max(LEAST_GROUP_CHUNK, p.size // FULL_GROUPS) // p.inner, schedule.turn))
