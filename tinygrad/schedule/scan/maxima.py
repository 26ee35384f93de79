# argmax and the gradient of a maximum look for the elements that equal it. Two kernels need not round those alike, since a compiler may
# or may not fuse a multiply with an add, and a scan regroups its steps. So after a scan they are computed once, and stored.
from tinygrad.uop.ops import GroupOp, Ops, UOp

def store_maximized(sink:UOp) -> UOp:
  scanned, maximized, compared = set[UOp](), set[UOp](), set[UOp]()
  for u in (nodes:=sink.toposort(enter_calls=False)):
    if u.op is Ops.SCAN or (u.op is not Ops.AFTER and not scanned.isdisjoint(u.src)): scanned.add(u)
    if u.op is Ops.REDUCE and u.arg[0] is Ops.MAX and u.is_floating_point(): maximized.add(u.src[0].base)
    if u.op in (Ops.CMPNE, Ops.CMPEQ) and u.src[0] is not u.src[1]: compared.update(s.base for s in u.src)
  if not (searched:=scanned & maximized & compared): return sink

  rebuilt: dict[UOp, UOp] = {}
  for u in nodes:
    rebuilt[u] = u.replace(src=tuple(rebuilt.get(s, s) for s in u.src))
    if u in searched and u.op in GroupOp.Elementwise|{Ops.REDUCE, Ops.STACK, Ops.GETTUPLE}: rebuilt[u] = rebuilt[u].contiguous()
  return rebuilt[sink]
