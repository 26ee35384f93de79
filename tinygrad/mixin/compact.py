# masked_select: a cumsum of the mask gives each kept element its slot, and one kernel moves it there.
from typing import Any
from tinygrad.mixin.index import strong_uop
from tinygrad.uop.index import overwrite
from tinygrad.uop.ops import sint
from tinygrad.uop.scan_tree import fresh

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
    return x._wrap_uop(overwrite(filled, slots._uop, values, 0, unique=True))
  count = abs(int(slots[-1].item()) + 1)
  # any count fits, so that the kernel is compiled once
  return x._wrap_uop(fresh(overwrite(values.const_like(0), slots._uop, values, 0, unique=True).shrink_to(count)))
