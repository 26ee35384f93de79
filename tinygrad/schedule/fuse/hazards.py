#   old = x.cumsum(); x.assign(x * 2); old + x.sum()
# Fused, that is one kernel which reads x as it was before the assign, and needs a value from after it. No order of kernels allows that.
# What fuses with a scan is not what would fuse with a reduce, so in a graph with scans the old contents are copied first.
from tinygrad.dtype import AddrSpace
from tinygrad.schedule.kernel.builder import stored
from tinygrad.uop.ops import GroupOp, Ops, UOp

def _is_read(u:UOp, position:int) -> bool:
  """Whether `u` takes the value of that src. It may only pass the buffer on, or write to it."""
  return u.op not in (Ops.AFTER, Ops.SINK) and not (position == 0 and u.op in (Ops.STORE, Ops.CALL))

def _conflicts(nodes:list[UOp]) -> dict[UOp, list[UOp]]:
  """For each node that has any, the states of buffers that it reads, but that are overwritten before it can run."""
  states = {u.src[0].base: None for u in nodes if u.op is Ops.AFTER and u.addrspace is not AddrSpace.ALU}
  bit = {state: 1 << i for i,state in enumerate(states)}
  reads: dict[UOp, int] = {}        # sets of states, as bits
  overwritten: dict[UOp, int] = {}
  for u in nodes:
    reads[u] = bit.get(u, 0)
    overwritten[u] = bit.get(u.src[0].base, 0) if u.op is Ops.AFTER else 0
    for i,s in enumerate(u.src):
      overwritten[u] |= overwritten.get(s, 0)
      if _is_read(u, i): reads[u] |= reads[s]
  return {u: [state for state in states if both & bit[state]] for u in nodes if (both:=reads[u] & overwritten[u])}

def copy_overwritten(sink:UOp) -> UOp:
  nodes = list(sink.toposort(enter_calls=False))
  if not (conflicts:=_conflicts(nodes)): return sink
  stale = {state for states in conflicts.values() for state in states}
  rebuilt: dict[UOp, UOp] = {}
  copied: dict[UOp, UOp] = {}  # a stale state and its views, as views of the copy
  for u in nodes:
    # a call with no conflict of its own may be the one that writes
    takes_copies = u.op not in GroupOp.Movement and (u.op is not Ops.CALL or u in conflicts)
    srcs = [copied[s] if takes_copies and s in copied and _is_read(u, i) else rebuilt.get(s, s) for i,s in enumerate(u.src)]
    rebuilt[u] = u.replace(src=tuple(srcs))
    if u in stale: copied[u] = stored(rebuilt[u])
    elif u.op in GroupOp.Movement and u.src[0] in copied: copied[u] = u.replace(src=(copied[u.src[0]], *u.src[1:]))
  return rebuilt[sink]
