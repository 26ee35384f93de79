# A result that is then stored in a whole buffer is written there in the first place.
from tinygrad.schedule.scan.graph import Graph
from tinygrad.uop.ops import GroupOp, Ops, UOp

def write_in_place(sink:UOp, kernels:set[UOp]) -> UOp:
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
