# Replaces the index ops that are left with kernels. This runs before the scans are lowered, since it makes some.
from tinygrad.schedule.index.destinations import write_in_place
from tinygrad.schedule.index.radix import radix_argsort
from tinygrad.schedule.index.runs import scatter_by_runs
from tinygrad.schedule.index.serial import serial_scatter
from tinygrad.schedule.index.target import Target, padded_index, place
from tinygrad.schedule.scan.arguments import store_arguments, stored
from tinygrad.schedule.scan.hazards import copy_overwritten
from tinygrad.schedule.scan.placement import place_deviceless
from tinygrad.uop.index import with_one_pick_axis
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, graph_rewrite

def lower_index_ops(sink:UOp, max_bufs:dict[str, int]) -> UOp:
  if not any(u.op in GroupOp.Index for u in sink.toposort(enter_calls=False)): return sink
  lowered = graph_rewrite(place_deviceless(sink, GroupOp.Index, _on_device), pm_lower, ctx=max_bufs, name="lower index ops")
  ours = _kernels(lowered) - _kernels(sink)
  return copy_overwritten(store_arguments(write_in_place(lowered, ours), ours))

def _kernels(sink:UOp) -> set[UOp]: return {u.src[0] for u in sink.toposort(enter_calls=False) if u.op is Ops.CALL}

def _on_device(node:UOp, device:str|tuple[str, ...]) -> UOp:
  return node if node.device is not None else node.replace(src=(*node.src[:-1], stored(node.src[-1], device)))

def _scatter(ctx:dict[str, int], node:UOp) -> UOp:
  target, fixed = Target(node.device, ctx), with_one_pick_axis(_at_max_sizes(node))
  table, index, src = fixed.src
  if node.arg.unique: result = place(target, target.stored(table), index, src, node.arg.axis)
  elif target.renderer.has_local: result = scatter_by_runs(target, fixed)
  else: result = serial_scatter(target, fixed)
  return result.shrink_to(node.shape)

def _at_max_sizes(scatter:UOp) -> UOp:
  table, index, src = scatter.src
  return scatter.replace(src=(table.pad_to(table.max_shape), padded_index(index, index.max_shape), src.pad_to(src.max_shape)))

pm_lower = PatternMatcher([
  (UPat(Ops.SCATTER, name="node"), _scatter),
  (UPat(Ops.ARGSORT, name="node"), lambda ctx,node: radix_argsort(Target(node.device, ctx), node.src[0], node.arg.axis, node.arg.bits)),
])
