# Every choice of lowering and of size for a scan. None of them changes the result, beyond rounding.
import itertools, math
from typing import NamedTuple
from tinygrad.helpers import NUM_CPU_THREADS, all_int, ceildiv, prod, round_up
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import GroupOp, Ops, UOp

def is_costly(*xs:UOp) -> bool:
  return any(u.op in (Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW) for x in xs for u in x.toposort(lambda u: u.op in GroupOp.Elementwise|GroupOp.Movement))

# a lone add or mul runs as a quadratic reduce, which fuses with anything, while that costs less than a launch
def pools(x:UOp, axis:int) -> bool: return x.max_shape[axis] <= 4 or x.max_numel() * x.max_shape[axis] <= 2**18

# a CPU loops a body that is not pointwise, if one step fits in its cache and the second-order gradient in its arguments
def loops_slices(srcs:list[UOp], body:list[UOp]) -> bool:
  ops = GroupOp.ALU|GroupOp.Movement|{Ops.PARAM, Ops.CAST, Ops.REDUCE, Ops.STACK, Ops.DETACH, Ops.CONTIGUOUS}
  if len(srcs) > 8 or not all(u.op in ops and all_int(u.shape) and 0 not in u.shape for u in body): return False
  return all(str(x.device or "CPU").startswith("CPU") for x in srcs) and sum(u.max_numel() for u in body if u is u.base) <= 2**16

class Plan(NamedTuple):
  chunk: int = 0       # split the axis into chunks this long: reduce them, scan their totals, rescan. 0 is one pass
  block: int = 0       # in one pass, a float sum is a base plus the sum of a block this long: accurate, and monotone. 0 is one block
  turn: int = 1        # steps that a lane takes at a time, unrolled
  rows: int = 1        # lanes before the axis that take turns, which hides the latency of the carry
  width: int = 1       # lanes after the axis that step together, in SIMD registers
  workers: int = 1     # CPU threads, or work items in a GPU workgroup
  group: bool = False  # a workgroup shares one lane, and each work item takes one step of a turn

def plan(scan:UOp, ren:Renderer, is_sum:bool, costly:bool) -> Plan:
  shape, axis, fixed = scan.src[0].max_shape, scan.arg[1], all_int(scan.src[0].shape)
  # a sum in two levels rounds least with about n**(2/3) elements in a span. a Variable length gets less, as a span is its unit of work
  outer, n, inner, span = prod(shape[:axis]), shape[axis], prod(shape[axis+1:]), round_up(int(shape[axis]**(2/3)) // (2 if fixed else 8) + 1, 256)
  if ren.has_local:
    if outer*inner >= 2**14 or n <= 64: return Plan(block=span, workers=128)
    if inner >= 32 or 256 * sum(x.element_size() for x in scan.src) > ren.shared_max: return Plan(max(32, math.isqrt(n)), workers=128)
    return Plan(max(4096, round_up(n*outer*inner // 512, 256)) if outer*inner < 512 and n > 4096 else 0, span, 256, group=True)
  threads = max(1, min(NUM_CPU_THREADS.value, prod(shape) >> 17)) if ren.has_threads else 1
  # a sum has two streams, so more of its rows fit in a cache set. a costly step is left rolled, so that it vectorizes across lanes
  turn = min(n, 4) if (is_sum or inner < 8) and not costly and fixed else 1
  # other than for a sum, chunks are short, so that a decaying product ends before it turns denormal
  chunks = (c for c in itertools.count(span if is_sum else 256, turn) if not 0 < n % c < turn)
  # two more launches pay off soonest for a costly step, and latest for integers, which have no latency to hide
  least = 2**15 if costly else 2**19 if any(x.is_floating_point() for x in scan.src) else 2**22
  chunk = next(chunks) if prod(shape) >= least and (outer * ceildiv(inner, 16) < max(4, threads) or n > 2**20) else 0
  share = ceildiv(outer * inner * ceildiv(n, chunk or n), threads)
  return Plan(chunk, span, turn, 1 if inner >= 8 else min(share, 8 if costly else 4 if is_sum else 2), min(1024, max(16, share)), threads)
