"""A scan that restarts at marked positions, and a sum over runs of equal ids."""
from typing import Any, Callable
from tinygrad import Tensor, UOp
from tinygrad.uop.ops import KernelInfo

def segmented_scan(xs:Any, starts:Tensor, fn:Callable[[Any, Any], Any], axis:int=0) -> Any:
  """Scans `xs` with `fn`, starting afresh wherever `starts` is true. `starts` has the leaves' leading axes, up to `axis` at least."""
  def choose(restart:Tensor, fresh:Any, joined:Any) -> Any:
    if isinstance(fresh, dict): return {key: choose(restart, value, joined[key]) for key, value in fresh.items()}
    if isinstance(fresh, (tuple, list)): return [choose(restart, *pair) for pair in zip(fresh, joined, strict=True)]
    return restart.reshape(restart.shape + (1,) * (fresh.ndim - restart.ndim)).where(fresh, joined)
  def join(left:tuple[Tensor, Any], right:tuple[Tensor, Any]) -> tuple[Tensor, Any]:
    return left[0] | right[0], choose(right[0], right[1], fn(left[1], right[1]))
  return Tensor.associative_scan((starts.bool(), xs), join, axis)[1]

def _move_rows(out:UOp, x:UOp, rows:UOp, gather:bool=False) -> UOp:
  """out[rows[i]] = x[i], or with `gather` out[i] = x[rows[i]], skipping negative rows. Tensor.scatter would compare every pair."""
  def kernel(out:UOp, x:UOp, rows:UOp) -> UOp:
    i, j = UOp.range(rows.shape[0], 0), UOp.range(width := x.shape[1], 1)
    row = rows[i].cast(i.dtype)
    here, there = i * width + j, (row * width + j).valid((row >= 0) & (row < (x if gather else out).shape[0]))
    store = out.flatten()[here if gather else there].store(x.flatten()[there if gather else here])
    # no row is named twice, so threads may overlap
    return store.end(i, j).sink(arg=KernelInfo(independent=True))
  return out.custom_kernel(x, rows, fxn=kernel, grad_fxn=_gather_gradient if gather else _scatter_gradient)[0]

def _scatter_gradient(dy:UOp, call:UOp) -> tuple[UOp|None, ...]: return _move_back(dy, call, gather=True)
def _gather_gradient(dy:UOp, call:UOp) -> tuple[UOp|None, ...]: return _move_back(dy, call, gather=False)

def _move_back(dy:UOp, call:UOp, gather:bool) -> tuple[UOp|None, ...]:
  _, x, rows = call.src[1:]
  return None, _move_rows(x.zeros_like(), dy, rows, gather), None

def segment_sum(values:Tensor, ids:Tensor, count:int, check:bool=True) -> Tensor:
  """Sums the rows of `values` by their sorted `ids` into `count` rows, in linear time. `check` reads the ids, so turn it off under TinyJit."""
  if ids.shape != values.shape[:1] or ids.is_floating_point(): raise ValueError(f"ids must be {values.shape[:1]} ints, got {ids.shape} {ids.dtype}")
  if check and ids.numel() and ((ids[1:] < ids[:-1]).any() | (ids[0] < 0) | (ids[-1] >= count)).item():
    raise ValueError(f"ids must be sorted and lie in [0, {count})")
  out = Tensor.zeros(count, *values.shape[1:], dtype=values.dtype, device=values.device)
  if values.numel() == 0 or count == 0: return out
  changes = ids[1:] != ids[:-1]
  totals = segmented_scan(values, changes.pad((1, 0), value=True), Tensor.add).reshape(len(values), -1)
  rows = changes.pad((0, 1), value=True).where(ids.int(), -1)
  return Tensor(_move_rows(out.reshape(count, -1).uop, totals.uop, rows.uop)).reshape(out.shape)

if __name__ == "__main__":
  x = Tensor([1, 2, 3, 4, 5])
  print("values          ", x.tolist())
  print("segmented sum   ", segmented_scan(x, Tensor([1, 0, 0, 1, 0]), Tensor.add).tolist())
  print("sums by 0,0,0,2,2", segment_sum(x, Tensor([0, 0, 0, 2, 2]), 3).tolist())
