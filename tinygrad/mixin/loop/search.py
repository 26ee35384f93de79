# searchsorted: a binary search is a loop over the bits of the result, and each value is a lane of it.
from typing import Any
from tinygrad.dtype import dtypes, least_upper_dtype, strong_dtype
from tinygrad.uop.index import gather
from tinygrad.uop.ops import Ops, UOp

FEW_EDGES = 32  # are all compared, which fuses

def searchsorted(edges:UOp, values:UOp, right:bool) -> UOp:
  dtype, count = strong_dtype(least_upper_dtype(edges.dtype, values.dtype)), edges.shape[-1]
  # a cast would wrap a Python int that is beyond all edges
  if values.op is Ops.CONST and dtypes.is_int(dtype) and not dtype.min <= values.val <= dtype.max:
    values, right = UOp.const(dtype.max if values.val > 0 else dtype.min), values.val > 0
  edges, values = edges.detach().cast(dtype), values.detach().cast(dtype)
  def precedes(edge:UOp, value:UOp) -> UOp: return ~_less(value, edge) if right else _less(edge, value)
  if edges.max_shape[-1] <= FEW_EDGES or 0 in values.shape:
    return precedes(edges if edges.ndim == 1 else edges.unsqueeze(-2), values.unsqueeze(-1)).sum(-1, dtype=dtypes.int32)

  def step(carry:tuple[UOp, UOp], bit:UOp) -> tuple[Any, None]:
    found, value = carry
    probe = found + (bit - 1)
    return (((probe < count) & precedes(gather(edges, probe, edges.ndim - 1), value)).where(found + bit, found), value), None
  bits = UOp.const(1, dtypes.int32) << UOp.arange(edges.max_shape[-1].bit_length(), dtype=dtypes.int32)
  return bits.scan(step, (values.const_like(0, dtypes.int32), values), reverse=True)[0][0]

def _less(a:UOp, b:UOp) -> UOp: return (a < b) | (b.isnan() & ~a.isnan()) if a.is_floating_point() else a < b
