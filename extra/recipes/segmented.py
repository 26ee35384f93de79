"""A scan that restarts at marked positions, and scans and sums by group."""
from typing import Any, Callable
from tinygrad import Tensor, dtypes

def segmented_scan(xs:Any, starts:Tensor, fn:Callable[[Any, Any], Any], axis:int=0) -> Any:
  """Scans `xs` with `fn`, starting afresh wherever `starts` is true. `starts` has the leaves' leading axes, up to `axis` at least."""
  def choose(restart:Tensor, fresh:Any, joined:Any) -> Any:
    if isinstance(fresh, dict): return {key: choose(restart, value, joined[key]) for key, value in fresh.items()}
    if isinstance(fresh, (tuple, list)): return [choose(restart, *pair) for pair in zip(fresh, joined, strict=True)]
    return restart.reshape(restart.shape + (1,) * (fresh.ndim - restart.ndim)).where(fresh, joined)
  def join(left:tuple[Tensor, Any], right:tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    return left[0] | right[0], choose(right[0], right[1], fn(left[1], right[1]))
  return Tensor.associative_scan((starts.bool(), xs), join, axis)[1]

def _rows(xs:Any, order:Tensor) -> Any:
  if isinstance(xs, dict): return {key: _rows(value, order) for key, value in xs.items()}
  if isinstance(xs, (tuple, list)): return getattr(xs, "_make", type(xs))(_rows(x, order) for x in xs)
  if xs.shape[:1] != order.shape: raise ValueError(f"groups have shape {order.shape}, but a leaf has {xs.shape}")
  return xs[order]

def grouped_scan(xs:Any, groups:Tensor, fn:Callable[[Any, Any], Any]) -> Any:
  """Scans the rows of `xs` that have the same value in `groups`, in their own order, and leaves each result in its row."""
  if groups.ndim != 1: raise ValueError(f"groups must have one axis, got {groups.shape}")
  keys, order = groups.sort()
  scanned = segmented_scan(_rows(xs, order), keys != keys.roll(1, 0), fn)
  return _rows(scanned, order.scatter(0, order, Tensor.arange(len(order))))

def segment_sum(values:Tensor, ids:Tensor, count:int, check:bool=True) -> Tensor:
  """Sums the rows of `values` by their `ids` into `count` rows. `check` reads the ids, so turn it off under TinyJit."""
  if ids.shape != values.shape[:1] or ids.is_floating_point(): raise ValueError(f"ids must be {values.shape[:1]} ints, got {ids.shape} {ids.dtype}")
  if ids.dtype == dtypes.bool: ids = ids.int()
  if check and 0 not in ids.shape and not 0 <= ids.min().item() <= ids.max().item() < count: raise ValueError(f"ids must lie in [0, {count})")
  zeros = Tensor.zeros(count, *values.shape[1:], dtype=values.dtype, buffer=False)
  index = ids.reshape(ids.shape + (1,) * (values.ndim - 1)).expand(values.shape)
  return zeros.scatter_reduce(0, index, values, "sum").cast(values.dtype)

if __name__ == "__main__":
  x, ids = Tensor([1, 2, 3, 4, 5]), Tensor([2, 0, 0, 2, 0])
  print("values       ", x.tolist())
  print("segmented sum", segmented_scan(x, Tensor([1, 0, 0, 1, 0]), Tensor.add).tolist())
  print("ids          ", ids.tolist())
  print("cumsum by id ", grouped_scan(x, ids, Tensor.add).tolist())
  print("sums by id   ", segment_sum(x, ids, 3).tolist())
