# Views along one axis. The head is the element that a scan starts from: the first, or in reverse the last.
from typing import Any, Sequence
from tinygrad.uop.ops import UOp, sint

def put(values:Sequence, axis:int, value:Any) -> tuple: return (*values[:axis], value, *values[axis+1:])

def cut(x:UOp, axis:int, start:sint, size:sint) -> UOp: return x.shrink(put((None,)*x.ndim, axis, (start, start+size)))

def extend(x:UOp, axis:int, size:sint, front:bool) -> UOp: return x.pad(put((None,)*x.ndim, axis, (size, 0) if front else (0, size)))

def head(x:UOp, axis:int, reverse:bool=False) -> UOp: return cut(x, axis, x.shape[axis]-1 if reverse else 0, 1)

def is_head(x:UOp, axis:int, reverse:bool=False) -> UOp:
  return extend(UOp.const(True).reshape((1,)*x.ndim), axis, x.shape[axis]-1, reverse)

def delay(x:UOp, axis:int, reverse:bool=False) -> UOp:
  """Moves each element one step away from the head, which becomes zero."""
  return cut(extend(x, axis, 1, not reverse), axis, int(reverse), x.shape[axis])
