# masked_select in linear time: a cumsum of the mask gives each kept element its slot, and one kernel moves it there.
from dataclasses import replace
from typing import Any, Callable
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import unwrap
from tinygrad.uop.ops import KernelInfo, UOp, sint, to_max_shape
from tinygrad.uop.scan_tree import fresh, scratch

MAX_ONE_HOT = 256  # the one-hot form is quadratic, but it fuses and folds

def should_compact(x:Any, mask:Any, size:sint|None) -> bool:
  """The kernel needs a fixed length, something to write, and a place to store it."""
  if not isinstance(x.numel(), int) or size == 0 or (x.device or mask.device) is None: return False
  return x.numel() > MAX_ONE_HOT

def compact(x:Any, mask:Any, size:sint|None, fill_value:Any) -> Any:
  cls, dtype, device = type(x), strong_dtype(x.dtype), x.device or mask.device
  counts = mask.cumsum()
  # a dropped element's slot is negative, and still tells the count
  slots = x._wrap_uop(_moved_to((mask.where(counts, -counts) - 1)._uop, device).contiguous())
  count = (slots[-1] + 1).abs()
  if size is None:
    # any count fits, so that the kernel is compiled once
    out, size = UOp.empty(x.shape, dtype=dtype, device=device), int(count.item())
  else: out = UOp.full(to_max_shape((size,)), 0, dtype=dtype, device=device)
  kept = x._wrap_uop(_scatter(out, x._uop, slots._uop))[:size]
  return (cls.arange(size) < count).where(kept, fill_value).cast(dtype)

def _scatter(out:UOp, x:UOp, slots:UOp) -> UOp:
  """Sets `out[slots[i]] = x[i]`, for the slots in range."""
  return _move("scatter", out, x, slots, lambda out, x, i, slot: out[_within(slot, out)].store(x[i]), _scatter_gradient)

def _gather(out:UOp, x:UOp, slots:UOp) -> UOp:
  """Sets `out[i] = x[slots[i]]`, or zero for a slot out of range."""
  return _move("gather", out, x, slots, lambda out, x, i, slot: out[i].store(x[_within(slot, x)]), _gather_gradient)

# these are not closures, since the schedule cache goes by the identity of a grad_fxn
def _scatter_gradient(dy:UOp, call:UOp) -> tuple[UOp|None, ...]: return _move_back(_gather, dy, call)
def _gather_gradient(dy:UOp, call:UOp) -> tuple[UOp|None, ...]: return _move_back(_scatter, dy, call)

def _move_back(move:Callable[[UOp, UOp, UOp], UOp], dy:UOp, call:UOp) -> tuple[UOp|None, ...]:
  _, x, slots = call.src[1:]
  return None, move(x.const_like(0).clone(x.device), dy, slots), None

def _moved_to(x:UOp, device:str|tuple[str, ...]) -> UOp:
  if x.device is None: return x.clone(device)
  return x if x.device == device and x.axis is None else x.copy_to_device(device)

def _within(slot:UOp, x:UOp) -> UOp: return slot.valid((slot >= 0) & (slot < x.shape[0]))

def _move(name:str, out:UOp, x:UOp, slots:UOp, store:Callable[[UOp, UOp, UOp, UOp], UOp], grad_fxn:Callable) -> UOp:
  def kernel(out:UOp, x:UOp, slots:UOp) -> UOp:
    i = UOp.range(slots.shape[0], 0)
    sink = store(out, x, i, slots[i].cast(i.dtype)).end(i).sink(arg=KernelInfo(aligned=False, independent=True))
    return sink.replace(arg=replace(sink.arg, name=f"{name}_{sink.key.hex()[:8]}"))
  x = scratch(_moved_to(x.cast(out.dtype), unwrap(out.device)))
  # tagged as scratch is, so that reading the result leaves its gradient whole
  return fresh(out.custom_kernel(x, slots, fxn=kernel, grad_fxn=grad_fxn)[0].rtag(()))
