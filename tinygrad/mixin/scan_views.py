# Realizing a view stores all that it is a view of. For one step of a scan, that would be the state at every step.
import weakref
from typing import Any, Iterable
from tinygrad.uop.ops import Ops, UOp

def _is_small(view:UOp) -> bool:
  """Whether it is a view of a scan's result that is no larger than one step."""
  result = view.base.src[0] if view.base.op is Ops.CAST else view.base
  if result.op is not Ops.GETTUPLE or result.src[0].op is not Ops.SCAN: return False
  return view.max_numel() * result.max_shape[result.src[0].arg.axis] <= result.max_numel()

def store_steps_alone(tensors:Iterable[Any], live:Iterable[weakref.ref]) -> None:
  """Gives each such tensor a buffer of its own, unless a live one could tell that they no longer share memory."""
  for t in [t for t in tensors if _is_small(t.uop)]:
    others = (other for ref in list(live) if (other:=ref()) is not None and other is not t)
    if not any(other.uop.base is t.uop.base for other in others): t.uop = t.uop.contiguous()
