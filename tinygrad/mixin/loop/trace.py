# Calls the functions of Tensor.scan and Tensor.while_loop on placeholders, checks what they return, and makes a Loop of that.
import contextlib
from dataclasses import replace
from typing import Any, Callable, Iterable, Iterator
from tinygrad.dtype import DType, dtypes, least_upper_dtype, strong_dtype
from tinygrad.mixin.loop.draws import Draws, warn_of_one_draw, watching
from tinygrad.mixin.scan import check_same, named_leaves, nest, operand, unshield
from tinygrad.uop.lanes import same_size
from tinygrad.uop.loop import Carry, Input, Keep, Loop, Output, Role, by_lane, step_numbers, steps_first
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan_tree import PLACEHOLDER
from tinygrad.uop.writes import LAYOUTS, masks_of_writes, only_where, unviewed

@contextlib.contextmanager
def _assigns_undone_on_error() -> Iterator[None]:
  """A captured tensor that the step has assigned to would be left with a placeholder in it."""
  from tinygrad.tensor import all_tensors
  before = [(t, t.uop) for ref in list(all_tensors) if (t:=ref()) is not None]
  try: yield
  except Exception:
    for t,old in before:
      if t.uop is not old and any(u.op is Ops.PARAM and u.arg.name == PLACEHOLDER for u in t.uop.toposort()): t.uop = old
    raise

@_assigns_undone_on_error()
def traced_scan_loop(xs:Any, fn:Callable[[Any, Any], Any], initial:Any, axis:int, y_axis:int, reverse:bool, redraw:bool|None) -> tuple[Any, Any]:
  inputs = _Nested(xs, "input", xs)
  tracer = _Tracer(inputs, _Nested(initial, "initial", initial), fresh_draws=bool(redraw))
  steps = [_strong(steps_first(x.reshape(x.shape or (1,)), axis)) for x in inputs.leaves.values()]
  current = [Input(tracer.placeholder(x.dtype, x.shape[1:]), x) for x in steps]

  def step(before:list[UOp]) -> tuple[Any, Any]:
    returned = fn(tracer.operands(tracer.initial, before), tracer.operands(inputs, [x.param for x in current]))
    if isinstance(returned, (tuple, list)) and len(returned) == 2: return returned[0], returned[1]
    raise ValueError(f"fn must return a pair (carry, y), got {type(returned).__name__}" + _count(returned))
  carry, y = tracer.trace(step, "fn's carry")
  ys = _Nested(y, "fn's y", y)
  outputs = [Output(Keep.LAST, c.param) for c in carry] + [_stacked(name, y, y_axis) for name,y in ys.leaves.items()]

  if tracer.draws.seen and redraw is None: warn_of_one_draw()
  if tracer.draws.seen and redraw: current.append(Input(tracer.position, step_numbers(steps[0].shape[0])))
  found = tracer.results(tracer.pure(Loop(carry, tuple(current), tuple(outputs), steps[0].shape[0], reverse, tracer.device, axis)))
  return tracer.initial.of(found[:len(carry)]), ys.of(found[len(carry):])

def _count(x:Any) -> str: return f" of {len(x)} items" if isinstance(x, (tuple, list, dict)) else ""

def _stacked(name:str, y:UOp, axis:int) -> Output:
  if not -y.ndim - 1 <= axis <= y.ndim: raise ValueError(f"{name} of shape {y.shape} cannot be stacked at {axis=}")
  return Output(Keep.EVERY, _strong(y), axis % (y.ndim + 1))

# ***** while_loop *****

@_assigns_undone_on_error()
def traced_while_loop(initial:Any, cond:Callable[[Any], Any], body:Callable[[Any], Any], max_steps:int) -> tuple[Any, Any]:
  tracer = _Tracer(_Nested((), "input", ()), _Nested(initial, "initial", initial), fresh_draws=True)
  def step(before:list[UOp]) -> tuple[Any, UOp]:
    holds = _condition(cond(tracer.operands(tracer.initial, before)), tracer.initial)
    return body(tracer.operands(tracer.initial, before)), holds
  carry, holds = tracer.trace(step, "body's carry")

  # a lane's limit falls from max_steps to the position at which its condition fails
  limit = tracer.placeholder(dtypes.int32, holds.shape)
  falling = Carry(limit, UOp.const(max_steps, dtypes.int32).expand(holds.shape), holds.where(limit, limit.minimum(tracer.position)), Role.LIMIT)
  outputs = tuple(Output(Keep.LAST, c.param) for c in (*carry, falling))
  loop = tracer.pure(Loop((*carry, falling), (Input(tracer.position, step_numbers(max_steps)),), outputs, max_steps, False, tracer.device))
  *last, taken = tracer.results(_with_stopped_lanes(loop, tracer.position < loop.carry[-1].result))
  return tracer.initial.of(last), taken

