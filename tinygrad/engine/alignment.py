# A GPU faults on a vector load that is not aligned. A schedule is cached for any arguments, so only a call knows if its views allow them.
from dataclasses import replace
from tinygrad.device import Buffer
from tinygrad.uop.ops import KernelInfo, Ops, UOp, buffers, sint

VECTOR_BYTES = 16

def with_alignment(linear:UOp) -> UOp: return linear.replace(src=tuple(map(_decided, linear.src)))

def _decided(call:UOp) -> UOp:
  sink = call.src[0] if call.op is Ops.CALL else call
  if not isinstance(sink.arg, KernelInfo) or sink.arg.aligned is not None: return call
  starts = [_start(u) for arg in call.src[1:] for u in arg.toposort()]
  aligned = all(isinstance(start, int) and start % VECTOR_BYTES == 0 for start in starts)
  return call.replace(src=(sink.replace(arg=replace(sink.arg, aligned=aligned)), *call.src[1:]))

def _start(u:UOp) -> sint:
  """In bytes: of a view in its buffer, or of a buffer that was made from a pointer."""
  if u.op is Ops.SHRINK: return u.marg[0][0] * u.dtype.itemsize
  if not isinstance(buffer:=buffers.get(u), Buffer): return 0
  return buffer.offset + (buffer.options is not None and buffer.options.external_ptr or 0)
