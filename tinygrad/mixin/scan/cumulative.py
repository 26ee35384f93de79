# The cumulative ops that scan more than one leaf.
from typing import Any, NamedTuple
from tinygrad.dtype import dtypes, least_upper_dtype
from tinygrad.mixin.scan import ScanMixin

class _Max(NamedTuple):
  """The maximum of a span."""
  value: Any
  offset: Any
  length: Any

def _first_max(a:_Max, b:_Max) -> _Max:
  # the earlier span keeps a tie, and the first NaN wins
  later = ((a.value < b.value) | b.value.isnan()) & ~a.value.isnan()
  return _Max(later.where(b.value, a.value), later.where(a.length + b.offset, a.offset), a.length + b.length)

def cummax(x:Any, axis:int) -> tuple[Any, Any]:
  if x.ndim and x.max_shape[x._resolve_dim(axis)] > 2**31: raise OverflowError(f"int32 cannot index axis {axis} of {x.shape}")
  zeros = x.isnan().cast(dtypes.int32) * 0  # on the device and the shards of x, and never stored
  best = ScanMixin.associative_scan(_Max(x, zeros, zeros + 1), _first_max, axis)  # type: ignore[arg-type]
  return best.value, best.offset

class _LogSum(NamedTuple):
  """The log of a span's sum of exp(x), as peak + log(total). A running logaddexp would stall once a term is below its last bit."""
  peak: Any
  total: Any

def _add_scaled(a:_LogSum, b:_LogSum) -> _LogSum:
  later = (a.peak < b.peak) | b.peak.isnan()
  # equal peaks are not subtracted, as they may be infinite
  scale = a.peak.ne(b.peak).where(later.where(a.peak - b.peak, b.peak - a.peak), 0).exp()
  # a NaN scales both sides, so that it reaches the gradient of each
  kept = later.where(b.total, a.total) * scale.isnan().where(scale, 1)
  return _LogSum(later.where(b.peak, a.peak), later.where(a.total, b.total) * scale + kept)

def logcumsumexp(x:Any, axis:int) -> Any:
  if x.ndim == 0: return x
  wide = x.cast(least_upper_dtype(x.dtype, dtypes.float32))
  # each term is exp(x-x), which is 1. it is written out so that the gradient flows through the totals and not through the peaks
  terms = wide.isnan().where(wide, wide.isfinite().where(wide - wide.detach(), 0).exp())
  peak, total = ScanMixin.associative_scan(_LogSum(wide.detach(), terms), _add_scaled, axis)  # type: ignore[arg-type]
  # a NaN goes around the log, whose derivative would turn a zero gradient into NaN
  log = total.isnan().where(total, total.isnan().where(1, total).log())
  return (log + peak.detach()).cast(x.sum().exp().dtype)
