# Realizing a view stores all that it is a view of. For one step of a scan, that would be the state at every step.
import weakref
from typing import Any, Iterable
from tinygrad.uop.ops import GroupOp, UOp
from tinygrad.uop.scan import scans_read

def _is_small(view:UOp) -> bool:
  """Whether it is a view of a scan's result, or of elementwise ops on that, and no larger than one step."""
  size, whole = (view.max_numel(), view.base.max_numel()) if view.op in GroupOp.Movement else (0, 0)
  return size < whole and any(size * scan.src[0].max_shape[scan.arg.axis] <= whole for scan in scans_read(view))

def store_steps_alone(tensors:Iterable[Any], live:Iterable[weakref.ref]) -> None:
  """Gives each such tensor a buffer of its own, unless a live one could tell that they no longer share memory."""
  for t in [t for t in tensors if _is_small(t.uop)]:
    others = (other for ref in list(live) if (other:=ref()) is not None and other is not t)
    if not any(other.uop.base is t.uop.base for other in others): t.uop = t.uop.contiguous()
