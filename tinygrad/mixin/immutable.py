import functools
from typing import Any

IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "pow", "and", "or", "xor", "lshift", "rshift", "matmul")

@functools.cache
def immutable(tensor:Any) -> Any:
  """A subclass for which `a += b` means `a = a + b`. Any tensor passes for one, since methods check `isinstance(x, type(self))`."""
  metaclass = type("Immutable", (type(tensor),), {"__instancecheck__": lambda _, x: isinstance(x, tensor)})
  return metaclass(tensor.__name__, (tensor,), {f"__i{op}__": lambda *_: NotImplemented for op in IN_PLACE})
