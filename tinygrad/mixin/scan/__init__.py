# Tensor.associative_scan: its checks, and the tensors that it takes nested in tuples, lists, namedtuples and dicts.
import functools
from typing import Any, Callable, Iterator
from tinygrad.dtype import dtypes, least_upper_dtype, strong_dtype
from tinygrad.mixin.elementwise import ElementwiseMixin
from tinygrad.uop import Ops

class ScanMixin:
  def associative_scan(self:Any, fn:Callable[[Any, Any], Any], axis:int=0, reverse:bool=False, *,
                       initial:Any=None, exclusive:bool=False) -> Any:
    """
    Computes the inclusive scan `out[0] = x[0]`, `out[i] = fn(out[i-1], x[i])` along `axis`, for an associative `fn`.

    `fn` gets two batches with `axis` in place and must treat the positions along it independently. Its operands are regrouped,
    never swapped. Floats narrower than float32 are widened for `fn` and rounded once, on output.

    ```python exec="true" source="above" session="tensor" result="python"
    print(Tensor([1, 3, 2, 5]).associative_scan(lambda a, b: a.maximum(b)).numpy())
    ```

    To scan several tensors together, pass nested tuples, lists, namedtuples or dicts of them in place of `self`.
    `initial` has that structure without `axis`, and is the leftmost operand. With `exclusive`, the result starts at `initial`.

    ```python exec="true" source="above" session="tensor" result="python"
    def affine(l, r): return l[0] * r[0], r[0] * l[1] + r[1]  # h[i] = a[i] * h[i-1] + b[i]
    a, b = Tensor([.5, .5, .5]), Tensor([1., 2., 3.])
    print(Tensor.associative_scan((a, b), affine, initial=(1, 8))[1].numpy())
    ```

    `reverse` equals flip, scan, flip, so the left operand holds the later elements: here `out[0]` is `m[1] @ m[0]`.

    ```python exec="true" source="above" session="tensor" result="python"
    m = Tensor([[[1, 1], [0, 1]], [[1, 0], [1, 1]]])
    print(m.associative_scan(lambda a, b: a @ b, reverse=True)[0].numpy())
    ```
    """
    if not callable(fn): raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    if exclusive and initial is None: raise ValueError("exclusive=True needs initial, got None")
    leaves = dict(named_leaves(self, self, "input"))
    if not leaves: raise ValueError(f"associative_scan needs at least one Tensor, got {self!r}")
    axis = resolve_axis(leaves, axis)
    xs = [_widen(x._uop.reshape(x.shape or (1,))) for x in leaves.values()]
    check_same(f"the leaves differ in length along axis {axis}", leaves, [x.shape[axis] for x in xs])
    check_same("the leaves differ in device", leaves, [x.device for x in xs])
    if initial is not None:
      initial = [_fit_initial(*leaf, x, axis) for leaf,x in zip(named_leaves(self, initial, "initial", (int, float)), xs)]

    ys = xs[0]._scan(xs, _on_uops(fn, self), axis, bool(reverse), initial, exclusive)
    return nest(self, (x._wrap_uop(y.reshape(x.shape).cast(strong_dtype(x.dtype))) for y,x in zip(ys, leaves.values())))

  @staticmethod
  def _scan(*args:Any) -> Any:
    from tinygrad.uop.scan_tree import scan
    return scan(*args)

# ***** checks *****

def _widen(x:Any) -> Any: return x.cast(least_upper_dtype(strong_dtype(x.dtype), dtypes.float32 if x.is_floating_point() else x.dtype))

def check_same(problem:str, leaves:dict[str, Any], values:list) -> None:
  if len(set(values) - {None}) > 1: raise ValueError(f"{problem}: {dict(zip(leaves, values))}")

def resolve_axis(leaves:dict[str, Any], axis:int) -> int:
  ranks = [x.ndim for x in leaves.values()]
  if axis < 0: check_same(f"{axis=} is ambiguous, give a non-negative axis. the leaves differ in rank", leaves, ranks)
  for name,x in leaves.items():
    if not -max(1, x.ndim) <= axis < max(1, x.ndim): raise IndexError(f"{axis=} is out of range for {name} of shape {x.shape}")
  return axis + max(1, ranks[0]) if axis < 0 else axis

