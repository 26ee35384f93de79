# Replaces the index ops that are left with kernels. This runs before the scans are lowered, since it makes some.
from tinygrad.schedule.fuse import kernels_in, place_deviceless
from tinygrad.schedule.fuse.graph import Graph
from tinygrad.schedule.index.radix import radix_argsort
from tinygrad.schedule.index.runs import scatter_by_runs
from tinygrad.schedule.index.select import select
from tinygrad.schedule.index.serial import serial_scatter
from tinygrad.schedule.index.tasks import padded_index, place, stored_on
from tinygrad.schedule.kernel.builder import stored
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.uop.index import with_one_pick_axis
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, graph_rewrite
from tinygrad.uop.scan import Devices

def lower_index_ops(sink:UOp) -> UOp:
  lowered = graph_rewrite(place_deviceless(sink, GroupOp.Index, _on_device), pm_lower, name="lower index ops")
  return _write_in_place(lowered, kernels_in(lowered) - kernels_in(sink))

def _on_device(node:UOp, device:Devices) -> UOp:
  return node if node.device is not None else node.replace(src=(*node.src[:-1], stored(node.src[-1], device)))

def _scatter(node:UOp) -> UOp:
  machine, fixed = Machine(node.device), with_one_pick_axis(_at_max_sizes(node))
  table, index, src = fixed.src
  if node.arg.unique: result = place(machine, stored_on(machine, table), index, src, node.arg.axis)
  elif machine.is_gpu: result = scatter_by_runs(machine, fixed)
  else: result = serial_scatter(machine, fixed)
  return result.shrink_to(node.shape)

def _at_max_sizes(scatter:UOp) -> UOp:
  table, index, src = scatter.src
  return scatter.replace(src=(table.pad_to(table.max_shape), padded_index(index, index.max_shape), src.pad_to(src.max_shape)))

def _argsort(node:UOp) -> UOp:
  machine = Machine(node.device)
  return select(machine, node) if node.arg.count else radix_argsort(machine, node.src[0], node.arg.axis, node.arg.bits)

pm_lower = PatternMatcher([
  (UPat(Ops.SCATTER, name="node"), _scatter),
  (UPat(Ops.ARGSORT, name="node"), _argsort),
])

# ***** a result that is then stored in a whole buffer is written there in the first place *****

def _write_in_place(sink:UOp, kernels:set[UOp]) -> UOp:
  graph, moved = Graph(sink), dict[UOp, UOp]()
  for assign in filter(_is_assign, graph.users):
    dest, result = map(_unviewed, (store:=assign.src[1]).src[:2])
    if not _is_written_by(result, kernels): continue
    # another reader might run after the destination has been overwritten
    if _readers(graph, result) != {store}: continue
    if result.device != dest.device or _unviewed(assign.src[0]) is not dest: continue
    if (replaced:=_replaceable(result, dest, _readers(graph, dest) - {assign, store})) is None: continue
    moved |= {replaced: dest.reshape(replaced.shape), assign: result.reshape(assign.shape)}
  return sink.substitute(moved)

def _replaceable(result:UOp, dest:UOp, readers:set[UOp]) -> UOp|None:
  """The buffer of `result` if nothing reads `dest`. Or its table, if that is a copy of `dest` and the only reader, as in x[ids] = v."""
  if not readers: return result.buf_uop if dest.op in GroupOp.Defines else None
  if not _is_assign(table:=result.src[0]) or dest.op not in {*GroupOp.Defines, Ops.AFTER}: return None
  copy = table.src[1]
  return table if readers == {copy} and _unviewed(copy.src[1]) is dest else None

def _is_assign(u:UOp) -> bool: return u.op is Ops.AFTER and len(u.src) == 2 and u.src[1].op is Ops.STORE

def _is_written_by(u:UOp, kernels:set[UOp]) -> bool: return u.op is Ops.AFTER and (call:=u.src[1]).op is Ops.CALL and call.src[0] in kernels

def _unviewed(x:UOp) -> UOp:
  keeps_layout = x.op is Ops.RESHAPE or (x.op is Ops.SHRINK and x.shape == x.src[0].shape)
  return _unviewed(x.src[0]) if keeps_layout else x

def _readers(graph:Graph, x:UOp) -> set[UOp]:
  return {reader for user in graph.users[x] for reader in (_readers(graph, user) if user.op in GroupOp.Movement else (user,))}
