# Tensors nested in tuples, lists, namedtuples and dicts.
from typing import Any, Iterator
from tinygrad.mixin.elementwise import ElementwiseMixin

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
