from typing import Any, Callable
from tinygrad.mixin.scan import check_same, named_leaves, resolve_axis

class LoopMixin:
  def scan(self:Any, fn:Callable[[Any, Any], tuple[Any, Any]], initial:Any, axis:int=0, reverse:bool=False) -> tuple[Any, Any]:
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

    `fn` is traced once, so a random tensor that it makes is the same at every step. Pass noise as part of the input.
    """
    from tinygrad.mixin.loop.trace import traced_loop
    if not callable(fn): raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    leaves = dict(named_leaves(self, self, "input"))
    if not leaves: raise ValueError(f"scan needs at least one Tensor, got {self!r}")
    along = resolve_axis(leaves, axis)
    check_same(f"the leaves differ in length along axis {along}", leaves, [(x.shape or (1,))[along] for x in leaves.values()])
    for name,x in leaves.items():
      if x._uop.axis == along: raise ValueError(f"{name} is sharded on axis {along}, but scan takes the steps of that axis in order")
    return traced_loop(self, fn, initial, along, axis, bool(reverse))
