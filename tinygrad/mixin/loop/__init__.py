from typing import Any, Callable
from tinygrad.dtype import dtypes
from tinygrad.mixin.scan import check_same, named_leaves, resolve_axis

class LoopMixin:
  def scan(self:Any, fn:Callable[[Any, Any], tuple[Any, Any]], initial:Any, axis:int=0, reverse:bool=False, *,
           redraw:bool|None=None) -> tuple[Any, Any]:
    """
    Runs `carry, y = fn(carry, x)` on each step `x` along `axis`, from the carry `initial`. Returns the last carry, and each `y` stacked at `axis`.

    The steps run in order, so `fn` need not be associative. It gets `x` without `axis`, and must keep the carry's shapes and dtypes.

    ```python exec="true" source="above" session="tensor" result="python"
    last, ys = Tensor([1., 2., 3.]).scan(lambda h, x: (.5 * h + x, h), 8.)
    print(last.numpy(), ys.numpy())
    ```

    The input, the carry and `y` may each be nested tuples, lists, namedtuples or dicts, and `y` may be `None`. A nested input takes the
    place of `self`. With `reverse`, the steps run from the end, and each `y` stays at the place of its `x`.

    ```python exec="true" source="above" session="tensor" result="python"
    rewards, dones = Tensor([1., 1., 1.]), Tensor([False, True, False])
    def step(later, x): return (total := x[0] + x[1].where(0, .5 * later)), total
    print(Tensor.scan((rewards, dones), step, 0., reverse=True)[1].numpy())
    ```

    With `redraw=True`, the random numbers that `fn` draws are fresh at every step. With `False`, all steps see one draw. So they do if it
    is left out, with a warning.
    """
    from tinygrad.mixin.loop.trace import traced_scan_loop
    if not callable(fn): raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    leaves = dict(named_leaves(self, self, "input"))
    if not leaves: raise ValueError(f"scan needs at least one Tensor, got {self!r}")
    along = resolve_axis(leaves, axis)
    check_same(f"the leaves differ in length along axis {along}", leaves, [(x.shape or (1,))[along] for x in leaves.values()])
    for name,x in leaves.items():
      if x._uop.axis == along: raise ValueError(f"{name} is sharded on axis {along}, but scan takes the steps of that axis in order")
    return traced_scan_loop(self, fn, initial, along, axis, bool(reverse), redraw)

  def while_loop(self:Any, cond:Callable[[Any], Any], body:Callable[[Any], Any], *, max_steps:int) -> tuple[Any, Any]:
    """
    Runs `carry = body(carry)` while `cond(carry)` holds, at most `max_steps` times. Returns the last carry, and the steps that were taken.

    The carry starts as `self`, or as a nested structure in its place. If `cond` is not 0-d, its shape must lead that of every leaf. Each of
    its lanes then stops by itself, and `body` must treat those lanes independently.

    ```python exec="true" source="above" session="tensor" result="python"
    n, steps = Tensor([1, 6, 27]).while_loop(lambda n: n > 1, lambda n: (n % 2 == 0).where(n // 2, 3 * n + 1), max_steps=100)
    print(n.numpy(), steps.numpy())
    ```

    Gradients are those of the Python loop, and random numbers are fresh at every step.
    """
    from tinygrad.mixin.loop.trace import traced_while_loop
    for name,fn in ("cond", cond), ("body", body):
      if not callable(fn): raise TypeError(f"{name} must be callable, got {type(fn).__name__}")
    if not hasattr(max_steps, "__index__") or hasattr(max_steps, "_uop"): raise TypeError(f"max_steps must be an int, got {type(max_steps).__name__}")
    if not 0 <= max_steps <= dtypes.int32.max: raise ValueError(f"max_steps must be from 0 to {dtypes.int32.max}, got {max_steps}")
    return traced_while_loop(self, cond, body, int(max_steps))

  def searchsorted(self:Any, values:Any, right:bool=False) -> Any:
    """
    Returns, for each of `values`, the first position at which it could be inserted into `self` and keep that sorted. With `right`, the last.

    `self` is sorted along its last axis, and is 1-D or shares its leading axes with `values`. NaN counts as the largest value.

    ```python exec="true" source="above" session="tensor" result="python"
    edges, values = Tensor([1, 3, 3, 7]), Tensor([0, 3, 9])
    print(edges.searchsorted(values).numpy(), edges.searchsorted(values, right=True).numpy())
    ```
    """
    from tinygrad.mixin.loop.search import searchsorted
    if not (is_scalar:=isinstance(values, (int, float))) and not hasattr(values, "_uop"):
      raise TypeError(f"values must be a Tensor, got {type(values).__name__}")
    edges, values = self._uop, self._uop.const(values) if is_scalar else values._uop
    if edges.ndim == 0 or (edges.ndim > 1 and edges.shape[:-1] != values.shape[:-1]):
      raise ValueError(f"the edges must be 1-D or share their leading axes with the values, got shapes {edges.shape} and {values.shape}")
    check_same("the edges and the values differ in device", {"edges": edges, "values": values}, [edges.device, values.device])
    return self._wrap_uop(searchsorted(edges, values, bool(right)))
