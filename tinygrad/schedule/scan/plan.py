# Every choice of a lowering and of a size, but for those in readout/ and recurrence/. None of them changes a result, beyond rounding.
import math
from enum import Enum, auto
from typing import NamedTuple
from tinygrad.device import Device
from tinygrad.helpers import MAX_KERNEL_BUFFERS, NUM_CPU_THREADS, VALIDATE_WITH_CPU, WIN, all_int, ceildiv, prod, round_up, to_tuple
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import is_const

COSTLY = {Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW}
MAX_FUSED_READS = 4  # a value that is read at more indices gets a kernel of its own
MAX_BUFFERS = 64     # of a kernel, on a device that names no limit

def renderer(device:str|tuple[str, ...]) -> Renderer: return Device[to_tuple(device)[0]].renderer

def max_buffers(device:str|tuple[str, ...], limits:dict[str, int]) -> int:
  return MAX_KERNEL_BUFFERS.value or limits.get(renderer(device).target.device, MAX_BUFFERS)

def fits_arguments(call:UOp, device:str|tuple[str, ...], limits:dict[str, int]) -> bool:
  """A Variable takes a buffer's slot, as on Metal, but for WebGPU's uniforms."""
  variables = [] if renderer(device).target.device == "WEBGPU" else call.src[0].variables()
  return len(call.src[1:]) + len(variables) <= max_buffers(device, limits)

def local_bytes(ren:Renderer) -> int:
  """Of a workgroup. WebGPU promises less than its renderer says."""
  return min(ren.shared_max, 2**14) if type(ren).__name__ == "WGSLRenderer" else ren.shared_max

LOCAL_ALIGNMENT = 16  # bytes

def local_size(nbytes:int) -> int: return round_up(nbytes, LOCAL_ALIGNMENT)

def even_size(n:int, most:int) -> int:
  """The size of the fewest tiles of at most `most` that cover `n`."""
  return ceildiv(n, ceildiv(n, max(1, most)))

def is_costly(*xs:UOp) -> bool:
  return any(u.op in COSTLY for u in UOp.sink(*xs).toposort(lambda u: u.op in GroupOp.Elementwise|GroupOp.Movement|{Ops.SINK}))

def is_clang(ren:Renderer) -> bool: return type(ren).__name__ == "ClangRenderer"

def small_stack(ren:Renderer) -> bool:
  """Windows needs probes in a stack frame of over 4 KB, and only clang for x86 emits them."""
  return WIN and not (is_clang(ren) and ren.target.arch.startswith("x86_64"))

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
  if not isinstance(n, int): return False
  is_cheap = len(leaves) == 1 and not is_costly(*body.results, *scan.src)
  return n == 2 or (is_cheap and saving is not Saving.NONE and n <= MAX_UNROLLED_LENGTH)

# ***** pointwise bodies *****

class Plan(NamedTuple):
  chunk: int = 0       # split the axis into chunks this long: reduce them, scan their totals, rescan. 0 is one pass
  block: int = 0       # steps between the times that a float sum makes up for its rounding. 0 is a plain carry
  turn: int = 1        # steps that a lane takes at a time
  rows: int = 1        # lanes before the axis that take turns, which hides the latency of the carry
  width: int = 1       # lanes after the axis that step together, in SIMD registers
  workers: int = 1     # that share the tasks
  grid: bool = False   # the workers are the items of a GPU's workgroup, and not threads
  group: int = 0       # lanes after the axis whose turns a workgroup takes together, a step for each item. 0 is a lane for each item
  simd: bool = False   # a turn runs along a SIMD register
  vectorize: bool = False  # the innermost loop over a tile runs across SIMD registers
  strided: bool = False  # the lanes of a tile share SIMD registers, though they are not neighbours
  once: bool = False   # store no element twice, as WGSL adds up the stores of narrow types. needs tiles of one lane

def is_sum(scan:UOp) -> bool: return scan.arg.body.is_lone(Ops.ADD) and scan.src[0].is_floating_point()

