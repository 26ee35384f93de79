# Calls a scan's `fn` so that it can neither read nor change the tensors behind its operands.
from typing import Any, Callable
from tinygrad.dtype import strong_dtype
from tinygrad.mixin.immutable import immutable
from tinygrad.mixin.nested import named_leaves, nest
from tinygrad.uop.axis import put
from tinygrad.uop.one_hot import in_a_step
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan_tree import Combine

PLACEHOLDER = "scan operand"

def placeholders(xs:list[UOp], axis:int, length:int) -> list[UOp]:
  return [UOp.param(next(UOp.unique_num), x.dtype, put(x.shape, axis, length), x.device, name=PLACEHOLDER) for x in xs]

def refuse_placeholder(param:UOp) -> None:
  if param.arg.name == PLACEHOLDER: raise IndexError("a scan's fn is traced, so it must not realize its operands or read their values")

def unshield(results:list[UOp], shields:list[UOp]) -> list[UOp]:
  """Takes the shields off the operands. An assign to what was computed from them becomes the assigned value."""
  pure = {u: u.src[0] for u in shields}
  for u in UOp.sink(*results).toposort(lambda u: u not in pure, enter_calls=False):
    if not any(s in pure for s in u.src): continue
    is_assign = u.op is Ops.AFTER and u.src[1].op is Ops.STORE and u.src[0] in pure and not u.src[0].base.has_buffer_identity(after_ok=True)
    pure[u] = pure[u.src[1]].src[1] if is_assign else u.replace(src=tuple(pure.get(s, s) for s in u.src))
    if u.op in GroupOp.Index and (plain:=in_a_step(pure[u])) is not None: pure[u] = plain
  return [pure.get(y, y) for y in results]

def on_uops(fn:Callable[[Any, Any], Any], like:Any) -> Combine:
  """Turns a function of two structures like `like` into a function of their leaves' UOps, and checks what it returns."""
  types: list[Any] = [type(x) for _,x in named_leaves(like, like, "input")]
  def wrap(side:list[UOp]) -> Any: return nest(like, (u if t is UOp else immutable(t)(u) for t,u in zip(types, side)))
  def combine(left:list[UOp], right:list[UOp]) -> list[UOp]:
    # an op that leaves the value alone shields the buffer behind an operand from an assign
    left, right = ([x.contiguous_backward() for x in side] for side in (left, right))
    results = dict(named_leaves(like, fn(wrap(left), wrap(right)), "fn's result"))
    for (name,y),x in zip(results.items(), right):
      if y.shape != x.shape: raise ValueError(f"{name} has shape {y.shape} for operands of shape {x.shape}")
      if strong_dtype(y.dtype) != x.dtype: raise TypeError(f"{name} has {y.dtype} for operands of {x.dtype}")
    return unshield([y._uop.cast(x.dtype) for y,x in zip(results.values(), right)], left + right)
  return combine
