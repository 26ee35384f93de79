from typing import Any, Callable, Iterator
from tinygrad.dtype import dtypes, least_upper_dtype, strong_dtype
from tinygrad.mixin.elementwise import ElementwiseMixin

def _outline(x:Any) -> str:
  return f"keys {sorted(x, key=repr)}" if isinstance(x, dict) else f"{len(x)} items" if isinstance(x, (tuple, list)) else "a leaf"

def _flatten(like:Any, x:Any, name:str, scalars:tuple[type, ...]=()) -> Iterator[tuple[str, Any]]:
  """The name and value of each leaf of `x`, which must have the structure of `like`."""
  if _outline(x) != _outline(like): raise ValueError(f"{name} has {_outline(x)} where the input has {_outline(like)}")
  if isinstance(like, (dict, tuple, list)):
    for k in like if isinstance(like, dict) else range(len(like)): yield from _flatten(like[k], x[k], f"{name}[{k!r}]", scalars)
  elif isinstance(x, (ElementwiseMixin, *scalars)): yield name, x
  else: raise TypeError(f"{name} must be a Tensor, got {type(x).__name__}")

def _unflatten(like:Any, uops:Iterator) -> Any:
  if isinstance(like, dict): return {k: _unflatten(v, uops) for k,v in like.items()}
  if isinstance(like, (tuple, list)): return getattr(like, "_make", type(like))([_unflatten(v, uops) for v in like])
  return like._wrap_uop(next(uops))

def _fit_initial(name:str, value:Any, x:Any, axis:int) -> Any:
  ret, shape = x.ufix(getattr(value, "_uop", value)), x.shape[:axis] + x.shape[axis+1:]
  if isinstance(value, ElementwiseMixin): fits = least_upper_dtype(ret.dtype, x.dtype) == x.dtype and ret.device in (None, x.device or ret.device)
  else: fits = x.is_floating_point() or (x.dtype.min <= value <= x.dtype.max and value == int(value))
  if not fits or ret.ndim > len(shape) or any(s not in (1, to) for s,to in zip(ret.shape[::-1], shape[::-1])):
    raise ValueError(f"{name} is {value!r}, which does not fit shape {shape} of {x.dtype} on {x.device}")
  return ret.cast(x.dtype)._broadcast_to(shape).unsqueeze(axis)

class ScanMixin:
  def associative_scan(self:Any, fn:Callable[[Any, Any], Any], axis:int=0, reverse:bool=False, *, initial:Any=None, exclusive:bool=False) -> Any:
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
    from tinygrad.mixin.scan_graph import scan
    if not callable(fn): raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    if exclusive and initial is None: raise ValueError("exclusive=True needs initial, got None")
    if not (leaves:=dict(_flatten(self, self, "input"))): raise ValueError(f"associative_scan needs at least one Tensor, got {self!r}")
    def agree(problem:str, values:list) -> None:
      if len(set(values) - {None}) > 1: raise ValueError(f"{problem}: {dict(zip(leaves, values))}")
    if axis < 0: agree(f"{axis=} is ambiguous, give a non-negative axis. the leaves differ in rank", [x.ndim for x in leaves.values()])
    for name,x in leaves.items():
      if not -max(1, x.ndim) <= axis < max(1, x.ndim): raise IndexError(f"{axis=} is out of range for {name} of shape {x.shape}")
    xs = [x._uop.cast(strong_dtype(x.dtype)).reshape(x.shape or (1,)) for x in leaves.values()]
    xs, axis = [x.cast(least_upper_dtype(x.dtype, dtypes.float32)) if x.is_floating_point() else x for x in xs], xs[0]._resolve_dim(axis)
    agree(f"the leaves differ in length along axis {axis}", [x.shape[axis] for x in xs])
    agree("the leaves differ in device", [x.device for x in xs])
    if initial is not None: initial = [_fit_initial(*leaf, x, axis) for leaf,x in zip(_flatten(self, initial, "initial", (int, float)), xs)]

    def combine(left:list, right:list) -> list:
      outs = dict(_flatten(self, fn(_unflatten(self, iter(left)), _unflatten(self, iter(right))), "fn's result"))
      for (name,y),x in zip(outs.items(), right):
        if y.shape != x.shape: raise ValueError(f"{name} has shape {y.shape} for operands of shape {x.shape}")
        if strong_dtype(y.dtype) != x.dtype: raise TypeError(f"{name} has {y.dtype} for operands of {x.dtype}")
      return [y._uop.cast(x.dtype) for y,x in zip(outs.values(), right)]
    ys = scan(xs, combine, axis, bool(reverse), initial, exclusive)
    return _unflatten(self, (y.reshape(x.shape).cast(strong_dtype(x.dtype)) for y,x in zip(ys, leaves.values())))
