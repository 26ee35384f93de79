# gather, scatter and indexing by tensors, after their checks. The arguments are all Tensors or all UOps.
import math
from typing import Any, Callable
from tinygrad.dtype import dtypes, strong_dtype
from tinygrad.helpers import argsort, prod
from tinygrad.uop import index as nodes
from tinygrad.uop.axis import put
from tinygrad.uop.ops import GroupOp, Ops, UOp, _broadcast_shape, resolve, sint, to_max_shape
from tinygrad.uop.scan_tree import PLACEHOLDER, fresh

def strong_uop(x:Any) -> UOp: return x._uop.cast(strong_dtype(x.dtype))

def as_index(index:Any) -> Any:
  if not dtypes.is_int(index.dtype): raise RuntimeError(f"index must be an int tensor, got {index.dtype}")
  return index._wrap_uop(nodes.signed(strong_uop(index)))

def _lanes(x:Any, axis:int, index:Any) -> UOp:
  """Those lanes of `x` that `index` has."""
  if x.ndim == 0: raise IndexError("a 0-d tensor has no axis to index")
  return strong_uop(x).shrink_to(put(index.shape, axis, None))

def gather(x:Any, axis:int, index:Any) -> Any: return x._wrap_uop(nodes.gather(_lanes(x, axis, index), as_index(index)._uop, axis))

# ***** x[indices] *****

class Selection:
  """The `axes` of `x` as one axis of a table, and their `indices` as one index."""
  def __init__(self, x:Any, axes:list[int], indices:list[Any]):
    self.x = x
    # as in numpy, the picks of axes that are not adjacent come first
    self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [d for d in range(x.ndim) if d not in axes]
    before, after = others[:self.axis], others[self.axis:]
    # a sharded axis has to lead those that it is merged with
    merged = sorted(axes, key=lambda d: d != x._uop.axis) if isinstance(x.device, tuple) else axes
    self.order = (*before, *merged, *after)

    outer, sizes, inner = (tuple(x.shape[d] for d in part) for part in (before, merged, after))
    self.table = strong_uop(x).permute(self.order).reshape((*outer, prod(sizes), *inner))
    index = _flat_index([as_index(indices[axes.index(d)])._uop for d in merged], sizes)
    self.index = index.reshape(index.shape + (1,)*len(inner)).expand((*outer, *index.shape, *inner))

  def read(self) -> Any: return self.x._wrap_uop(nodes.gather(self.table, self.index, self.axis))

  def write(self, value:Any) -> Any:
    if resolve(prod(shape:=_broadcast_shape(self.index.shape, value.shape)) != self.index.numel(), False):
      raise IndexError(f"cannot write a value of shape {value.shape} to a selection of shape {self.index.shape}")
    src = value._uop._broadcast_to(shape).reshape(self.index.shape)
    table = nodes.overwrite(self.table, self.index, src.cast(self.table.dtype), self.axis)
    return self.x._wrap_uop(table.reshape(tuple(self.x.shape[d] for d in self.order)).permute(argsort(self.order)))

def _flat_index(indices:list[UOp], sizes:tuple) -> UOp:
  if len(indices) == 1: return indices[0]
  dtype = dtypes.int64 if prod(to_max_shape(sizes)) > dtypes.int32.max else dtypes.int32
  flat = UOp.usum(*[index.cast(dtype) * prod(sizes[i+1:]) for i,index in enumerate(indices)])
  return UOp.uprod(*map(nodes.in_range, indices, sizes)).where(flat, -1)

# ***** scatter *****

def _in_lanes(x:Any, axis:int, index:Any, src:Any, update:Callable[[UOp, UOp, UOp], UOp]) -> Any:
  lanes = _lanes(x, axis, index)
  updated = update(lanes, as_index(index)._uop, strong_uop(src).shrink_to(index.shape))
  if lanes.shape == x.shape: return x._wrap_uop(updated)
  return x._wrap_uop(lanes.const_like(True, dtypes.bool).pad_to(x.shape).where(updated.pad_to(x.shape), strong_uop(x)))

def scatter(x:Any, axis:int, index:Any, src:Any) -> Any:
  return _in_lanes(x, axis, index, src, lambda table, index, src: nodes.overwrite(table, index, src, axis)).cast(x.dtype)

