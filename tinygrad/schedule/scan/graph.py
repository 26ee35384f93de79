import functools
from typing import Sequence
from tinygrad.uop.ops import GroupOp, Ops, UOp, consumer_map_from_toposort
from tinygrad.uop.scan import is_const

def _compares(u:UOp) -> bool:
  if u.op is Ops.REDUCE: return u.arg[0] is Ops.MAX
  return u.op in GroupOp.Comparison and u.src[0] is not u.src[1] and not any(map(is_const, u.src))

class Graph:
  """A graph whose scans are replaced one by one, in order. Every other node is rebuilt once, when it is first needed."""
  def __init__(self, sink:UOp):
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
    return dest.op is Ops.PARAM and len(self.users[dest]) == 2  # its STORE and its AFTER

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
