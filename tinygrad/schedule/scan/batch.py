# Picks a loop or a tree for a body on slices, and for its gradients.
from dataclasses import replace
from typing import Sequence
from tinygrad.schedule.scan import plan
from tinygrad.uop.axis import head
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat
from tinygrad.uop.scan import Body, ScanGradInfo, ScanInfo, params
from tinygrad.uop.scan_tree import tree

def expand_slices(node:UOp) -> UOp|None:
  if node.op is Ops.SCAN and (node.arg.body.pointwise or not node.arg.associative): return None
  return UOp.maketuple(*_expand(node.arg, node.src))

def _store_in_place(dest:UOp, node:UOp, result:UOp) -> UOp|None:
  """A tree's last kernel can write straight to where its result is stored."""
  if (ys:=expand_slices(node)) is None or (y:=ys.src[result.arg]).op is not Ops.CONTIGUOUS: return None
  return dest.store(y.src[0])

pm_expand_slices = PatternMatcher([
  (UPat.var("dest").store(UPat(Ops.SCAN, name="node").f(Ops.GETTUPLE, name="result")), _store_in_place),
  (UPat(GroupOp.Scan, name="node"), expand_slices),
])

def _expand(info:ScanInfo|ScanGradInfo, srcs:Sequence[UOp]) -> list[UOp]:
  if isinstance(info, ScanGradInfo): return _gradient(info, srcs)
  xs, constants = list(srcs[:len(info.body.inputs)]), srcs[len(info.body.inputs):]
  return serial(info, xs, constants) if plan.loops_slices(info, srcs) else batched_tree(info, xs, constants)

def _gradient(info:ScanGradInfo, srcs:Sequence[UOp]) -> list[UOp]:
  # on stand-ins, so that a src which is made of another one passes no gradient to it
  stand_ins = [UOp.param(next(UOp.unique_num), x.dtype, x.shape, x.device) for x in srcs]
  xs, seeds = stand_ins[:-len(info.seeded)], stand_ins[-len(info.seeded):]
  ys = _expand(info.of, xs)
  total = UOp.usum(*[(ys[i] * seed).sum() for i,seed in zip(info.seeded, seeds)])
  floats = [x for x in xs if x.is_floating_point()]
  grads = dict(zip(floats, total.gradient(*floats)))
  return list(UOp.maketuple(*[grads.get(x, x.const_like(0)) for x in xs]).substitute(dict(zip(stand_ins, srcs)), walk=True).src)

def serial(info:ScanInfo, xs:list[UOp], constants:Sequence[UOp]) -> list[UOp]:
  """The same scan, taken in order. Each constant rides along as one more leaf, so it needs no gradient rule of its own."""
  srcs = xs + [c.expand((1,)*info.axis + (xs[0].shape[info.axis],) + c.shape) for c in constants]
  carry, inputs = (params(role, [head(x, info.axis) for x in srcs]) for role in ("carry", "input"))
  riders = inputs[len(xs):]
  results = info.body(carry[:len(xs)], inputs[:len(xs)], [p.reshape(c.shape) for p,c in zip(riders, constants)])
  return replace(info, body=Body(carry, inputs, (*results, *riders)), associative=False)(*srcs)[:len(xs)]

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
