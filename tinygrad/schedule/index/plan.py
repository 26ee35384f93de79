# The scheduler's choices for the index ops: which lowering, and every launch size.
from typing import NamedTuple
from tinygrad.dtype import DType, dtypes
from tinygrad.helpers import all_int, ceildiv, prod
from tinygrad.schedule.kernel.machine import LAUNCH_WORK, LINE_FLOATS, Machine
from tinygrad.uop.index import pick_count
from tinygrad.uop.narrow import is_worth_narrowing
from tinygrad.uop.one_hot import LONGEST_CHAIN, one_hot_work
from tinygrad.uop.ops import Ops, UOp, to_max_shape

# ***** no kernel of their own *****

FEW = 4           # bins or picks, for which the one-hot form is as fast as a kernel
FEW_ON_A_GPU = 64
SHORT_SORT = 48

def _shorter_side(node:UOp) -> int: return min(node.max_shape[node.arg.axis], *to_max_shape((pick_count(node),)))

def fuses(node:UOp) -> bool:
  """Whether a SCATTER or an ARGSORT takes its one-hot form, on any device."""
  work = one_hot_work(node)
  if node.op is Ops.ARGSORT: return work <= LAUNCH_WORK or node.max_shape[node.arg.axis] <= SHORT_SORT
  # beyond a chain, the one-hot form of an overwrite takes two kernels as well
  if node.arg.op is Ops.STORE and work and to_max_shape((pick_count(node),))[0] > LONGEST_CHAIN: return False
  return work <= LAUNCH_WORK or _shorter_side(node) <= FEW

def fuses_on_a_gpu(node:UOp) -> bool: return one_hot_work(node) <= LAUNCH_WORK or _shorter_side(node) <= FEW_ON_A_GPU

def searches_for_runs(bins:int, picks:int) -> bool:
  """On a GPU. A search reads a few indices for each bin, where placing the runs reads them all."""
  return bins * picks.bit_length() <= picks

# ***** a scatter on a CPU *****

class Split(NamedTuple):
  """How a scatter is cut into tasks, beyond the lanes before its axis."""
  workers: int = 1
  strips: int = 1   # of the lanes after the axis
  chunks: int = 1   # of the picks, each with bins of its own
  ranges: int = 1   # of the bins. each reads every index
  streams: int = 1  # of a chunk, taken in turns, so that a run of equal indices does not wait for its own sum
  idles: bool = False  # a range spends the rows of others in the cache

LARGE_TABLE = 2**20   # beyond this, a cache miss for each index costs more than a mispredicted branch
FEWEST_RANGES = 4     # that pay for those branches in a smaller table

def split(node:UOp, machine:Machine, shares_index:bool) -> Split:
  """`node` has one pick axis and fixed sizes. With `shares_index`, all lanes after the axis have the same one."""
  axis, picks, reduces = node.arg.axis, node.src[1].max_shape[node.arg.axis], node.arg.op is not Ops.STORE
  outer, bins, inner = prod(node.max_shape[:axis]), node.max_shape[axis], node.max_shape[axis+1:]
  workers = machine.threads(max(node.src[1].max_numel(), node.max_numel() * reduces))
  wanted, width = ceildiv(workers, outer), prod(inner)
  plan = Split(workers, streams=2 if reduces and width == 1 else 1)
  if reduces and wanted > 1 and wanted * bins <= picks: return plan._replace(chunks=wanted)
  if shares_index and width >= LINE_FLOATS: return plan._replace(ranges=wanted, idles=reduces and wanted > 1)
  strips = max((n for n in range(2, wanted+1) if inner and inner[0] % n == 0 and width >= n * LINE_FLOATS), default=1)
  if strips == 1 and (wanted >= FEWEST_RANGES or bins * width > LARGE_TABLE): return plan._replace(ranges=wanted)
  return plan._replace(strips=strips)

LONG_SUM = 1024      # a shorter one is off by a few ulp
SMALL_TABLE = 2**19  # beyond this, a table of float64 doubles the time
CROWDED = 16         # picks for each bin

def accumulator(node:UOp, machine:Machine) -> DType:
  """A serial float32 sum loses digits with every term, so it is kept in float64, unless its table is large and thinly filled."""
  if node.arg.op is Ops.STORE or node.dtype.itemsize == 8: return node.dtype
  if not node.is_floating_point(): return dtypes.int32 if node.dtype.itemsize < 4 else node.dtype
  is_long_sum = node.arg.op is Ops.ADD and node.src[1].max_shape[node.arg.axis] >= LONG_SUM and dtypes.float64 in machine.renderer.supported_dtypes()
  return dtypes.float64 if is_long_sum and node.max_numel() <= max(SMALL_TABLE, node.src[1].max_numel() // CROWDED) else dtypes.float32

# ***** the first few of a sort *****

MOST_SELECTED = 256  # each key that is better than those before it costs this many moves

def selects(node:UOp) -> bool:
  """Whether one kernel walks each lane. Otherwise it is narrowed down."""
  if node.device is None or Machine(node.device).is_gpu or not all_int(node.src[0].shape): return False
  return node.arg.count <= MOST_SELECTED and is_worth_narrowing(node) and node.max_numel() > 0

# ***** a radix sort *****

class Radix(NamedTuple):
  digit_bits: int
  passes: int
  chunks: int  # of a lane, which are counted apart
  workers: int

MOST_DIGIT_BITS = 8
SORT_TEAM, SORT_RUN = 64, 16  # the work items of a chunk, and the most keys of each

def radix(lanes:int, length:int, bits:int, machine:Machine) -> Radix:
  """On a CPU, no chunk has more counters than keys. On a GPU, those of all its items take half of the local memory."""
  counters = min(2**MOST_DIGIT_BITS, machine.local_bytes // 2 // (SORT_TEAM * 4) if machine.has_grid else length)
  passes = ceildiv(bits, counters.bit_length() - 1)
  if machine.has_grid: return Radix(ceildiv(bits, passes), passes, ceildiv(length, SORT_TEAM * SORT_RUN), workers=SORT_TEAM)
  workers = machine.threads(lanes * length)
  return Radix(ceildiv(bits, passes), passes, ceildiv(workers, lanes), workers)
