# Every choice of a lowering and of a size. None of them changes a result, beyond rounding.
import math
from enum import Enum, auto
from typing import NamedTuple, Sequence
from tinygrad.device import Device
from tinygrad.helpers import NUM_CPU_THREADS, VALIDATE_WITH_CPU, WIN, all_int, ceildiv, prod, round_up, to_tuple
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import Body, is_const

COSTLY = {Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW}
MAX_FUSED_READS = 4  # a value that is read at more indices gets a kernel of its own
MAX_BUFFERS = 64     # of a kernel, on a device that names no limit

def renderer(device:str|tuple[str, ...]) -> Renderer: return Device[to_tuple(device)[0]].renderer

def is_costly(*xs:UOp) -> bool:
  return any(u.op in COSTLY for u in UOp.sink(*xs).toposort(lambda u: u.op in GroupOp.Elementwise|GroupOp.Movement|{Ops.SINK}))

def _small_stack(ren:Renderer) -> bool:
  """Windows needs probes in a stack frame of over 4 KB, and only clang for x86 emits them."""
  return WIN and not (type(ren).__name__ == "ClangRenderer" and ren.target.arch.startswith("x86_64"))

# ***** scans with no kernel of their own *****

class Saving(Enum):
  """The memory that a scan saves by fusing into what uses it."""
  NONE = auto()
  RESULT = auto()        # its result needs no buffer
  LARGE_RESULT = auto()  # and that would be larger than all that it is computed from

MAX_POOLED_WORK = 2**18  # this much costs less than a launch
MAX_POOLED_LENGTH = {Saving.NONE: 4, Saving.RESULT: 32, Saving.LARGE_RESULT: 512}
MAX_UNROLLED_LENGTH = 32

def is_small_slice(part:UOp, whole:UOp) -> bool: return 2 * part.max_numel() <= whole.max_numel()

def pools(scan:UOp, saving:Saving) -> bool:
  """Whether a lone add or mul runs as a quadratic reduce."""
  x, body, n = scan.src[0], scan.arg.body, scan.src[0].shape[scan.arg.axis]
  if not (body.is_lone(Ops.ADD) or body.is_lone(Ops.MUL)) or (isinstance(n, UOp) and n.vmin == 0): return False
  if body.is_lone(Ops.ADD) and is_const(x): return True
  longest = x.max_shape[scan.arg.axis]
  return longest * x.max_numel() <= MAX_POOLED_WORK or longest <= MAX_POOLED_LENGTH[saving]

def unrolls(scan:UOp, leaves:list[int], saving:Saving) -> bool:
  """Whether each step is written out. A result then repeats all the steps before it, so they must be few and cheap."""
  body, n = scan.arg.body, scan.src[0].shape[scan.arg.axis]
  if not isinstance(n, int) or not body.pointwise: return False
  is_cheap = len(leaves) == 1 and not is_costly(*body.results, *scan.src)
  return n == 2 or (is_cheap and saving is not Saving.NONE and n <= MAX_UNROLLED_LENGTH)

# ***** bodies on slices *****

MAX_SLICE_BUFFERS = 8    # then the second-order gradient still fits in a kernel's arguments
MAX_SLICE_WORK = 2**16   # elements in a step, which then fits in the cache
SMALL_SLICE_WORK = 2**7  # the same on a small stack

def loops_slices(body:Body, xs:Sequence[UOp], constants:Sequence[UOp]) -> bool:
  device = next((x.device for x in (*xs, *constants) if x.device is not None), "CPU")
  if not to_tuple(device)[0].startswith("CPU") or len(xs) + sum(c.device is not None for c in constants) > MAX_SLICE_BUFFERS: return False
  values = {*body.carry, *body.inputs, *UOp.sink(*body.results).backward_slice} - set(body.constants)
  work = sum(u.max_numel() for u in values if u is u.base and u.op_in_backward_slice_with_self(Ops.PARAM))
  return work <= (SMALL_SLICE_WORK if _small_stack(renderer(device)) else MAX_SLICE_WORK)

# ***** pointwise bodies *****

class Plan(NamedTuple):
  chunk: int = 0       # split the axis into chunks this long: reduce them, scan their totals, rescan. 0 is one pass
  block: int = 0       # keep a float sum as a base plus the sum of a block this long, which rounds less. 0 is a plain carry
  turn: int = 1        # steps that a lane takes at a time
  rows: int = 1        # lanes before the axis that take turns, which hides the latency of the carry
  width: int = 1       # lanes after the axis that step together, in SIMD registers
  workers: int = 1     # that share the tasks
  grid: bool = False   # the workers are the items of a GPU's workgroup, and not threads
  group: bool = False  # a workgroup shares one lane, and each work item takes one step of a turn
  once: bool = False   # store no element twice, as WGSL adds up the stores of narrow types. needs tiles of one lane