def _fit_initial(name:str, value:Any, x:Any, axis:int) -> Any:
  """Returns `value` as one step of `x`."""
  shape = x.shape[:axis] + x.shape[axis+1:]
  if isinstance(value, ElementwiseMixin):
    start = value._uop
    fits = least_upper_dtype(start.dtype, x.dtype) == x.dtype and start.device in (None, x.device or start.device)
  else:
    start = x.ufix(value)
    fits = x.is_floating_point() or (x.dtype.min <= value <= x.dtype.max and value == int(value))
  broadcasts = start.ndim <= len(shape) and all(s in (1, to) for s,to in zip(start.shape[::-1], shape[::-1]))
  if not (fits and broadcasts): raise ValueError(f"{name} is {value!r}, which does not fit shape {shape} of {x.dtype} on {x.device}")
  return start.cast(x.dtype)._broadcast_to(shape).unsqueeze(axis)

# ***** structures *****

def _outline(x:Any) -> str:
  if isinstance(x, dict): return f"keys {sorted(x, key=repr)}"
  return f"{len(x)} items" if isinstance(x, (tuple, list)) else "a leaf"

def named_leaves(like:Any, x:Any, name:str, scalars:tuple[type, ...]=(), like_name:str="the input") -> Iterator[tuple[str, Any]]:
  """The name and value of each leaf of `x`, which must be nested as `like` is."""
  if _outline(x) != _outline(like): raise ValueError(f"{name} has {_outline(x)} where {like_name} has {_outline(like)}")
  if isinstance(like, (dict, tuple, list)):
    for key in like if isinstance(like, dict) else range(len(like)):
      yield from named_leaves(like[key], x[key], f"{name}[{key!r}]", scalars, like_name)
  elif isinstance(x, (ElementwiseMixin, *scalars)): yield name, x
  else: raise TypeError(f"{name} must be a Tensor, got {type(x).__name__}")

def nest(like:Any, leaves:Iterator) -> Any:
  if isinstance(like, dict): return {key: nest(value, leaves) for key,value in like.items()}
  if isinstance(like, (tuple, list)): return getattr(like, "_make", type(like))([nest(value, leaves) for value in like])
  return next(leaves)

# ***** calling fn, so that it can neither read nor change the tensors behind its operands *****

IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "pow", "and", "or", "xor", "lshift", "rshift", "matmul")

@functools.cache
def _immutable(tensor:Any) -> Any:
  """A subclass for which `a += b` means `a = a + b`. Any tensor passes for one, since methods check `isinstance(x, type(self))`."""
  metaclass = type("Immutable", (type(tensor),), {"__instancecheck__": lambda _, x: isinstance(x, tensor)})
  return metaclass(tensor.__name__, (tensor,), {f"__i{op}__": lambda *_: NotImplemented for op in IN_PLACE})

def operand(like:Any, u:Any) -> Any: return u if like is like._uop else _immutable(like.__class__)(u)

def unshield(results:list, shields:list) -> list:
  """Takes the shields off the operands. An assign to what was computed from them becomes the assigned value."""
  pure = {u: u.src[0] for u in shields}
  for u in results[0].sink(*results[1:]).toposort(lambda u: u not in pure, enter_calls=False):
    if not any(s in pure for s in u.src): continue
    is_assign = u.op is Ops.AFTER and u.src[1].op is Ops.STORE and u.src[0] in pure and not u.src[0].base.has_buffer_identity(after_ok=True)
    pure[u] = pure[u.src[1]].src[1] if is_assign else u.replace(src=tuple(pure.get(s, s) for s in u.src))
  return [pure.get(y, y) for y in results]

def _on_uops(fn:Callable[[Any, Any], Any], like:Any) -> Callable[[list, list], list]:
  """Turns a function of two structures like `like` into a function of their leaves' UOps, and checks what it returns."""
  leaves = [x for _,x in named_leaves(like, like, "input")]
  def wrap(side:list) -> Any: return nest(like, map(operand, leaves, side))
  def combine(left:list, right:list) -> list:
    # an op that leaves the value alone shields the buffer behind an operand from an assign
    left, right = ([x.contiguous_backward() for x in side] for side in (left, right))
    results = dict(named_leaves(like, fn(wrap(left), wrap(right)), "fn's result"))
    for (name,y),x in zip(results.items(), right):
      if y.shape != x.shape: raise ValueError(f"{name} has shape {y.shape} for operands of shape {x.shape}")
      if strong_dtype(y.dtype) != x.dtype: raise TypeError(f"{name} has {y.dtype} for operands of {x.dtype}")
    return unshield([y._uop.cast(x.dtype) for y,x in zip(results.values(), right)], left + right)
  return combine
