# The gradient of `initial` takes one step out of a tensor, works on it, and pads it back. That would make the tensor wait for its own last
# step. The same values come from working on every step, and keeping one.
import functools
from tinygrad.schedule.scan.plan import INT_DIVISIONS
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, resolve
from tinygrad.uop.scan import is_const, scans_read

def _unslice(pad:UOp) -> UOp|None:
  places = tuple((start, size) for (start,_),size in zip(pad.marg, pad.src[0].shape))
  if any(resolve(size != 1) and resolve(size != whole) for size,whole in zip(pad.src[0].shape, pad.shape)): return None

  @functools.cache
  def whole(u:UOp) -> UOp:
    if u.op is Ops.SHRINK and u.marg == places and u.src[0].shape == pad.shape and scans_read(u): return u.src[0]
    if u.op not in GroupOp.Elementwise or u.shape != pad.src[0].shape: return u
    # the other steps may divide by zero, and this may end up in an ordinary kernel, which has no guard
    if u.op in INT_DIVISIONS and not is_const(u.src[1]): return u
    return u.replace(src=tuple(map(whole, u.src)))
  if (value:=whole(pad.src[0])) is pad.src[0]: return None
  return pad.replace(dtype=None, src=(UOp.const(True).expand(pad.src[0].shape), *pad.src[1:])).where(value, UOp.const(0, pad.dtype))

pm_unslice = PatternMatcher([(UPat(Ops.PAD, name="pad"), _unslice)])
