# Short scans as ordinary ops, which fuse with whatever is around them.
from tinygrad.schedule.fuse.graph import Graph
from tinygrad.schedule.scan import plan
from tinygrad.schedule.scan.plan import Saving
from tinygrad.uop.axis import cut
from tinygrad.uop.ops import GroupOp, Ops, UOp

class Inliner:
  def __init__(self, graph:Graph):
    self.graph, self.unstored = graph, _unstored(graph)
    self.overwritten = {u.src[0].base for u in graph.users if u.op is Ops.AFTER}

  def lower(self, old:UOp, scan:UOp) -> dict[UOp, UOp]|None:
    saving = Saving.NONE
    if self.unstored.issuperset(self.graph.users[old]) or self.graph.is_compared(old):
      saving = Saving.LARGE_RESULT if scan.src[0].max_numel() > sum(s.max_numel() for s in _sources(scan)) else Saving.RESULT
    if plan.pools(scan, saving): return self.graph.results(old, pooled(scan))
    # written out, a step could read a row after the assign that it fuses into has changed that row
    if _sources(old) & self.overwritten: return None
    if plan.unrolls(scan, self.graph.carried(old), saving): return self.graph.results(old, unrolled(scan))
    return None

def _unstored(graph:Graph) -> set[UOp]:
  """The values that need no buffer if they fuse, as every use of them ends in a reduce or in a small slice."""
  found: set[UOp] = set()
  def absorbs(user:UOp, u:UOp) -> bool:
    if user.op is Ops.REDUCE or (user.op is Ops.SHRINK and plan.is_small_slice(user, u)): return True
    return user in found and user.op in GroupOp.Elementwise|GroupOp.Movement and user.max_numel() <= u.max_numel()
  for u,users in reversed(graph.users.items()):
    if u._shape is not None and all(absorbs(user, u) for user in users): found.add(u)
  return found

def _sources(scan:UOp) -> set[UOp]:
  fused = scan.toposort(lambda u: u is scan or u.op in GroupOp.Elementwise|GroupOp.Movement)
  return {s for u in fused for s in u.src if s not in fused and not s.is_virtual}

def pooled(scan:UOp) -> list[UOp]:
  x, flips = scan.src[0], (scan.arg.axis,) if scan.arg.reverse else ()
  return [x.flip(flips)._cumalu(scan.arg.axis, scan.arg.body.results[0].op).flip(flips).cast(x.dtype)]

def unrolled(scan:UOp) -> list[UOp]:
  axis, order = scan.arg.axis, -1 if scan.arg.reverse else 1
  first, *rest = [[cut(x, axis, t, 1).squeeze(axis) for x in scan.src] for t in range(scan.src[0].max_shape[axis])][::order]
  steps = [first]
  for inputs in rest: steps.append([y.expand(x.shape) for y,x in zip(scan.arg.body(steps[-1], inputs), inputs)])
  return [UOp.stack(*ys[::order], dim=axis) for ys in zip(*steps)]
