# Makes each argument of a scan's kernel a buffer.
from tinygrad.schedule.scan.builder import Output, new_buffer
from tinygrad.uop.ops import Ops, UOp

def stored(x:UOp, device:str|tuple[str, ...]|None=None) -> UOp:
  out = Output(new_buffer(x, x.shape, x.device or device), x.src[0] if x.op is Ops.CONTIGUOUS else x)
  return out.after(out.dest.store(out.value))

def store_arguments(sink:UOp, kernels:set[UOp]) -> UOp:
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