class _Problem(NamedTuple):
  outer: int    # lanes before the axis
  length: int
  inner: int    # lanes after the axis
  fixed: bool   # no size is a Variable
  is_sum: bool  # of floats

  @staticmethod
  def of(scan:UOp) -> '_Problem':
    x, axis = scan.src[0], scan.arg.axis
    return _Problem(prod(x.max_shape[:axis]), x.max_shape[axis], prod(x.max_shape[axis+1:]), all_int(x.shape), is_sum(scan))

  @property
  def lanes(self) -> int: return self.outer * self.inner

  @property
  def size(self) -> int: return self.lanes * self.length

  @property
  def sum_chunk(self) -> int:
    """Long, but leaving enough chunks to share out. A Variable length gets less, as a chunk is its unit of work."""
    return round_up(int(self.length**(2/3)) // (2 if self.fixed else 8) + 1, 256)

BLOCK = 8  # additions in a row, which lose up to about 2 ulp

def choose(scan:UOp, ren:Renderer, costly:bool) -> Plan:
  p = _Problem.of(scan)
  plan = _gpu_plan(scan, p, ren) if ren.has_local else _cpu_plan(scan, p, ren, costly)
  return _in_blocks(plan, p) if p.is_sum else plan

def _in_blocks(plan:Plan, p:_Problem) -> Plan:
  turns = BLOCK if plan.simd else max(1, BLOCK // plan.turn)
  block = plan.turn * min(turns, ceildiv(p.length, plan.turn))
  return plan._replace(block=block, chunk=round_up(plan.chunk, block))

# ***** on a CPU *****

SIMD_LANES = 8
LINE_LANES = 16           # floats in a cache line
MAX_WIDTH = 2048
STACK_BYTES, SMALL_STACK_BYTES = 2**16, 2**10  # of a task's arrays. a thread on musl has 128 KB in all
TURN = 4
ROWS, SUM_ROWS = 2, 4     # more would overflow a cache set. a sum has only two streams
WORK_PER_THREAD = 2**17
CHUNK = 256               # short, so that a decaying product ends before it turns denormal
LONGEST_PASS = 2**20
FEWEST_ROWS = 4
# the two more launches of chunks pay off soonest for a costly step, and latest for a light one on integers, which has no latency to hide
CHUNKED_FROM = {"costly": 2**15, "heavy": 2**19, "float": 2**19, "int": 2**22}
MAX_LIGHT_OPS = 4

def thread_count(size:int, ren:Renderer) -> int: return max(1, min(NUM_CPU_THREADS.value, size // WORK_PER_THREAD)) if ren.has_threads else 1

def stack_bytes(ren:Renderer) -> int: return SMALL_STACK_BYTES if small_stack(ren) else STACK_BYTES

def _cpu_plan(scan:UOp, p:_Problem, ren:Renderer, costly:bool) -> Plan:
  threads = thread_count(p.size, ren)
  if _runs_along_simd(scan, p, ren): return _simd_plan(scan, p, threads)
  if costly and _is_strided(p, ren): return _strided_plan(scan, p, threads)
  # a costly step is left rolled, so that it vectorizes
  turn = min(p.length, TURN) if (p.is_sum or p.inner < SIMD_LANES) and p.fixed and not costly else 1
  chunk = _cpu_chunk(scan, p, threads, turn, costly)
  share = ceildiv(p.lanes * ceildiv(p.length, chunk or p.length), threads)
  side_by_side = SIMD_LANES if costly else SUM_ROWS if p.is_sum else ROWS
  rows = min(max(share, ROWS), ceildiv(side_by_side, p.inner))
  widest = min(MAX_WIDTH, max(1, stack_bytes(ren) // sum(x.element_size() for x in scan.src)))
  # and is never left to a scalar remainder
  if costly and p.inner % SIMD_LANES: widest = min(widest, max(1, p.inner - p.inner % SIMD_LANES))
  plan = Plan(chunk, turn=turn, rows=rows, width=min(widest, max(LINE_LANES, share)), workers=threads)
  return plan._replace(vectorize=(costly and p.fixed) or p.inner >= SIMD_LANES)

def _cpu_chunk(scan:UOp, p:_Problem, threads:int, turn:int, costly:bool) -> int:
  kind = "costly" if costly else "heavy" if not _is_light(scan) else "float" if rounds(scan) else "int"
  tiles = p.outer * ceildiv(p.inner, LINE_LANES)
  # chunks take every step twice. that pays if they fill SIMD registers, or hide the latency of float ops, or give idle threads work
  if costly and p.inner < SIMD_LANES: has_few_lanes = 2 * p.outer < SIMD_LANES * threads
  elif kind == "heavy": has_few_lanes = tiles < threads or p.lanes == 1
  else: has_few_lanes = 2 * tiles < threads or (kind == "float" and p.inner == 1 and p.outer < FEWEST_ROWS)
  return _chunk(p, turn) if (has_few_lanes and p.size >= CHUNKED_FROM[kind]) or drifts(scan) else 0

def _body_ops(scan:UOp) -> list[UOp]: return [u for u in UOp.sink(*scan.arg.body.results).toposort() if u.op in GroupOp.ALU]

def _is_light(scan:UOp) -> bool: return len(ops := _body_ops(scan)) <= MAX_LIGHT_OPS and not is_costly(*ops)

def rounds(scan:UOp) -> bool: return any(u.op in (Ops.ADD, Ops.MUL) and u.is_floating_point() for u in UOp.sink(*scan.arg.body.results).toposort())

def drifts(scan:UOp) -> bool: return scan.src[0].max_shape[scan.arg.axis] > LONGEST_PASS and rounds(scan) and not is_sum(scan)

def _chunk(p:_Problem, turn:int) -> int:
  chunk = p.sum_chunk if p.is_sum else CHUNK
  # the first chunk is the remainder, and must hold a whole turn
  while 0 < p.length % chunk < turn: chunk += turn * BLOCK
  return chunk

STRIDED_TURN = 2

def _is_strided(p:_Problem, ren:Renderer) -> bool: return is_clang(ren) and not small_stack(ren) and p.fixed and p.inner < SIMD_LANES

def _strided_plan(scan:UOp, p:_Problem, threads:int) -> Plan:
  chunk = _cpu_chunk(scan, p, threads, STRIDED_TURN, costly=True)
  return Plan(chunk, turn=STRIDED_TURN, rows=SIMD_LANES, width=SIMD_LANES, workers=threads, strided=True)

HEAVY_SIMD_FROM = 2**12    # steps, which are worth the longer compile
SELECTS_SIMD_FROM = 2**17  # elements, likewise
MAX_HEAVY_SIMD_ROWS = 2
MAX_SIMD_OPS = 48
INT_DIVISIONS = {Ops.CDIV, Ops.CMOD, Ops.FLOORDIV, Ops.FLOORMOD}

def _runs_along_simd(scan:UOp, p:_Problem, ren:Renderer) -> bool:
  """Sklansky's network (simd.py) takes each step three times. That pays for a light body, and for some heavy ones."""
  if not (is_clang(ren) and p.fixed and p.inner == 1 and p.length >= SIMD_LANES): return False
  waits_on_carry = p.outer <= MAX_HEAVY_SIMD_ROWS and p.length >= HEAVY_SIMD_FROM
  # on scalars, each compiler has its own mind about which selects become branches
  selects = p.size >= SELECTS_SIMD_FROM and any(u.op is Ops.WHERE for u in _body_ops(scan))
  return _is_light(scan) or ((waits_on_carry or selects) and _vectorizes(scan) and not small_stack(ren))

def _vectorizes(scan:UOp) -> bool:
  ops = _body_ops(scan)
  divides = any(u.op in INT_DIVISIONS and u.src[1].vmin != u.src[1].vmax for u in ops)  # no SIMD instruction does that
  return len(ops) <= MAX_SIMD_OPS and not divides and not is_costly(*ops)

def _simd_plan(scan:UOp, p:_Problem, threads:int) -> Plan:
  # chunks take every step twice and move half as much again, which a second thread does not make up for
  has_few_lanes = 2 * p.lanes < threads and p.size >= CHUNKED_FROM["float"]
  return Plan(_chunk(p, SIMD_LANES) if has_few_lanes or drifts(scan) else 0, turn=SIMD_LANES, workers=threads, simd=True)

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
  fits = GROUP_OF_STEPS * sum(x.element_size() for x in scan.src) <= local_bytes(ren)
  if p.inner < WARP and fits: return _workgroup_plan(p)
  if p.lanes >= FULL_LANES or p.length <= SHORT_LANE: return item_per_lane
  return item_per_lane._replace(chunk=max(WARP, min(math.isqrt(p.length), p.size // FULL_LANES)))

def _power_of_two_below(n:int) -> int: return 1 << (n.bit_length() - 1)

def _workgroup_plan(p:_Problem) -> Plan:
  """A workgroup takes a stretch of memory: all lanes after the axis, as many steps as fit, and several rows if they are short."""
  steps = min(_power_of_two_below(GROUP_OF_STEPS // p.inner), _power_of_two_below(2 * p.length - 1))
  rows = GROUP_OF_STEPS // (steps * p.inner)
  plan = Plan(turn=max(2, steps), workers=rows * p.inner, grid=True, group=p.inner, once=True)
  if p.outer >= FULL_GROUPS or p.length * p.inner <= LEAST_GROUP_CHUNK: return plan
  return plan._replace(chunk=round_up(max(LEAST_GROUP_CHUNK, p.size // FULL_GROUPS) // p.inner, steps))

def one_lane_each(plan:Plan) -> Plan:
  """For the totals of the chunks of `plan`. On a CPU they are too few to wake a thread for."""
  return Plan(workers=GROUP_OF_LANES if plan.grid else 1, grid=plan.grid)