def _condition(holds:Any, initial:'_Nested') -> UOp:
  if getattr(holds, "dtype", None) is not dtypes.bool:
    raise TypeError(f"cond must return a bool Tensor, got {getattr(holds, 'dtype', type(holds).__name__)}")
  for name,x in initial.leaves.items():
    if holds.ndim > x.ndim or not all(map(same_size, holds.shape, x.shape)):
      raise ValueError(f"cond has shape {holds.shape}, which does not lead the shape {x.shape} of {name}")
  return holds._uop

def _with_stopped_lanes(loop:Loop, runs:UOp) -> Loop:
  """A lane that has stopped keeps its value. In a table, its writes go out of range."""
  chains = {c.param: chain for c,chain in loop.tables.items()}
  masks = {write: mask for p,chain in chains.items() for write,mask in masks_of_writes(by_lane(runs, p).expand(p.shape), chain).items()}
  loop = loop.rewritten(lambda old, new: only_where(new, masks[old]) if old in masks else new)
  def kept(c:Carry) -> Carry: return c._replace(result=by_lane(runs, c.param).where(c.result, c.param))
  return replace(loop, carry=tuple(c if c.param in chains or c.role is Role.LIMIT else kept(c) for c in loop.carry))

# ***** what both share *****

class _Nested:
  """The leaves of a structure, as UOps. A Python scalar is a 0-d tensor, and None is no leaf."""
  def __init__(self, value:Any, name:str, like:Any):
    self.value = value
    self.all = dict(named_leaves(like, value, name, (int, float, type(None)), "initial"))
    self.scalars = {name: x for name,x in self.all.items() if isinstance(x, (int, float))}
    self.leaves = {name: UOp.const(x) if name in self.scalars else x._uop for name,x in self.all.items() if x is not None}

  @property
  def tensors(self) -> list[Any]: return [self.all[name] for name in self.leaves if name not in self.scalars]

  def of(self, leaves:Iterable[Any]) -> Any:
    rest = iter(leaves)
    return nest(self.value, (None if x is None else next(rest) for x in self.all.values()))

def _strong(x:UOp) -> UOp: return x.cast(strong_dtype(x.dtype))

