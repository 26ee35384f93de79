# Every choice of a lowering and of a size. None of them changes a result, beyond rounding.
import itertools, math
from typing import NamedTuple, Sequence
from tinygrad.device import Device
from tinygrad.helpers import NUM_CPU_THREADS, VALIDATE_WITH_CPU, WIN, all_int, ceildiv, prod, round_up, to_tuple
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import ScanInfo, is_const

MAX_FUSED_READS = 4  # a value that is read at more indices gets a kernel of its own
MAX_BUFFERS = 64     # of a kernel, on a device that names no limit
SIMD_LANES = 8
MAX_GRID = 65535     # workgroups along one axis, on any GPU

def renderer(device:str|tuple[str, ...]) -> Renderer: return Device[to_tuple(device)[0]].renderer

def is_costly(*xs:UOp) -> bool:
  fused = UOp.sink(*xs).toposort(lambda u: u.op in GroupOp.Elementwise|GroupOp.Movement|{Ops.SINK})
  return any(u.op in (Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW) for u in fused)

def _small_stack(ren:Renderer) -> bool:
  """Windows needs probes in a stack frame of over 4 KB, and only clang for x86 emits them."""
  return WIN and not ren.has_local and not (type(ren).__name__ == "ClangRenderer" and ren.target.arch.startswith("x86_64"))

# ***** scans with no kernel of their own. `saved` is how many times larger than its sources a result is that need not be stored, or 0 *****

def pools(scan:UOp, saved:float) -> bool:
  """Whether a lone add or mul runs as a quadratic reduce: while that costs less than a launch, or than the memory that it saves."""
  x, body, n = scan.src[0], scan.arg.body, scan.src[0].shape[scan.arg.axis]
  if not (body.is_lone(Ops.ADD) or body.is_lone(Ops.MUL)) or (isinstance(n, UOp) and n.vmin == 0): return False
  if body.is_lone(Ops.ADD) and is_const(x): return True
  most = x.max_shape[scan.arg.axis]
  return most * x.max_numel() <= 2**18 or most <= (512 if saved > 1 else 32 if saved else 4)

def unrolls(scan:UOp, leaves:list[int], saved:float) -> bool:
  """Whether each step is written out. A result then repeats all the steps before it, so they must be few and cheap."""
  body, n = scan.arg.body, scan.src[0].shape[scan.arg.axis]
  if not body.pointwise or not isinstance(n, int): return False
  return n <= 2 or (saved > 0 and n <= 32 and len(leaves) == 1 and not is_costly(*body.results, *scan.src))

# ***** bodies on slices *****

def loops_slices(info:ScanInfo, srcs:Sequence[UOp]) -> bool:
  """A CPU loops over slices if one step fits in its cache, and the second-order gradient in its arguments."""
  device = next((x.device for x in srcs if x.device is not None), "CPU")
  buffers = len(info.body.inputs) + sum(x.device is not None for x in srcs[len(info.body.inputs):])
  if not to_tuple(device)[0].startswith("CPU") or buffers > 8: return False
  values = {*info.body.carry, *info.body.inputs, *UOp.sink(*info.body.results).backward_slice} - set(info.body.constants)
  work = sum(u.max_numel() for u in values if u is u.base and u.op_in_backward_slice_with_self(Ops.PARAM))
  return work <= (2**7 if _small_stack(renderer(device)) else 2**16)

# ***** pointwise bodies *****

class Plan(NamedTuple):
  chunk: int = 0       # split the axis into chunks this long: reduce them, scan their totals, rescan. 0 is one pass
  block: int = 0       # keep a float sum as a base plus the sum of a block this long, which rounds less. 0 is a plain carry
  turn: int = 1        # steps that a lane takes at a time
  rows: int = 1        # lanes before the axis that take turns, which hides the latency of the carry
  width: int = 1       # lanes after the axis that step together, in SIMD registers
  workers: int = 1     # CPU threads, or work items in a GPU workgroup
  grid: bool = False   # launch a GPU's grid, and not threads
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
  def block(self) -> int:
    """A sum in two levels rounds least with blocks of about n**(2/3). A Variable length gets less, as a chunk is its unit of work."""
    return round_up(int(self.length**(2/3)) // (2 if self.fixed else 8) + 1, 256)

def choose(scan:UOp, ren:Renderer, costly:bool) -> Plan:
  p = _Problem.of(scan)
  plan = _gpu_plan(scan, p, ren) if ren.has_local else _cpu_plan(scan, p, ren, costly)
  if p.is_sum: plan = plan._replace(block=plan.chunk or p.block)
  return plan

def one_lane_each(plan:Plan) -> Plan:
  """For the totals of the chunks of `plan`. They are too few to wake a thread for."""
  return Plan(workers=128 if plan.grid else 1, grid=plan.grid)

def _gpu_plan(scan:UOp, p:_Problem, ren:Renderer) -> Plan:
  # a kernel that is validated runs on a CPU as well, which has no workgroups
  if VALIDATE_WITH_CPU: return Plan(workers=256, once=True)
  item_per_lane, group_size = Plan(workers=128, grid=True, once=True), 256
  if p.lanes >= 2**14 or p.length <= 64: return item_per_lane
  if p.inner >= 32 or group_size * sum(x.element_size() for x in scan.src) > ren.shared_max:
    return item_per_lane._replace(chunk=max(32, math.isqrt(p.length)))
  chunk = max(4096, round_up(p.length * p.lanes // 512, group_size)) if p.lanes < 512 and p.length > 4096 else 0
  return Plan(chunk, turn=group_size, grid=True, group=True, once=True)

def _cpu_plan(scan:UOp, p:_Problem, ren:Renderer, costly:bool) -> Plan:
  threads = max(1, min(NUM_CPU_THREADS.value, p.length * p.lanes >> 17)) if ren.has_threads else 1
  # a costly step is left rolled, so that it vectorizes across lanes
  turn = min(p.length, 4) if (p.is_sum or p.inner < SIMD_LANES) and p.fixed and not costly else 1
  chunk = _cpu_chunk(scan, p, threads, turn, costly)
  share = ceildiv(p.lanes * ceildiv(p.length, chunk or p.length), threads)
  # a sum has only two streams, so more of its rows fit in a cache set
  rows = 1 if p.inner >= SIMD_LANES else min(share, 8 if costly else 4 if p.is_sum else 2)
  widest = max(1, 2**10 // sum(x.element_size() for x in scan.src)) if _small_stack(ren) else 1024
  return Plan(chunk, turn=turn, rows=rows, width=min(widest, max(16, share)), workers=threads)

def _cpu_chunk(scan:UOp, p:_Problem, threads:int, turn:int, costly:bool) -> int:
  # two more launches pay off soonest for a costly step, and latest for integers, which have no latency to hide
  least = 2**15 if costly else 2**19 if any(x.is_floating_point() for x in scan.src) else 2**22
  few_lanes = p.outer * ceildiv(p.inner, 16) < max(4, threads)
  if p.length * p.lanes < least or not (few_lanes or p.length > 2**20): return 0
  # other than for a sum, chunks are short, so that a decaying product ends before it turns denormal. the first must hold a whole turn
  return next(size for size in itertools.count(p.block if p.is_sum else 256, turn) if not 0 < p.length % size < turn)
