# Replaces each SCAN with the first lowering that takes it, in one pass over the graph.
from dataclasses import replace
from tinygrad.schedule.scan.arguments import store_arguments
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.hazards import copy_overwritten
from tinygrad.schedule.scan.inline import Inliner
from tinygrad.schedule.scan.kernels import Kernels
from tinygrad.schedule.scan.maxima import store_maximized
from tinygrad.schedule.scan.placement import place_scans
from tinygrad.schedule.scan.readout import fuse_readouts
from tinygrad.schedule.scan.recurrence import lower_recurrence
from tinygrad.schedule.scan.recurrence.prepare import blank_unused_sources
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat, graph_rewrite
from tinygrad.uop.recurrence import is_recurrence
from tinygrad.uop.scan import MARKERS
from tinygrad.uop.scan_tree import tree

def lower_scans(sink:UOp, max_bufs:dict[str, int]) -> UOp:
  if not _find(sink, Ops.SCAN): return sink
  earlier = {call.src[0] for call in _find(sink, Ops.CALL)}
  sink = place_scans(sink)
  sink = blank_unused_sources(sink)
  sink = store_maximized(sink)
  sink = fuse_readouts(sink, max_bufs)
  graph = Graph(sink)
  inliner = Inliner(graph)
  kernels = Kernels(graph, max_bufs)
  for old in _find(sink, Ops.SCAN):
    if is_recurrence(old):
      graph.replaced |= lower_recurrence(kernels.epilogues, old, max_bufs)
      continue
    scan = _without_markers(graph.rebuild(old))
    graph.replaced |= inliner.lower(old, scan) or kernels.lower(old, scan) or graph.results(old, pointwise_tree(scan))

  lowered = graph.rebuild(sink)
  ours = {call.src[0] for call in _find(lowered, Ops.CALL)} - earlier
  return copy_overwritten(store_arguments(lowered, ours))

def _find(sink:UOp, op:Ops) -> list[UOp]: return [u for u in sink.toposort(enter_calls=False) if u.op is op]

pm_drop_markers = PatternMatcher([(UPat(MARKERS, name="x"), lambda x: x.src[0])])

def _without_markers(scan:UOp) -> UOp:
  results = graph_rewrite(UOp.maketuple(*scan.arg.body.results), pm_drop_markers).src
  return scan.replace(arg=replace(scan.arg, body=replace(scan.arg.body, results=results)))

def pointwise_tree(scan:UOp) -> list[UOp]:
  def combine(left:list[UOp], right:list[UOp]) -> list[UOp]: return [y.expand(x.shape) for y,x in zip(scan.arg.body(left, right), right)]
  return tree(list(scan.src), combine, scan.arg.axis, scan.arg.reverse)
