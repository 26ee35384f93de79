# A scan of deviceless tensors runs where it is used, once on each such device.
import functools
from dataclasses import replace
from tinygrad.uop.ops import Ops, UOp

def place_scans(sink:UOp) -> UOp:
  waiting: set[UOp] = set()  # deviceless scans, and the deviceless values made of them

  @functools.cache
  def on(u:UOp, device:str|tuple[str, ...]) -> UOp:
    if u not in waiting: return u
    return u.replace(src=tuple(on(s, device) for s in u.src), arg=replace(u.arg, device=device) if u.op is Ops.SCAN else u.arg)

  rebuilt: dict[UOp, UOp] = {}
  for u in sink.toposort(enter_calls=False):
    if u.device is not None: rebuilt[u] = u.replace(src=tuple(on(rebuilt.get(s, s), u.device) for s in u.src))
    elif u.op is Ops.SCAN or any(s in waiting for s in u.src): waiting.add(u)
  return rebuilt.get(sink, sink)
