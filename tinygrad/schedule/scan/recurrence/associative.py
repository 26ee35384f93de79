# Picks the lowering of an associative body on slices.
import math
from enum import Enum
from typing import Callable
from tinygrad.schedule.scan.plan import FULL_LANES, SHORT_LANE, local_bytes, max_buffers, renderer
from tinygrad.schedule.scan.recurrence import plan
from tinygrad.uop.recurrence import Recurrence

class Lowering(Enum):
  LOOP = "a loop"
  CHUNKS = "loops over chunks"
  TREE = "a tree"

GRADIENT_GROWTH = 3      # a gradient's step takes this many times the buffers and the arrays
CHUNKS_OVERHEAD = 2**19  # three more launches, in ops

def chunk_length(length:int) -> int: return math.isqrt(length) + 1

def choose(loop:Recurrence, chunk_totals:Callable[[], Recurrence], for_gradient:bool) -> Lowering:
  from tinygrad.schedule.rangeify import DEVICE_MAX_BUFS
  if loop.device is None: return Lowering.LOOP
  ren, growth = renderer(loop.device), GRADIENT_GROWTH if for_gradient else 1
  buffers = 2 * len(loop.carry) + sum(x.device is not None for x in loop.captured)
  if growth * buffers > max_buffers(loop.device, DEVICE_MAX_BUFS): return Lowering.TREE
  may_chunk = isinstance(loop.length, int) and loop.length > SHORT_LANE and not for_gradient
  if not ren.has_local:
    pays = may_chunk and 2 * plan.cpu_time(chunk_totals(), ren) + CHUNKS_OVERHEAD < plan.cpu_time(loop, ren)
    return Lowering.CHUNKS if pays else Lowering.LOOP
  items, array_bytes = plan.gpu_load(loop, ren)
  if growth * array_bytes > local_bytes(ren): return Lowering.TREE
  if items >= FULL_LANES or loop.inputs[0].steps.max_shape[0] <= SHORT_LANE: return Lowering.LOOP
  return Lowering.CHUNKS if may_chunk else Lowering.TREE
