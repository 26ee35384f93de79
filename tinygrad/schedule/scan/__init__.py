# Replaces each pointwise SCAN with the first lowering that takes it, in one pass over the graph.
from dataclasses import replace
from tinygrad.schedule.fuse import place_deviceless
from tinygrad.schedule.fuse.graph import Graph
from tinygrad.schedule.fuse.maxima import store_maximized
from tinygrad.schedule.kernel.builder import Builder, new_buffer, written_by
from tinygrad.schedule.kernel.machine import Machine, is_costly
from tinygrad.schedule.scan import plan
from tinygrad.schedule.scan.inline import Inliner
from tinygrad.schedule.scan.kernel import Sweep, Write, chunk_bases
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, graph_rewrite
from tinygrad.uop.scan import MARKERS, Body
from tinygrad.uop.scan_tree import tree

pm_drop_markers = PatternMatcher([(UPat(MARKERS, name="x"), lambda x: x.src[0])])

def prepare_scans(sink:UOp) -> UOp:
  sink = place_deviceless(sink, GroupOp.Scan, lambda node, device: node.replace(arg=replace(node.arg, device=device)))
  return store_maximized(sink)

def lower_scans(sink:UOp) -> UOp:
  inliner = Inliner(graph:=Graph(sink))
  for old in graph.in_order(Ops.SCAN):
    scan = graph.rebuild(old).replace(arg=replace(old.arg, body=plain_body(old)))
    graph.replaced |= inliner.lower(old, scan) or _as_kernels(graph, old, scan, fuse=True) or _as_kernels(graph, old, scan, fuse=False) \
      or graph.results(old, _as_tree(scan))
  return graph.rebuild(sink)

def plain_body(scan:UOp) -> Body: return replace(scan.arg.body, results=graph_rewrite(UOp.maketuple(*scan.arg.body.results), pm_drop_markers).src)

def _as_kernels(graph:Graph, old:UOp, scan:UOp, fuse:bool) -> dict[UOp, UOp]|None:
  """The replacements in the graph, or None if they take more buffers than a kernel may."""
  machine = Machine(scan.device or scan.arg.device)
  region = graph.rebuild_region(_epilogue(graph, old, fuse), old, scan)
  writes = {u: Write(*region[u].src) if u.op is Ops.STORE else Write(new_buffer(u, u.shape, machine.device), region[u]) for u in graph.ends(region)}
  calls = _calls(machine, scan, graph.carried(old), list(writes.values()), fuse)
  if not all(map(machine.can_call, calls)): return None
  return {u: calls[-1] if u.op is Ops.STORE else written_by(write.dest, calls[-1]) for u,write in writes.items()}

def _epilogue(graph:Graph, scan:UOp, fuse:bool) -> list[UOp]:
  """Elementwise ops are left out if they would take more buffers than the scan's own results."""
  region = graph.epilogue(scan, graph.users[scan], fuse)
  buffers = sum(u.op is not Ops.STORE for u in graph.ends(set(region)))
  return region if buffers <= len(graph.users[scan]) else graph.epilogue(scan, graph.users[scan], fuse=False)

def _calls(machine:Machine, scan:UOp, leaves:list[int], writes:list[Write], fuse:bool) -> list[UOp]:
  """In the order in which they run."""
  k, body = Builder(machine, fuse), scan.arg.body
  schedule = plan.choose(scan, machine, is_costly(*body.results, *scan.src, *[write.value for write in writes]))
  if schedule.group or schedule.vectors is plan.Vectors.STEPS: leaves = body.regrouped(leaves)
  calls, bases = chunk_bases(machine, scan, leaves, schedule, fuse) if schedule.chunk else ([], {})
  sweep = Sweep(k, scan, leaves, schedule, bases)
  return [*calls, sweep.call("scan", sweep.run(writes))]

def _as_tree(scan:UOp) -> list[UOp]:
  def combine(left:list[UOp], right:list[UOp]) -> list[UOp]: return [y.expand(x.shape) for y,x in zip(scan.arg.body(left, right), right)]
  return tree(list(scan.src), combine, scan.arg.axis, scan.arg.reverse)

def scan_multi(root:UOp) -> UOp:
  """Each device scans its own lanes. A gradient that arrives sharded in any other way is gathered."""
  from tinygrad.schedule.multi import copy_multi, shard_srcs
  axis = root.gettuple(0).axis
  if axis is None: return root.replace(src=tuple(x if x.axis is None else copy_multi(x, x.device) for x in root.src))
  return UOp.maketuple(*[y.unshard(axis) for y in root.arg(*shard_srcs(root.src, axis))])
