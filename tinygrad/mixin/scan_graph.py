# Reduces every scan to an inclusive one of at least two elements.
from tinygrad.mixin.scan_operands import placeholders
from tinygrad.mixin.scan_trace import traced_scan
from tinygrad.uop.axis import delay, extend, head, is_head
from tinygrad.uop.ops import UOp
from tinygrad.uop.scan_tree import Combine, fresh

def scan(xs:list[UOp], fn:Combine, axis:int, reverse:bool, initial:list[UOp]|None=None, exclusive:bool=False) -> list[UOp]:
  # a bad fn fails here, whatever the length. one that shortens its batch passes at 1, and one that squeezes it passes at 2
  for length in (2, 1): fn(placeholders(xs, axis, length), placeholders(xs, axis, length))
  n = xs[0].shape[axis]
  if n == 0: return [fresh(x) for x in xs]
  if any(isinstance(x.device, tuple) and x.axis == axis for x in xs):
    from tinygrad.mixin.scan_sharded import scan_across_devices
    return scan_across_devices(xs, fn, axis, reverse, initial, exclusive)
  if initial is not None: xs = _start_from(initial, xs, fn, axis, reverse, exclusive)
  return [fresh(x) for x in xs] if n == 1 else traced_scan(xs, fn, axis, reverse)

def _start_from(initial:list[UOp], xs:list[UOp], fn:Combine, axis:int, reverse:bool, exclusive:bool) -> list[UOp]:
  """The input whose plain scan is the scan of `xs` from `initial`."""
  heads = initial if exclusive else fn(initial, [head(x, axis, reverse) for x in xs])
  rests = [delay(x, axis, reverse) for x in xs] if exclusive else xs
  # a head is padded and not broadcast, or its gradient would be a sum over the whole axis
  return [is_head(x, axis, reverse).where(extend(h, axis, x.shape[axis]-1, reverse), x) for h,x in zip(heads, rests)]
