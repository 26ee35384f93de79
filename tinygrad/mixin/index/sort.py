# A sort is a gather by the order of unsigned keys.
from typing import Any, NamedTuple
from tinygrad.dtype import dtypes
from tinygrad.mixin.index import strong_uop
from tinygrad.uop.index import argsort, gather
from tinygrad.uop.ops import UOp
from tinygrad.uop.scan_tree import fresh

class _Keys(NamedTuple):
  values: UOp
  bits: int  # that are in use

def sort(x:Any, axis:int, descending:bool) -> tuple[Any, Any]:
  if x.max_shape[axis] <= 1: return x, x.const_like(0, dtypes.default_int)
  if x.max_shape[axis] > 2**31: raise OverflowError(f"int32 cannot index axis {axis} of {x.shape}")
  # both results read one copy, so they agree whichever is realized first, and whatever is then assigned to x or to the indices
  values = fresh(strong_uop(x)).contiguous()
  keys, bits = _keys(values, descending)
  order = argsort(keys, axis, bits).contiguous()
  # with its bounds known, the load needs no gate
  values = gather(values, order.clip(0, x.shape[axis] - 1), axis, unique=True)
  return x._wrap_uop(values.cast(x.dtype)), x._wrap_uop(fresh(order).cast(dtypes.default_int))

def sort_first(x:Any, axis:int, descending:bool, count:Any) -> tuple[Any, Any]:
  """At least the first `count` of the sorted values and indices."""
  if not isinstance(count, int) or not isinstance(length:=x.shape[axis], int) or not 0 < 2 * count < length <= 2**31: return sort(x, axis, descending)
  keys, bits = _keys(values:=strong_uop(x).contiguous(), descending)
  order = argsort(keys, axis, bits, count).contiguous()
  values = gather(values, order.clip(0, length - 1), axis, unique=True).contiguous()
  # only a kernel folds this select, so the indices wait for the values. whichever is realized first, an assign to x then changes neither
  return x._wrap_uop(values.cast(x.dtype)), x._wrap_uop(values.ne(0).where(order, order).cast(dtypes.default_int))

# ***** keys *****

def _keys(x:UOp, descending:bool) -> _Keys:
  keys, bits = _float_keys(x.detach()) if x.is_floating_point() else _int_keys(x)
  return _Keys(keys ^ (2**bits - 1) if descending else keys, bits)

def _int_keys(x:UOp) -> _Keys:
  if x.dtype == dtypes.bool: return _Keys(x.cast(dtypes.uint32), 1)
  if x.dtype.itemsize < 4: return _Keys((x.cast(dtypes.int32) - x.dtype.min).cast(dtypes.uint32), x.dtype.bitsize)
  return _Keys(x.bitcast(dtypes.uint64 if x.dtype.itemsize == 8 else dtypes.uint32) ^ -x.dtype.min, x.dtype.bitsize)

def _float_keys(x:UOp) -> _Keys:
  """-0.0 gets the key of 0.0, and every NaN the largest."""
  wide, unsigned = (dtypes.float64, dtypes.uint64) if x.dtype.itemsize == 8 else (dtypes.float32, dtypes.uint32)
  exponent, mantissa = dtypes.finfo(wide)
  raw, sign, infinity = x.cast(wide).bitcast(unsigned), 1 << (exponent + mantissa), (2**exponent - 1) << mantissa
  magnitude = raw & (sign - 1)
  keys = (magnitude > infinity).where(2*sign - 1, (raw < sign).where(sign + magnitude, sign - magnitude))
  unused = mantissa - dtypes.finfo(x.dtype)[1]
  return _Keys(keys >> unused, wide.bitsize - unused)
