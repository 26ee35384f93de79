# Picks a loop or a tree for a body on slices, and for its gradients.
from typing import Sequence
from tinygrad.schedule.scan import plan
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat
from tinygrad.uop.scan import ScanGradInfo, ScanInfo, scan_in_order
from tinygrad.uop.scan_tree import tree

def expand_slices(node:UOp) -> UOp|None:
  if node.op is Ops.SCAN and (node.arg.body.pointwise or not node.arg.associative): return None
  return UOp.maketuple(*_expand(node.arg, node.src))

pm_expand_slices = PatternMatcher([(UPat(GroupOp.Scan, name="node"), expand_slices)])

def _expand(info:ScanInfo|ScanGradInfo, srcs:Sequence[UOp]) -> list[UOp]:
  if isinstance(info, ScanGradInfo): return _gradient(info, srcs)
  xs, constants = info.leaves_and_constants(srcs)
  return _looped(info, xs, constants) if plan.loops_slices(info.body, xs, constants) else batched_tree(info, xs, constants)

def _gradient(info:ScanGradInfo, srcs:Sequence[UOp]) -> list[UOp]:
  """Autograd of the lowering that was picked. It runs on stand-ins, so that a src which is made of another passes no gradient to it."""
  stand_ins = [UOp.param(next(UOp.unique_num), x.dtype, x.shape, x.device) for x in srcs]
  xs, seeds = info.primals_and_seeds(stand_ins)
  ys = _expand(info.of, xs)
  total = UOp.usum(*[(ys[i] * seed).sum() for i,seed in seeds.items()])
  floats = [x for x in xs if x.is_floating_point()]
  grads = dict(zip(floats, total.gradient(*floats)))
  return list(UOp.maketuple(*[grads.get(x, x.const_like(0)) for x in xs]).substitute(dict(zip(stand_ins, srcs)), walk=True).src)

def _looped(info:ScanInfo, xs:list[UOp], constants:Sequence[UOp]) -> list[UOp]:
  """Each constant rides along as one more leaf, so it needs no gradient rule of its own."""
  def step(carry:Sequence[UOp], inputs:Sequence[UOp], ridden:Sequence[UOp]) -> list[UOp]:
    return info.body(carry, inputs, [x.reshape(c.shape) for x,c in zip(ridden, constants)])
  riders = [c.expand((1,)*info.axis + (xs[0].shape[info.axis],) + c.shape) for c in constants]
  return scan_in_order(xs, riders, step, info.axis, info.reverse)

def batched_tree(info:ScanInfo, xs:list[UOp], constants:Sequence[UOp]) -> list[UOp]:
  body, axis = info.body, info.axis
  def combine(left:list[UOp], right:list[UOp]) -> list[UOp]:
    # a batched value has one more axis, in front
    batched = {p: x.unsqueeze(0).transpose(0, axis+1) for p,x in zip(body.carry + body.inputs, left + right)}
    shared = dict(zip(body.constants, constants))
    for u in UOp.sink(*body.results).toposort(lambda u: u not in batched and u not in shared):
      if u.op is Ops.SINK: continue
      if any(s in batched for s in u.src): batched[u] = _batch(u, [batched[s] if s in batched else shared[s] for s in u.src], right[0].shape[axis])
      else: shared[u] = u.replace(src=tuple(shared[s] for s in u.src))
    return [batched[y].transpose(0, axis+1).squeeze(0) if y in batched else shared[y].expand(x.shape) for y,x in zip(body.results, right)]
  return tree(xs, combine, axis, info.reverse)

def _batch(u:UOp, srcs:list[UOp], size:int|UOp) -> UOp:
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
