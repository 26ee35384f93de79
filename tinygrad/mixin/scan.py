from typing import Any, Callable
from tinygrad.dtype import dtypes, least_upper_dtype, strong_dtype
from tinygrad.mixin.elementwise import ElementwiseMixin
from tinygrad.mixin.nested import named_leaves, nest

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
    from tinygrad.mixin.scan_graph import scan
    from tinygrad.mixin.scan_operands import on_uops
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

    ys = scan(xs, on_uops(fn, self), axis, bool(reverse), initial, exclusive)
    return nest(self, (x._wrap_uop(y.reshape(x.shape).cast(strong_dtype(x.dtype))) for y,x in zip(ys, leaves.values())))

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
