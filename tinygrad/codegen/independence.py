# A kernel's THREAD launches may overlap if none of them touches an element that another one writes.
import math
from dataclasses import replace
from tinygrad.dtype import AddrSpace
from tinygrad.uop.ops import AxisType, Ops, UOp

def _is_launch_constant(u:UOp) -> bool: return not u.op_in_backward_slice_with_self(Ops.RANGE, Ops.INDEX)

def _separates(index:UOp, thread:UOp) -> bool:
  """Whether two threads never compute the same index: the thread must be a digit of it, which no smaller or larger term reaches."""
  terms = [t for t in index.get_idx().split_uop(Ops.ADD) if not _is_launch_constant(t)]
  if (own:=next((t for t in terms if t.pop_const(Ops.MUL)[0] is thread), None)) is None: return False
  terms.remove(own)
  stride = abs(own.const_factor())
  reach = sum(t.vmax - t.vmin for t in terms if abs(t.const_factor()) <= stride)
  period = math.gcd(*[t.const_factor() for t in terms if abs(t.const_factor()) > stride])
  return reach < stride and (period == 0 or reach + stride * thread.vmax < period)

def _is_independent(sink:UOp) -> bool:
  uops = sink.toposort()
  if (thread:=next((u for u in uops if u.op is Ops.RANGE and u.arg[-1] is AxisType.THREAD), None)) is None: return False
  # these can do anything with a pointer
  if any(u.op in (Ops.CUSTOM, Ops.CUSTOMI, Ops.CALL, Ops.INS) for u in uops): return False
  for dest in (u.src[0] for u in uops if u.op is Ops.STORE and u.src[0].addrspace is not AddrSpace.REG):
    if dest.op is not Ops.INDEX or len(dest.src) != 2 or not _separates(dest.src[1], thread): return False
    accesses = [u for u in uops if u.op not in (Ops.AFTER, Ops.SINK) and any(_is_buffer(s, dest.buf_uop) for s in u.src)]
    if not all(u.op is Ops.INDEX and u.src[1].get_idx() is dest.src[1].get_idx() for u in accesses): return False
  return True

def _is_buffer(u:UOp, buffer:UOp) -> bool: return u is buffer or (u.op is Ops.AFTER and _is_buffer(u.src[0], buffer))

def mark_independent(sink:UOp, promised:bool) -> UOp:
  return sink.replace(arg=replace(sink.arg, independent=True)) if sink.arg is not None and (promised or _is_independent(sink)) else sink
