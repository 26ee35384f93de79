# What comes before and after the passes that replace ops with kernels of ours.
import functools
from typing import Callable, Collection
from tinygrad.schedule.fuse.graph import find
from tinygrad.schedule.fuse.hazards import copy_overwritten
from tinygrad.schedule.kernel.builder import stored
from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.scan import Devices

def with_kernels(sink:UOp, ops:Collection[Ops], *passes:Callable[[UOp], UOp]) -> UOp:
  """Runs `passes` if the graph has one of `ops`."""
  if not find(lowered:=sink, ops): return sink
  for lower in passes: lowered = lower(lowered)
  if lowered is sink: return sink
  return copy_overwritten(_store_arguments(lowered, kernels_in(lowered) - kernels_in(sink)))

def kernels_in(sink:UOp) -> set[UOp]: return {call.src[0] for call in find(sink, {Ops.CALL})}

def place_deviceless(sink:UOp, ops:Collection[Ops], placed:Callable[[UOp, Devices], UOp]) -> UOp:
  """An op on deviceless tensors runs where it is used, once on each such device."""
  waiting: set[UOp] = set()  # deviceless `ops`, and the deviceless values made of them

  @functools.cache
  def on(u:UOp, device:Devices) -> UOp:
    if u not in waiting: return u
    new = u.replace(src=tuple(on(s, device) for s in u.src))
    return placed(new, device) if u.op in ops else new

  rebuilt: dict[UOp, UOp] = {}
  for u in sink.toposort(enter_calls=False):
    if u.device is not None: rebuilt[u] = u.replace(src=tuple(on(rebuilt.get(s, s), u.device) for s in u.src))
    elif u.op in ops or any(s in waiting for s in u.src): waiting.add(u)
  return rebuilt.get(sink, sink)

def _store_arguments(sink:UOp, kernels:set[UOp]) -> UOp:
  """Stores what has yet to be computed. Left to rangeify, a value that folds would lose its buffer or its dtype."""
  nodes = sink.toposort(enter_calls=False)
  calls = {u for u in nodes if u.op is Ops.CALL and u.src[0] in kernels}
  computed = {x for call in calls for x in call.src[1:] if x.base.op not in (Ops.PARAM, Ops.BUFFER, Ops.AFTER, Ops.COPY, Ops.MSELECT, Ops.MSTACK)}
  rebuilt: dict[UOp, UOp] = {}
  def argument(x:UOp, call:UOp) -> UOp: return (stored(rebuilt[x], call.device) if x.device is None else rebuilt[x]).base
  for u in nodes:
    new = u.replace(src=tuple(argument(s, u) if u in calls and s in computed else rebuilt.get(s, s) for s in u.src))
    rebuilt[u] = stored(new) if u in computed and u.device is not None else new
  return rebuilt[sink]