class _Problem(NamedTuple):
  outer: int    # lanes before the axis
  length: int
  inner: int    # lanes after the axis
  fixed: bool   # no size is a Variable
  is_sum: bool  # of floats

  @staticmethod
  def of(scan:UOp) -> '_Problem':
    x, axis = scan.src[0], scan.arg.axis
    is_sum = scan.arg.body.is_lone(Ops.ADD) and x.is_floating_point()
    return _Problem(prod(x.max_shape[:axis]), x.max_shape[axis], prod(x.max_shape[axis+1:]), all_int(x.shape), is_sum)

  @property
  def lanes(self) -> int: return self.outer * self.inner

  @property
  def size(self) -> int: return self.lanes * self.length

  @property
  def block(self) -> int:
    """A sum in two levels rounds least with blocks of about n**(2/3). A Variable length gets less, as a chunk is its unit of work."""
    return round_up(int(self.length**(2/3)) // (2 if self.fixed else 8) + 1, 256)

def choose(scan:UOp, ren:Renderer, costly:bool) -> Plan:
  p = _Problem.of(scan)
  plan = _gpu_plan(scan, p, ren) if ren.has_local else _cpu_plan(scan, p, ren, costly)
  return plan._replace(block=plan.chunk or p.block) if p.is_sum else plan

# ***** on a CPU *****

SIMD_LANES = 8
LINE_LANES = 16           # floats in a cache line
MAX_WIDTH = 1024
SMALL_TILE_BYTES = 1024   # of carries, on a small stack
TURN = 4
ROWS, SUM_ROWS = 2, 4     # more would overflow a cache set. a sum has only two streams
WORK_PER_THREAD = 2**17
CHUNK = 256               # short, so that a decaying product ends before it turns denormal
LONGEST_PASS = 2**20
FEWEST_TILES = 4
# the two more launches of chunks pay off soonest for a costly step, and latest for integers, which have no latency to hide
CHUNKED_FROM = {"costly": 2**15, "float": 2**19, "int": 2**22}

def _cpu_plan(scan:UOp, p:_Problem, ren:Renderer, costly:bool) -> Plan:
  threads = max(1, min(NUM_CPU_THREADS.value, p.size // WORK_PER_THREAD)) if ren.has_threads else 1
  # a costly step is left rolled, so that it vectorizes across rows
  turn = min(p.length, TURN) if (p.is_sum or p.inner < SIMD_LANES) and p.fixed and not costly else 1
  chunk = _cpu_chunk(scan, p, threads, turn, costly)
  share = ceildiv(p.lanes * ceildiv(p.length, chunk or p.length), threads)
  rows = 1 if p.inner >= SIMD_LANES else min(share, SIMD_LANES if costly else SUM_ROWS if p.is_sum else ROWS)
  widest = max(1, SMALL_TILE_BYTES // sum(x.element_size() for x in scan.src)) if _small_stack(ren) else MAX_WIDTH
  return Plan(chunk, turn=turn, rows=rows, width=min(widest, max(LINE_LANES, share)), workers=threads)

def _cpu_chunk(scan:UOp, p:_Problem, threads:int, turn:int, costly:bool) -> int:
  kind = "costly" if costly else "float" if any(x.is_floating_point() for x in scan.src) else "int"
  has_few_lanes = p.outer * ceildiv(p.inner, LINE_LANES) < max(FEWEST_TILES, threads)
  if p.size < CHUNKED_FROM[kind] or not (has_few_lanes or p.length > LONGEST_PASS): return 0
  chunk = p.block if p.is_sum else CHUNK
  # the first chunk is the remainder, and must hold a whole turn
  while 0 < p.length % chunk < turn: chunk += turn
  return chunk

# ***** on a GPU *****

MAX_GRID = 65535          # workgroups along one axis
GROUP_OF_LANES = 128
GROUP_OF_STEPS = 256
FULL_LANES, FULL_GROUPS = 2**14, 512  # either fills the device
SHORT_LANE = 64
WARP = 32
LEAST_GROUP_CHUNK = 4096

def _gpu_plan(scan:UOp, p:_Problem, ren:Renderer) -> Plan:
  # a kernel that is validated runs on a CPU as well, which has no workgroups
  if VALIDATE_WITH_CPU: return Plan(workers=GROUP_OF_LANES, once=True)
  item_per_lane = Plan(workers=GROUP_OF_LANES, grid=True, once=True)
  if p.lanes >= FULL_LANES or p.length <= SHORT_LANE: return item_per_lane
  if p.inner >= WARP or GROUP_OF_STEPS * sum(x.element_size() for x in scan.src) > ren.shared_max:
    return item_per_lane._replace(chunk=max(WARP, math.isqrt(p.length)))
  group_per_lane = Plan(turn=GROUP_OF_STEPS, grid=True, group=True, once=True)
  if p.lanes >= FULL_GROUPS or p.length <= LEAST_GROUP_CHUNK: return group_per_lane
  return group_per_lane._replace(chunk=max(LEAST_GROUP_CHUNK, round_up(p.size // FULL_GROUPS, GROUP_OF_STEPS)))

def one_lane_each(plan:Plan) -> Plan:
  """For the totals of the chunks of `plan`. On a CPU they are too few to wake a thread for."""
  return Plan(workers=GROUP_OF_LANES if plan.grid else 1, grid=plan.grid)
