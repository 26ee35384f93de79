# Moves a CPU task's large arrays off the stack, which may be as small as 128 KB, into a buffer with a part for each thread.
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import round_up
from tinygrad.schedule.scan.builder import Builder, new_buffer
from tinygrad.schedule.scan.plan import LINE_LANES
from tinygrad.uop.axis import cut
from tinygrad.uop.ops import Ops, UOp

def spilled(k:Builder, done:UOp, room:int, thread:UOp, device:str|tuple[str, ...]|None) -> UOp:
  """The smallest arrays stay, in `room` bytes."""
  offsets: dict[UOp, int] = {}
  sizes: dict[DType, int] = {}
  for array in sorted((u for u in done.toposort() if u.op is Ops.BUFFER and u.addrspace is AddrSpace.REG), key=UOp.nbytes):
    room -= array.nbytes()
    if room >= 0 or array.max_numel() == 1: continue
    offsets[array] = sizes.get(array.dtype, 0)
    sizes[array.dtype] = offsets[array] + round_up(array.max_numel(), LINE_LANES)

  buffers = {dtype: new_buffer(UOp.const(0, dtype), ((int(thread.vmax) + 1) * size,), device).base for dtype,size in sizes.items()}
  starts = {array: k.element(buffers[array.dtype], (thread * sizes[array.dtype] + offset,)) for array,offset in offsets.items()}
  return done.substitute({array: cut(start.src[0], 0, start.src[1], array.max_numel()) for array,start in starts.items()}, walk=True)
