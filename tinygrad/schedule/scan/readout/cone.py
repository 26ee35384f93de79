# Follows a scan's results through views and elementwise ops, to the uses that need only a little of them.
import heapq
from typing import Container, NamedTuple
from tinygrad.helpers import flatten, unwrap
from tinygrad.schedule.indexing import apply_movement_op
from tinygrad.schedule.scan.builder import Index
from tinygrad.schedule.scan.graph import Graph
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp, resolve, sint

def coordinates(shape:tuple[sint, ...]) -> Index:
  """Stands for any element of a scan of this shape. The ranges count down from -1, which keeps them apart from a kernel's own."""
  return tuple(UOp.range(n, -1-d, AxisType.WEAK).simplify() for d,n in enumerate(shape))

def axes_of(*values:UOp) -> set[int]: return {-1-r.arg[0] for r in flatten(v.ranges for v in values) if r.arg[-1] is AxisType.WEAK}

class Readout(NamedTuple):
  """A REDUCE of the states, or a SHRINK of them to the last step."""
  node: UOp
  at: Index  # the element of its src that is made of the state at the scan's coordinates
  after: tuple[UOp, ...] = ()  # a chain of views and elementwise ops, which run before the result is stored

  @property
  def stored(self) -> UOp: return (self.node, *self.after)[-1]

  @property
  def is_last(self) -> bool: return self.node.op is Ops.SHRINK

  @property
  def reduced(self) -> set[int]: return set() if self.is_last else axes_of(*self.at[:self.node.arg[1]])

  @property
  def kept(self) -> Index: return self.at if self.is_last else self.at[self.node.arg[1]:]

class Cone(NamedTuple):
  nodes: set[UOp]          # views and elementwise ops
  readouts: list[Readout]
  others: set[UOp]         # the uses that are neither

def index_in(user:UOp, src:UOp, index:Index) -> Index|None:
  """Where an element of `src` ends up in `user`, if each ends up in one place."""
  if user.op in (Ops.PAD, Ops.SHRINK) or resolve(user.numel() != src.numel()): return None
  if user.op is Ops.PERMUTE: return tuple(index[d] for d in user.marg)
  if user.op is Ops.FLIP: return apply_movement_op(Ops.FLIP, user.shape, user.marg, index)
  return index if user.shape == src.shape else apply_movement_op(Ops.RESHAPE, user.shape, src.shape, index)

def find_cone(graph:Graph, scan:UOp, taken:Container[UOp]) -> Cone|None:
  """None if the states have a use that is neither a readout nor `taken` care of by another kernel."""
  indices: dict[UOp, Index|None] = dict.fromkeys(graph.users[scan], coordinates(scan.src[0].shape))
  cone = Cone(set(indices), [], set())
  todo = sorted((graph.position[v], v) for v in {v for u in indices for v in graph.users[u]})
  seen = {u for _,u in todo}
  while todo:
    _, u = heapq.heappop(todo)
    src = next((s for s in u.src if indices.get(s) is not None), None)
    if u in taken: cone.others.add(u)
    elif src is not None and _is_readout(scan, readout:=Readout(u, unwrap(indices[src]))): cone.readouts.append(readout)
    elif u.op not in GroupOp.Elementwise|GroupOp.Movement: return None
    else:
      cone.nodes.add(u)
      indices[u] = None if src is None else index_in(u, src, unwrap(indices[src]))
      for v in graph.users[u].keys() - seen: heapq.heappush(todo, (graph.position[v], v))
      seen.update(graph.users[u])
  return cone

def _is_readout(scan:UOp, candidate:Readout) -> bool:
  if candidate.node.op is Ops.REDUCE: return not candidate.reduced & axes_of(*candidate.kept)
  shape, axis = scan.src[0].shape, scan.arg.axis
  if candidate.node.op is not Ops.SHRINK or (step:=coordinates(shape)[axis]) not in candidate.at: return False
  start, size = candidate.node.marg[candidate.at.index(step)]
  return not resolve(size != 1) and not resolve(start != (0 if scan.arg.reverse else shape[axis]-1))
