# The graph around a scan or a loop: who uses what, and which of the ops after it can run in its kernel.
import functools, heapq
from typing import Callable, Collection, Container, Iterable, Iterator, NamedTuple, Sequence
from tinygrad.uop.ops import GroupOp, Ops, UOp, consumer_map_from_toposort
from tinygrad.uop.scan import is_const

def find(sink:UOp, ops:Collection[Ops]) -> list[UOp]: return [u for u in sink.toposort(enter_calls=False) if u.op in ops]

def _compares(u:UOp) -> bool:
  if u.op is Ops.REDUCE: return u.arg[0] is Ops.MAX
  return u.op in GroupOp.Comparison and u.src[0] is not u.src[1] and not any(map(is_const, u.src))

class _Place(NamedTuple):
  depth: int = 0  # the most scans and loops on a path to it
  size: int = 0
  position: int = 0

class Graph:
  """A graph whose scans are replaced one by one, in order. Every other node is rebuilt once, when it is first needed."""
  def __init__(self, sink:UOp, anchors:Container[UOp]=()):
    """`anchors` are other nodes that get a kernel of ours, and count as scans here."""
    self.anchors = anchors
    self.users = consumer_map_from_toposort(sink.toposort(enter_calls=False))  # in topological order
    self.replaced: dict[UOp, UOp] = {}

  @functools.cached_property
  def position(self) -> dict[UOp, int]: return {u: i for i,u in enumerate(self.users)}

  @functools.cached_property
  def compared(self) -> set[UOp]:
    """
    The values that go into a maximum or a comparison. A later schedule may look for the element that equals a maximum, as its gradient
    does, so how they round must not depend on what else uses them.
    """
    found: set[UOp] = set()
    for u,users in reversed(self.users.items()):
      if any(_compares(user) or (user in found and user.op in GroupOp.Elementwise|GroupOp.Movement) for user in users): found.add(u)
    return found

  def is_compared(self, scan:UOp) -> bool: return not self.compared.isdisjoint(self.users[scan])

  def carried(self, scan:UOp) -> list[int]:
    """The leaves that it takes to get those results of `scan` that are used."""
    return scan.arg.body.carried(u.arg for u in self.users[scan])

  def results(self, scan:UOp, values:Sequence[UOp]|dict[int, UOp]) -> dict[UOp, UOp]: return {u: values[u.arg] for u in self.users[scan]}

  def is_unread(self, dest:UOp) -> bool:
    """Only a buffer that nothing reads can be written before the whole input has been read."""
    if dest.op in GroupOp.Movement: return len(self.users[dest]) == 1 and self.is_unread(dest.src[0])
    return dest.op in GroupOp.Defines and len(self.users[dest]) == 2  # its STORE and its AFTER

  def after(self, start:list[UOp], goes_on:Callable[[UOp], bool]) -> Iterator[UOp]:
    """The users of `start` in topological order, and those of each one for which `goes_on` holds once it has been seen."""
    todo, seen = [(self.position[u], u) for u in sorted(start, key=self.position.__getitem__)], set(start)
    while todo:
      if (u:=heapq.heappop(todo)[1]) not in start: yield u
      for v in self.users[u].keys() - seen if goes_on(u) else ():
        heapq.heappush(todo, (self.position[v], v))
        seen.add(v)

  def rebuild(self, root:UOp) -> UOp:
    """`root` with all replacements made. The scans that it depends on must have been replaced."""
    for u in root.toposort(lambda u: u not in self.replaced, enter_calls=False):
      self.replaced[u] = u.replace(src=tuple(self.replaced.get(s, s) for s in u.src))
    return self.replaced[root]

  def rebuild_region(self, region:list[UOp], old:UOp, new:UOp) -> dict[UOp, UOp]:
    """The nodes of `region` as functions of the scan `new`, which stands for `old`."""
    rebuilt = {old: new}
    for u in region: rebuilt[u] = u.replace(src=tuple(rebuilt[s] if s in rebuilt else self.rebuild(s) for s in u.src))
    return rebuilt

  # ***** epilogues *****

  @functools.cached_property
  def _last_scan(self) -> dict[UOp, _Place]:
    """The place in `in_order` of the last one that a node depends on."""
    found: dict[UOp, _Place] = {}
    for u,i in self.position.items():
      found[u] = last = max((found.get(s, _Place()) for s in u.src), default=_Place())
      if u.op in GroupOp.Scan: found[u] = _Place(last.depth + 1, max((y.max_numel() for y in u.results_like), default=0), i)
      if u in self.anchors: found[u] = _Place(last.depth + 1, u.max_numel(), i)
    return found

  def in_order(self, op:Ops) -> list[UOp]:
    """In the order in which they are replaced. Larger ones come later, as what follows two of them can only run in the later one's kernel."""
    return sorted((u for u in self.users if u.op is op and (op in GroupOp.Scan or u in self.anchors)), key=self._last_scan.__getitem__)

  def joins(self, u:UOp, region:Container[UOp], scan:UOp, fuse:bool) -> bool:
    """Whether `u` can run in the kernel of `scan`, which computes `region`."""
    if u.op not in GroupOp.Elementwise|{Ops.STORE}: return False
    # an operand from outside must be ready before the kernel runs
    if not all(s.shape == u.shape if s in region else self._last_scan[s] < self._last_scan[scan] for s in u.src): return False
    return self.is_unread(u.src[0]) if u.op is Ops.STORE else fuse and not u.is_virtual

  def epilogue(self, scan:UOp, start:Iterable[UOp], fuse:bool) -> list[UOp]:
    """`start` and the STOREs of it, in order. With `fuse` also the elementwise ops after it."""
    region = dict.fromkeys(start)
    for u in self.after(list(region), goes_on=region.__contains__):
      if self.joins(u, region, scan, fuse): region[u] = None
    return list(region)

  def elementwise_after(self, scan:UOp, start:UOp) -> list[UOp]:
    """The most ops after `start` of which only the last has other uses."""
    region = [u for u in self.epilogue(scan, [start], fuse=True) if u.op is not Ops.STORE]
    while self.ends(set(region)) != region[-1:]: region.pop()
    return region[1:]

  def ends(self, region:Collection[UOp]) -> list[UOp]:
    """The nodes of `region` that are used outside it."""
    return [u for u in region if any(v not in region for v in self.users[u])]