def scatter_reduce(x:Any, axis:int, index:Any, src:Any, reduce:str, include_self:bool) -> Any:
  if reduce not in ("sum", "prod", "mean", "amax", "amin"): raise RuntimeError(f"reduce must be sum, prod, mean, amax or amin, got {reduce!r}")
  return _in_lanes(x, axis, index, src, lambda table, index, src: _reduced(table, index, src, axis, reduce, include_self))

def _reduced(table:UOp, index:UOp, src:UOp, axis:int, reduce:str, include_self:bool) -> UOp:
  def into_bins(op:Ops, values:UOp) -> UOp: return nodes.accumulate(op, table.shape, index, values, axis)
  if _is_of_an_operand(table) and index.max_numel() < table.max_numel():
    # as a write of only the bins that it names, a step can make it in place
    named = _joined(nodes.gather(table, index, axis), src, lambda *args: nodes.gather(into_bins(*args), index, axis), reduce, include_self)
    if named.dtype == table.dtype: return nodes.overwrite(table, index, named, axis)
  return _joined(table, src, into_bins, reduce, include_self)

def _is_of_an_operand(x:UOp) -> bool:
  """Whether it is an operand of a traced function, after views, copies and writes."""
  while x.op in GroupOp.Movement|{Ops.SCATTER, Ops.AFTER, Ops.STORE, Ops.CONTIGUOUS, Ops.CONTIGUOUS_BACKWARD}:
    x = x.src[1 if x.op in (Ops.AFTER, Ops.STORE) else 0]
  return x.op is Ops.PARAM and x.arg.name == PLACEHOLDER

def _joined(table:UOp, src:UOp, into_bins:Callable[[Ops, UOp], UOp], reduce:str, include_self:bool) -> UOp:
  join: Callable[[UOp, UOp], UOp]
  if reduce == "prod": result, join = into_bins(Ops.MUL, src.int() if src.dtype == dtypes.bool else src), UOp.mul
  elif reduce == "amax": result, join = _maxima(into_bins, src), UOp.maximum
  elif reduce == "amin": result, join = _maxima(into_bins, src._inverse())._inverse(), UOp.minimum
  else: result, join = into_bins(Ops.ADD, src.cast(src.sum().dtype)), UOp.add

  count = into_bins(Ops.ADD, src.const_like(1, dtypes.int32))
  result = join(result, table) if include_self else (count > 0).where(result, table)
  # maximum keeps a NaN on its left only
  if include_self and reduce in ("amax", "amin") and table.is_floating_point(): return table.isnan().where(table, result)
  if reduce != "mean": return result
  return result / (count + 1 if include_self else count.maximum(1))

def _maxima(into_bins:Callable[[Ops, UOp], UOp], src:UOp) -> UOp:
  """Whether a MAX keeps a NaN depends on how its terms are grouped, so those are counted apart."""
  if not src.is_floating_point(): return into_bins(Ops.MAX, src)
  nans = into_bins(Ops.ADD, src.isnan().int())
  return (nans > 0).where(math.nan, into_bins(Ops.MAX, src.isnan().where(src.dtype.min, src)))

# ***** masked_select: a cumsum of the mask gives each kept element its slot, and one kernel moves it there *****

MAX_ONE_HOT = 256  # shorter input keeps the form that fuses and folds

def should_compact(x:Any, mask:Any, size:sint|None) -> bool:
  """The kernel needs a fixed length, something to write, and a place to store it."""
  if not isinstance(x.numel(), int) or (x.device or mask.device) is None: return False
  if isinstance(size, int) and size <= 0: return False
  return x.numel() > MAX_ONE_HOT

def compact(x:Any, mask:Any, size:sint|None, fill_value:Any) -> Any:
  values, counts = strong_uop(x), mask.cumsum()
  # a dropped element's slot is negative, and still tells the count
  slots = mask.where(counts, -counts) - 1
  slots = (slots if slots._uop.axis is None else slots._wrap_uop(slots._uop.copy_to_device(slots.device))).contiguous()
  if size is not None:
    filled = x.ufix(fill_value)._uop.cast(values.dtype).expand((size,))
    return x._wrap_uop(nodes.overwrite(filled, slots._uop, values, 0, unique=True))
  count = abs(int(slots[-1].item()) + 1)
  # any count fits, so that the kernel is compiled once
  return x._wrap_uop(fresh(nodes.overwrite(values.const_like(0), slots._uop, values, 0, unique=True).shrink_to(count)))
