# A launch that is too long for one axis of a GPU's grid is split into its factors, and some lengths have none that fit.
from tinygrad.codegen.gpudims import get_grouped_dims
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import all_int, round_up
from tinygrad.uop.ops import AxisType, Ops, UOp, ssimplify

def pad_to_grid(sink:UOp, limits:tuple[int, ...]) -> UOp:
  """Rounds such a launch up. The spare workgroups repeat the last one, and store nothing."""
  launch = sorted((u for u in sink.toposort() if u.op is Ops.RANGE and u.arg[-1] is AxisType.GLOBAL), key=lambda r: r.arg)
  sizes = tuple(ssimplify(r.src[0]) for r in launch)
  if not all_int(sizes) or _fits(sizes, limits): return sink
  for r,size in zip(launch, sizes):
    # a power of two, times a factor that fits any axis
    padded = round_up(size, 1 << max(0, size.bit_length() - min(limits).bit_length() + 1))
    if size > min(limits) and padded != size: sink = _pad(sink, r, size, r.replace(src=(r.const_like(padded),)))
  return sink

def _fits(sizes:tuple[int, ...], limits:tuple[int, ...]) -> bool:
  try: get_grouped_dims("gidx", sizes, limits, reverse=True)
  except RuntimeError: return False
  return True

def _pad(sink:UOp, old:UOp, size:int, new:UOp) -> UOp:
  rebuilt = {old: new.minimum(size - 1)}
  for u in sink.toposort(lambda u: u is not old):
    src = [new if s is old and u.op is Ops.END else rebuilt[s] for s in u.src]
    if u.op is Ops.STORE and src[0].addrspace is AddrSpace.GLOBAL:
      src[0] = src[0].replace(src=(src[0].src[0], src[0].src[1].valid(new < size), *src[0].src[2:]))
    rebuilt[u] = u.replace(src=tuple(src))
  return rebuilt[sink]