class _Tracer:
  def __init__(self, inputs:_Nested, initial:_Nested, fresh_draws:bool):
    from tinygrad.tensor import Tensor
    leaves = inputs.leaves | initial.leaves
    check_same("the leaves differ in device", leaves, devices:=[x.device for x in leaves.values()])
    self.initial, self.device = initial, next((d for d in devices if d is not None), None)
    self.like = (inputs.tensors or initial.tensors or [Tensor(0)])[0]
    self.shields: list[UOp] = []
    self.position = self.placeholder(dtypes.int32, ())
    self.draws = Draws(self.position if fresh_draws else None)
    self.first_own_slot = next(UOp.unique_num)

  def placeholder(self, dtype:DType, shape:tuple) -> UOp: return UOp.param(next(UOp.unique_num), dtype, shape, self.device, name=PLACEHOLDER)

  def operands(self, structure:_Nested, params:list[UOp]) -> Any:
    # an op that leaves the value alone shields an operand from an assign
    self.shields += (shields:=[p.contiguous_backward() for p in params])
    return structure.of(operand(self.like, u) for u in shields)

  def trace(self, step:Callable[[list[UOp]], tuple[Any, Any]], name:str) -> tuple[tuple[Carry, ...], Any]:
    """`step` gives the next carry, and anything else. It is called again if a Python scalar has to take another dtype."""
    starts = {leaf: _strong(x) for leaf,x in self.initial.leaves.items()}
    for _ in range(len(self.initial.scalars) + 1):
      before = [self.placeholder(x.dtype, x.shape) for x in starts.values()]
      with watching(self.draws): returned, rest = step(before)
      after = _next_carry(returned, name, self.initial)
      retyped = {leaf: _scalar(leaf, self.initial.scalars[leaf], y.dtype) for (leaf,x),y in zip(starts.items(), after.values())
                 if leaf in self.initial.scalars and _is_other_of_its_kind(y.dtype, x.dtype)}
      if not retyped: break
      starts |= retyped
    return tuple(Carry(p, x, _typed(leaf, y, p.dtype)) for p,x,(leaf,y) in zip(before, starts.values(), after.items())), rest

  def pure(self, loop:Loop) -> Loop:
    if loop.values: loop = loop.with_values(unshield(loop.values, self.shields))
    loop = loop.rewritten(self._assigned_value)
    if any(u.op is Ops.STORE for u in loop.varying): raise ValueError("a scan's fn is traced, so it must not write its operands into a buffer")
    if self.draws.seen and any(u.op is Ops.FUNCTION and self.position in u.src[0].toposort() for u in UOp.sink(*loop.values).toposort()):
      raise ValueError("a @function with a grad_fxn cannot draw fresh random numbers in a step. pass them to it")
    return loop.with_small_tables_one_hot()

  def _assigned_value(self, old:UOp, new:UOp) -> UOp:
    """An assign to a buffer that the step has made, as a clone is, only stands for its value. One to a view has two AFTERs."""
    if old.op is not Ops.AFTER or len(old.src) != 2 or not self._is_own(old.src[0]): return new
    if old.src[1].op is Ops.STORE: return new.src[1].src[1]
    return _through_view(new.src[0], old.src[0], old.src[1].src[0], new.src[1]) if old.src[1].op is Ops.AFTER else new

  def _is_own(self, dest:UOp) -> bool:
    if dest.op in GroupOp.Movement|{Ops.AFTER, Ops.UNSHARD}: return self._is_own(dest.src[0])
    return dest.op is Ops.BUFFER and dest.arg.slot > self.first_own_slot

  def results(self, loop:Loop) -> list[Any]: return [self.like._wrap_uop(y) for y in loop.differentiable()]

def _through_view(before:UOp, whole:UOp, view:UOp, value:UOp) -> UOp:
  """`whole` holds `before`. Returns what it holds once `value` is in `view` of it."""
  def back(x:UOp, u:UOp) -> UOp:
    if u.op in (Ops.SHRINK, Ops.PAD):
      return x._mop(Ops.PAD if u.op is Ops.SHRINK else Ops.SHRINK, tuple((start, size) for (start,_),size in zip(u.marg, u.src[0].shape)))
    return x._mop(u.op, u.marg) if u.op is Ops.FLIP else unviewed(x, u)
  is_written = UOp.const(True).expand(view.shape)
  while view is not whole:
    if view.op not in LAYOUTS|{Ops.SHRINK, Ops.PAD, Ops.FLIP}: raise ValueError("a scan's fn cannot assign to a view that repeats elements")
    is_written, value, view = back(is_written, view), back(value, view), view.src[0]
  return is_written.where(value, before)

def _next_carry(returned:Any, name:str, initial:_Nested) -> dict[str, UOp]:
  carry = _Nested(returned, name, initial.value)
  for (leaf,y),x in zip(carry.all.items(), initial.all.values()):
    if (y is None) != (x is None): raise ValueError(f"{leaf} is {y!r} where initial has {x!r}")
  for (leaf,y),x in zip(carry.leaves.items(), initial.leaves.values()):
    if y.shape != x.shape: raise ValueError(f"{leaf} has shape {y.shape} where initial has {x.shape}")
  return carry.leaves

def _typed(name:str, y:UOp, dtype:DType) -> UOp:
  if (least_upper_dtype(y.dtype, dtype) if y.dtype in dtypes.weaks else y.dtype) == dtype: return y.cast(dtype)
  raise TypeError(f"{name} has {strong_dtype(y.dtype)} where initial has {dtype}")

def _is_other_of_its_kind(a:DType, b:DType) -> bool:
  return a not in (b, *dtypes.weaks) and (dtypes.is_float(a), dtypes.is_int(a)) == (dtypes.is_float(b), dtypes.is_int(b))

def _scalar(name:str, value:float, dtype:DType) -> UOp:
  if dtypes.is_int(dtype) and not dtype.min <= value <= dtype.max: raise ValueError(f"{name} is {value}, which does not fit the step's {dtype}")
  return UOp.const(value, dtype)
