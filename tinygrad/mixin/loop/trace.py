# Calls the `fn` of Tensor.scan once, checks what it returns, and makes a Loop of that.
from typing import Any, Callable, Iterable
from tinygrad.dtype import dtypes, least_upper_dtype, strong_dtype
from tinygrad.mixin.scan import check_same, named_leaves, nest, operand, unshield
from tinygrad.uop.loop import Carry, Input, Keep, Loop, Output, steps_first
from tinygrad.uop.one_hot import in_a_step
from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.scan_tree import PLACEHOLDER

class _Nested:
  """The leaves of a structure, as UOps. A Python scalar is a 0-d tensor, and None is no leaf."""
  def __init__(self, value:Any, name:str, like:Any):
    self.value = value
    self.all = dict(named_leaves(like, value, name, (int, float, type(None)), "initial"))
    self.leaves = {name: UOp.const(x) if isinstance(x, (int, float)) else x._uop for name,x in self.all.items() if x is not None}

  def of(self, leaves:Iterable[Any]) -> Any:
    rest = iter(leaves)
    return nest(self.value, (None if x is None else next(rest) for x in self.all.values()))

def _strong(x:UOp) -> UOp: return x.cast(strong_dtype(x.dtype))

def traced_loop(xs:Any, fn:Callable[[Any, Any], Any], initial:Any, axis:int, y_axis:int, reverse:bool) -> tuple[Any, Any]:
  inputs, carry = _Nested(xs, "input", xs), _Nested(initial, "initial", initial)
  first, leaves = next(iter(inputs.all.values())), inputs.leaves | carry.leaves
  check_same("the leaves differ in device", leaves, devices:=[x.device for x in leaves.values()])
  device = next((d for d in devices if d is not None), None)
  def placeholder(x:UOp, shape:tuple) -> UOp: return UOp.param(next(UOp.unique_num), x.dtype, shape, device, name=PLACEHOLDER)
  steps = [_strong(steps_first(x.reshape(x.shape or (1,)), axis)) for x in inputs.leaves.values()]
  starts = [_strong(x) for x in carry.leaves.values()]
  current, before = [placeholder(x, x.shape[1:]) for x in steps], [placeholder(x, x.shape) for x in starts]

  # an op that leaves the value alone shields an operand from an assign
  shields = {p: p.contiguous_backward() for p in before + current}
  def shielded(p:UOp) -> Any: return operand(first, shields[p])
  returned = fn(carry.of(map(shielded, before)), inputs.of(map(shielded, current)))
  if not isinstance(returned, (tuple, list)) or len(returned) != 2:
    raise ValueError(f"fn must return a pair (carry, y), got {type(returned).__name__}" + _count(returned))
  results, ys = _next_carry(returned[0], carry, before), _Nested(returned[1], "fn's y", returned[1])
  outputs = [Output(Keep.LAST, p) for p in before] + [_stacked(name, y, y_axis) for name,y in ys.leaves.items()]

  loop = Loop(tuple(map(Carry, before, starts, results)), tuple(map(Input, current, steps)), tuple(outputs), steps[0].shape[0], reverse, device, axis)
  if loop.values: loop = loop.with_values(unshield(loop.values, list(shields.values())))
  loop = loop.with_values(in_a_step(loop.values, loop.varying))
  _check_step(loop)
  found = [first._wrap_uop(y) for y in loop.differentiable()]
  return carry.of(found[:len(before)]), ys.of(found[len(before):])

def _count(x:Any) -> str: return f" of {len(x)} items" if isinstance(x, (tuple, list, dict)) else ""

def _next_carry(returned:Any, initial:_Nested, params:list[UOp]) -> list[UOp]:
  carry = _Nested(returned, "fn's carry", initial.value)
  for (name,y),x in zip(carry.all.items(), initial.all.values()):
    if (y is None) != (x is None): raise ValueError(f"{name} is {y!r} where initial has {x!r}")
  for (name,y),x in zip(carry.leaves.items(), params):
    if y.shape != x.shape: raise ValueError(f"{name} has shape {y.shape} where initial has {x.shape}")
    dtype = least_upper_dtype(y.dtype, x.dtype) if y.dtype in dtypes.weaks else y.dtype
    if dtype != x.dtype: raise TypeError(f"{name} has {strong_dtype(y.dtype)} where initial has {x.dtype}")
  return [y.cast(x.dtype) for y,x in zip(carry.leaves.values(), params)]

def _stacked(name:str, y:UOp, axis:int) -> Output:
  if not -y.ndim - 1 <= axis <= y.ndim: raise ValueError(f"{name} of shape {y.shape} cannot be stacked at {axis=}")
  return Output(Keep.EVERY, _strong(y), axis % (y.ndim + 1))

def _check_step(loop:Loop) -> None:
  if any(u.op is Ops.STORE for u in loop.varying): raise ValueError("a scan's fn is traced, so it must not write its operands into a buffer")
