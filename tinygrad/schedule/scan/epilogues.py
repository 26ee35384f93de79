import heapq
from tinygrad.schedule.scan.graph import Graph
from tinygrad.uop.ops import GroupOp, Ops, UOp

class Epilogues:
  """Finds the ops after a scan that run in its kernel."""
  def __init__(self, graph:Graph):
    self.graph, self.users, self.nodes, self.position = graph, graph.users, list(graph.users), graph.position
    self.last_scan: dict[UOp, int] = {}  # the position of the last scan that a node depends on
    for u,i in self.position.items():
      self.last_scan[u] = i if u.op is Ops.SCAN else max((self.last_scan.get(s, -1) for s in u.src), default=-1)

  def region(self, scan:UOp, fuse:bool) -> list[UOp]:
    """The scan's results and the STOREs of them. With `fuse` also the elementwise ops after them, unless that takes more buffers."""
    region = dict(self.users[scan])
    todo = sorted(self.position[v] for u in region for v in self.users[u])
    while todo:
      u = self.nodes[heapq.heappop(todo)]
      if u in region or not self.joins(u, region, scan, fuse): continue
      region[u] = None
      for v in self.users[u]: heapq.heappush(todo, self.position[v])
    buffers = sum(u.op is not Ops.STORE and any(v not in region for v in self.users[u]) for u in region)
    return list(region) if buffers <= len(self.users[scan]) else self.region(scan, fuse=False)

  def joins(self, u:UOp, region:dict[UOp, None], scan:UOp, fuse:bool) -> bool:
    if u.op not in GroupOp.Elementwise|{Ops.STORE}: return False
    # an operand from outside must be ready before the kernel runs
    if not all(s.shape == u.shape if s in region else self.last_scan.get(s, -1) < self.position[scan] for s in u.src): return False
    return self.graph.is_unread(u.src[0]) if u.op is Ops.STORE else fuse and not u.is_virtual
