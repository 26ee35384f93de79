# Whether a scan's readouts become a loop, and in how many chunks. None of it changes a result, beyond rounding.
from tinygrad.helpers import all_int, ceildiv, prod
from tinygrad.schedule.kernel.machine import FULL_ITEMS, Machine
from tinygrad.schedule.loop.cost import Work
from tinygrad.schedule.scan.plan import Saving, drifts, pools, rounds_as_a_loop
from tinygrad.uop.loop import Loop
from tinygrad.uop.ops import UOp, sint_to_uop

FEWEST_LANES = 8

def reads_out(scan:UOp, is_compared:bool) -> bool:
  """Whether it is worth not storing the states."""
  if scan.device is None: return False
  shape, axis, machine = scan.src[0].shape, scan.arg.axis, Machine(scan.device)
  if not all_int(lanes:=shape[:axis] + shape[axis+1:]) or machine.small_stack or machine.is_gpu != machine.has_grid: return False
  if prod(lanes) < FEWEST_LANES or scan.src[0].max_shape[axis] <= 2 or pools(scan, Saving.NONE) or drifts(scan): return False
  return not is_compared or rounds_as_a_loop(scan, machine)

MOST_CELLS_PER_ITEM = 64
LEAST_CHUNK = 64  # for each scan that stores totals. those of shorter chunks would take too much memory

def fits_arguments(loop:Loop) -> bool:
  """With one to spare, for a CPU's large arrays or for checkpoints."""
  read = {x.base for x in loop.sources if x.device is not None}
  return Machine(loop.device).takes(len(read) + len(loop.outputs) + 1, len({*loop.closed()[1], *sint_to_uop(loop.length).variables()}))

def is_worth_running(loop:Loop) -> bool:
  """On a GPU, the states are stored if neighbouring items would read a tensor as large as they are with a stride."""
  if not fits_arguments(loop): return False
  return not Machine(loop.device).is_gpu or all(x.innermost == x.axes[-1] for x in Work(loop).full_streams if x.axes)

def gpu_chunk(scan:UOp, scans:int, reduced_cells:int) -> int:
  """A GPU with too few lanes to fill it also runs chunks of the axis side by side. 0 is no chunks. An item takes the cells of one reduce."""
  x, length = scan.src[0], scan.src[0].shape[scan.arg.axis]
  if not Machine(scan.device).is_gpu or not isinstance(length, int): return 0
  steps_per_item = x.max_numel() // min(reduced_cells, MOST_CELLS_PER_ITEM) // FULL_ITEMS
  # a scan and its gradient give each item half the cells, which may fill it after all
  if scans * steps_per_item > length: return 0
  longest = 1 << (max(scans * LEAST_CHUNK, steps_per_item).bit_length() - 1)
  return ceildiv(length, ceildiv(length, longest)) if 2 * longest <= length else 0
