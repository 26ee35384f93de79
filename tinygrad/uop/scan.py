# A SCAN has one src per leaf, and arg=(body, axis, reverse). The body is a TUPLE of each leaf's next value, where PARAM 2i is leaf i's
# previous value and PARAM 2i+1 is its current input. The PARAMs are scalars if the body is pointwise, and slices of length 1 otherwise.
from typing import Iterable, Sequence
from tinygrad.helpers import dedup, flatten
from tinygrad.uop.ops import GroupOp, Ops, UOp, sint

# ops that steer the gradient or the scheduler and leave the value alone
MARKERS = {Ops.DETACH, Ops.CONTIGUOUS, Ops.CONTIGUOUS_BACKWARD}

# ***** views along the scan axis. the head is the element that the scan starts from *****

def put(values:Sequence, axis:int, value:object) -> tuple: return (*values[:axis], value, *values[axis+1:])
def cut(x:UOp, axis:int, start:sint, size:sint) -> UOp: return x.shrink(put((None,)*x.ndim, axis, (start, start+size)))
def head(x:UOp, axis:int, reverse:bool=False) -> UOp: return cut(x, axis, x.shape[axis]-1 if reverse else 0, 1)
def extend(x:UOp, axis:int, size:sint, front:bool) -> UOp: return x.pad(put((None,)*x.ndim, axis, (size, 0) if front else (0, size)))
def is_head(x:UOp, axis:int, reverse:bool=False) -> UOp: return extend(UOp.const(True).reshape((1,)*x.ndim), axis, x.shape[axis]-1, reverse)
def delay(x:UOp, axis:int, reverse:bool=False) -> UOp: return cut(extend(x, axis, 1, not reverse), axis, int(reverse), x.shape[axis])
def is_const(x:UOp) -> bool: return is_const(x.src[0]) if x.op in GroupOp.Movement-{Ops.PAD}|{Ops.CAST} else x.op is Ops.CONST

# ***** the body *****

def pair(left:Iterable[UOp], right:Iterable[UOp]) -> list[UOp]: return flatten(zip(left, right))
def operands(xs:Sequence[UOp], axis:int, pointwise:bool) -> list[UOp]:
  return [UOp.param(i, x.dtype, () if pointwise else put(x.shape, axis, 1), addrspace=None) for i,x in enumerate(pair(xs, xs))]
def recurrence(xs:Sequence[UOp], body:Sequence[UOp], axis:int, reverse:bool, tag:str|None=None) -> list[UOp]:
  return [UOp(Ops.SCAN, src=tuple(xs), arg=(UOp.maketuple(*body), axis, reverse), tag=tag).gettuple(i) for i in range(len(xs))]

def params(u:UOp) -> dict[UOp, int]: return {p: p.arg.slot for p in u.toposort() if p.op is Ops.PARAM}
def apply(body:UOp, args:Sequence[UOp]) -> list[UOp]: return list(body.substitute({p: args[i] for p,i in params(body).items()}, walk=True).src)
def is_lone(body:UOp, op:Ops) -> bool: return [(y.op, set(y.src)) for y in body.src] == [(op, set(operands(body.src, 0, pointwise=True)))]

def carried(body:UOp, leaves:Iterable[int], regrouped:bool=False) -> list[int]:
  """The leaves that a loop carries to get `leaves`. If `regrouped`, right operands are results too, so what they read is carried as well."""
  for i in (found:=list(leaves)): found += [j for j in dedup(s//2 for s in params(body.src[i]).values() if regrouped or s%2 == 0) if j not in found]
  return sorted(found)

def downstream(root:UOp, *sources:UOp) -> dict[UOp, None]:
  """`sources`, then all that `root` computes from them, in order."""
  found = dict.fromkeys(sources)
  found.update((u, None) for u in root.toposort(enter_calls=False) if any(s in found for s in u.src))
  return found
