# A kernel may need a buffer as it was before an assign, and also a value from after it. No order of kernels allows that.
# What fuses with a scan is not what would fuse with a reduce, so in a graph with scans the old contents are copied first.
from tinygrad.dtype import AddrSpace
from tinygrad.schedule.scan.arguments import stored
from tinygrad.uop.ops import GroupOp, Ops, UOp

def _operands(u:UOp) -> tuple[UOp, ...]: return u.src[1:] if u.op in (Ops.STORE, Ops.AFTER, Ops.CALL) else u.src

def _conflicts(nodes:list[UOp]) -> dict[UOp, list[UOp]]:
  """For each node that has any, the states of buffers that it reads, but that are overwritten before it can run."""
  states = {u.src[0].base: None for u in nodes if u.op is Ops.AFTER and u.addrspace is not AddrSpace.ALU}
  bit = {state: 1 << i for i,state in enumerate(states)}
  reads: dict[UOp, int] = {}
  overwritten: dict[UOp, int] = {}
  for u in nodes:
    reads[u] = overwritten[u] = 0
    for s in u.src: overwritten[u] |= overwritten.get(s, 0)
    if u.op is Ops.AFTER: overwritten[u] |= bit.get(u.src[0].base, 0)
    elif u.op is not Ops.SINK:
      for s in _operands(u): reads[u] |= reads[s]
    reads[u] |= bit.get(u, 0)
  return {u: [state for state in states if both & bit[state]] for u in nodes if (both:=reads[u] & overwritten[u])}

def copy_overwritten(sink:UOp) -> UOp:
  nodes = list(sink.toposort(enter_calls=False))
  if not (conflicts:=_conflicts(nodes)): return sink
  stale = {state for states in conflicts.values() for state in states}
  rebuilt: dict[UOp, UOp] = {}
  copied: dict[UOp, UOp] = {}  # a stale state and its views, as views of the copy
  for u in nodes:
    # a call with no conflict of its own may be the one that writes
    is_reader = u.op not in GroupOp.Movement|{Ops.AFTER, Ops.SINK} and (u.op is not Ops.CALL or u in conflicts)
    kept = len(u.src) - len(_operands(u)) if is_reader else len(u.src)
    rebuilt[u] = u.replace(src=(*[rebuilt.get(s, s) for s in u.src[:kept]], *[copied.get(s, rebuilt[s]) for s in u.src[kept:]]))
    if u in stale: copied[u] = stored(rebuilt[u])
    elif u.op in GroupOp.Movement and u.src[0] in copied: copied[u] = u.replace(src=(copied[u.src[0]], *u.src[1:]))
  return rebuilt[sink]
