# A matmul is a sum of a product whose operands are broadcast.
from tinygrad.dtype import dtypes
from tinygrad.uop.ops import Ops, UOp

def product_of(reduce:UOp) -> UOp|None:
  """The MUL that `reduce` adds up in float32 or float64."""
  is_sum = reduce.op is Ops.REDUCE and reduce.arg[0] is Ops.ADD and reduce.dtype in (dtypes.float32, dtypes.float64)
  return product_behind(reduce.src[0]) if is_sum else None

def product_behind(term:UOp) -> UOp|None:
  """The MUL that `term` is, in this or another layout and perhaps a narrower float."""
  while term.op in (Ops.RESHAPE, Ops.PERMUTE) or _widens(term): term = term.src[0]
  return term if term.op is Ops.MUL and term.dtype in dtypes.floats else None

def _widens(u:UOp) -> bool: return u.op is Ops.CAST and u.src[0].dtype in dtypes.floats and u.src[0].dtype.bitsize < u.dtype.bitsize
