# Traces `fn`, and makes a SCAN of the trace if the scheduler can run it.
from tinygrad.dtype import dtypes
from tinygrad.helpers import dedup
from tinygrad.mixin.scan_operands import placeholders
from tinygrad.mixin.scan_pointwise import is_pointwise, pointwise_scan
from tinygrad.mixin.scan_slices import can_batch, slice_scan
from tinygrad.uop.ops import UOp
from tinygrad.uop.scan import Body, is_const, operands
from tinygrad.uop.scan_tree import Combine, tree

def traced_scan(xs:list[UOp], fn:Combine, axis:int, reverse:bool) -> list[UOp]:
  trace, ops = _trace(xs, fn, axis)
  if all(map(is_pointwise, ops)): return pointwise_scan(xs, trace, axis, reverse)
  if can_batch(xs, trace, ops): return slice_scan(xs, trace, axis, reverse)
  return tree(xs, fn, axis, reverse)

def _trace(xs:list[UOp], fn:Combine, axis:int) -> tuple[Body, list[UOp]]:
  """One step of `fn`, with the tensors that it captures as constants, and the ops that it runs on its operands."""
  left, right = placeholders(xs, axis, 1), placeholders(xs, axis, 1)
  results, traced = fn(left, right), dict.fromkeys(left + right)
  for u in UOp.sink(*results).backward_slice:
    if any(s in traced for s in u.src): traced[u] = None
  ops = list(traced)[len(left + right):]
  outside = dedup(u for u in (*results, *(s for op in ops for s in operands(op))) if u not in traced and u._shape is not None)
  # a constant with a float dtype is captured like any tensor, since it can be asked for its gradient
  captured = [u for u in outside if not is_const(u) or (u.is_floating_point() and u.dtype not in dtypes.weaks)]
  return Body(tuple(left), tuple(right), tuple(results), tuple(captured)), ops
