# argmax and the gradient of a maximum look for the elements that equal it. Two kernels need not round those alike, since a compiler may
# or may not fuse a multiply with an add, and a scan regroups its steps. So after a scan they are computed once, and stored.
from tinygrad.uop.ops import GroupOp, Ops, UOp

def store_maximized(sink:UOp) -> UOp:
  nodes = list(sink.toposort(enter_calls=False))
  if not (searched:=_searched(nodes)): return sink
  rebuilt: dict[UOp, UOp] = {}
  for u in nodes:
    rebuilt[u] = u.replace(src=tuple(rebuilt.get(s, s) for s in u.src))
    if u in searched and u.op in GroupOp.Elementwise|{Ops.REDUCE, Ops.STACK, Ops.GETTUPLE}: rebuilt[u] = rebuilt[u].contiguous()
  return rebuilt[sink]

def _searched(nodes:list[UOp]) -> set[UOp]:
  """What comes of a scan, and is compared with its own maximum."""
  scanned, searched, maxima = set[UOp](), set[UOp](), dict[UOp, list[UOp]]()
  for u in nodes:
    if u.op in GroupOp.Scan or (u.op is not Ops.AFTER and not scanned.isdisjoint(u.src)): scanned.add(u)
    if u not in scanned: continue
    if u.op is Ops.REDUCE and u.arg[0] is Ops.MAX and u.is_floating_point(): maxima.setdefault(u.src[0].base, []).append(u)
    if u.op in (Ops.CMPNE, Ops.CMPEQ):
      searched.update(x.base for x,other in (u.src, u.src[::-1]) if any(m in other.toposort() for m in maxima.get(x.base, ())))
  return searched
