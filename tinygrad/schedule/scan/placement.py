# A scan of deviceless tensors runs where it is used, once on each such device.
import functools
from dataclasses import replace
from typing import Callable, Collection
from tinygrad.uop.ops import Ops, UOp

def place_scans(sink:UOp) -> UOp:
  return place_deviceless(sink, {Ops.SCAN}, lambda scan, device: scan.replace(arg=replace(scan.arg, device=device)))

def place_deviceless(sink:UOp, ops:Collection[Ops], placed:Callable[[UOp, str|tuple[str, ...]], UOp]) -> UOp:
  waiting: set[UOp] = set()  # deviceless `ops`, and the deviceless values made of them

  @functools.cache
  def on(u:UOp, device:str|tuple[str, ...]) -> UOp:
    if u not in waiting: return u
    new = u.replace(src=tuple(on(s, device) for s in u.src))
    return placed(new, device) if u.op in ops else new

  rebuilt: dict[UOp, UOp] = {}
  for u in sink.toposort(enter_calls=False):
    if u.device is not None: rebuilt[u] = u.replace(src=tuple(on(rebuilt.get(s, s), u.device) for s in u.src))
    elif u.op in ops or any(s in waiting for s in u.src): waiting.add(u)
  return rebuilt.get(sink, sink)
