"""Tries a combine function on sample data. A pass is evidence, not proof."""
import itertools, math, statistics
from typing import Any, Callable, Iterator, cast
from tinygrad import Tensor

def _leaves(x:Any, name:str="") -> Iterator[tuple[str, Tensor]]:
  if isinstance(x, Tensor): yield name, x
  else:
    for key in x if isinstance(x, dict) else range(len(x)): yield from _leaves(x[key], f"{name}[{key!r}]")

def _map(f:Callable[[Tensor], Tensor], like:Any, x:Any) -> Any:
  """Applies `f` to each leaf of `x`, and puts the results in the containers of `like`."""
  if isinstance(like, dict): return {key: _map(f, value, x[key]) for key, value in like.items()}
  return f(x) if isinstance(like, Tensor) else getattr(like, "_make", type(like))([_map(f, *pair) for pair in zip(like, x)])

def _differences(left:Tensor, right:Tensor, rtol:float) -> Iterator[tuple[tuple[int, ...], float, float]]:
  """The position and both values wherever the two differ. Only floats get a tolerance."""
  lefts, rights = (cast(list[float], x.flatten().tolist()) for x in (left, right))
  # the tolerance follows the leaf's typical size, as a sum that cancels keeps the rounding error of its terms
  scale = statistics.median([abs(x) for x in lefts if math.isfinite(x)] or [0])
  def close(x:float, y:float) -> bool:
    if not math.isfinite(y): return math.isnan(x) and math.isnan(y)
    return abs(x - y) <= rtol * (scale + abs(y))
  for at, x, y in zip(itertools.product(*map(range, left.shape)), lefts, rights):
    if x != y and not (left.is_floating_point() and close(x, y)): yield at, x, y

def check_associative(xs:Any, fn:Callable[[Any, Any], Any], axis:int=0, rtol:float=1e-3) -> None:
  """Raises ValueError unless fn(fn(a, b), c) matches fn(a, fn(b, c)) for every three neighbours along `axis` of `xs`."""
  Tensor.associative_scan(xs, fn, axis)  # lazy, but it checks the structure, shapes and dtypes
  if (length := int(next(_leaves(xs))[1].shape[axis])) < 3: raise ValueError(f"need at least 3 samples along axis {axis}, got {length}")
  def window(x:Tensor, start:int) -> Tensor:
    x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
    return x[(slice(None),) * (axis % x.ndim) + (slice(start, start + length - 2),)]
  def join(left:Any, right:Any) -> Any: return _map(lambda y: y, xs, fn(left, right))
  a, b, c = (_map(lambda x: window(x, start), xs, xs) for start in range(3))
  for (name, leaf), (_, other) in zip(_leaves(join(join(a, b), c)), _leaves(join(a, join(b, c)))):
    for at, left, right in _differences(leaf, other, rtol):
      raise ValueError(f"fn is not associative: at {at} of result{name}, fn(fn(a, b), c) is {left} but fn(a, fn(b, c)) is {right}")

if __name__ == "__main__":
  x = Tensor([1., 2, 3, 4])
  try: check_associative(x, lambda a, b: .5 * a + b)
  except ValueError as e: print("0.5*a + b:", e)
  check_associative((x.const_like(.5), x), lambda l, r: (l[0] * r[0], r[0] * l[1] + r[1]))
  print("its pair form passes")
