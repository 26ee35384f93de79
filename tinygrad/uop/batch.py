# Runs the ops of a step on a batch of steps, which is one more axis in front.
from typing import Sequence
from tinygrad.uop.ops import Ops, UOp, sint
from tinygrad.uop.scan import Body

def batched(body:Body, left:Sequence[UOp], right:Sequence[UOp], constants:Sequence[UOp]) -> list[UOp]:
  size, values, shared = right[0].shape[0], dict(zip(body.carry + body.inputs, (*left, *right))), dict(zip(body.constants, constants))
  for u in UOp.sink(*body.results).toposort(lambda u: u not in values and u not in shared):
    if u.op is Ops.SINK: continue
    if any(s in values for s in u.src): values[u] = batched_op(u, [values[s] if s in values else shared[s] for s in u.src], size)
    else: shared[u] = u.replace(src=tuple(shared[s] for s in u.src))
  return [values[y] if y in values else shared[y].expand((size, *y.shape)) for y in body.results]

def batched_op(u:UOp, srcs:list[UOp], size:sint) -> UOp:
  """Does what `u` does, to `srcs` of which some have a batch axis in front."""
  def aligned(x:UOp, unbatched:UOp) -> UOp:
    return x if x.ndim == unbatched.ndim else x.reshape((size,) + (1,) * (u.ndim - unbatched.ndim) + unbatched.shape)
  x = srcs[0]
  match u.op:
    case Ops.RESHAPE: return x.reshape((size, *u.shape))
    case Ops.EXPAND: return aligned(x, u.src[0]).expand((size, *u.shape))
    case Ops.PERMUTE: return x.permute((0, *[d+1 for d in u.marg]))
    case Ops.FLIP: return x._mop(u.op, (False, *u.marg))
    case Ops.PAD | Ops.SHRINK: return x._mop(u.op, ((0, size), *u.marg))
    case Ops.REDUCE: return x._rop(u.arg[0], tuple(range(1, u.arg[1] + 1)))
    case Ops.STACK: return UOp.stack(*[s.expand((size, *u.shape[1:])) for s in srcs], dim=1)
  return u.replace(src=tuple(map(aligned, srcs, u.src)))
