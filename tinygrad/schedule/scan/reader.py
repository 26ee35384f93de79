from __future__ import annotations
import collections, functools
from typing import TYPE_CHECKING
from tinygrad.dtype import AddrSpace
from tinygrad.schedule.indexing import apply_movement_op, broadcast_rngs
from tinygrad.schedule.scan import plan
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp
if TYPE_CHECKING: from tinygrad.schedule.scan.builder import Builder

class Reader:
  """Follows a tensor back through its views, and the ops that are computed in the kernel, to the buffers that it is made of."""
  def __init__(self, k:Builder, size:int):
    self.k, self.size, self.reads = k, size, collections.Counter[UOp]()
    self.at = functools.cache(self._at)

  def _at(self, u:UOp, index:tuple[UOp, ...]) -> UOp:
    if u.op in (Ops.CONST, Ops.RANGE) or (u.op is Ops.PARAM and u.addrspace is AddrSpace.ALU): return u
    if u.op in GroupOp.Movement: return self._view(u, index)
    self.reads[u] += 1
    if u.is_virtual or self._fuses(u):
      if u.op in GroupOp.Elementwise: return u.replace(src=tuple(self.at(s, broadcast_rngs(u, s, index)) for s in u.src))
      if u.op is Ops.STACK: return self._stack(u, index)
      if u.op is Ops.REDUCE: return self._reduce(u, index)
    return self.k.element(u, index)

  def _fuses(self, u:UOp) -> bool:
    """The kernel computes an elementwise op itself, unless it would repeat that many times, or a costly one across a broadcast."""
    if not self.k.fuse or u.op not in GroupOp.Elementwise|{Ops.STACK} or self.reads[u] > plan.MAX_FUSED_READS: return False
    return u.max_numel() >= self.size or not plan.is_costly(u)

  def _view(self, u:UOp, index:tuple[UOp, ...]) -> UOp:
    index = apply_movement_op(u.op, u.src[0].shape, u.marg, index)
    # along an axis of one element no load can go out of bounds, so it needs no gate
    value = self.at(u.src[0], tuple(i.const_like(0) if n == 1 else i for i,n in zip(index, u.src[0].max_shape)))
    return UOp.uprod(*[i.get_valid() for i in index]).where(value, UOp.const(0, u.dtype)) if u.op is Ops.PAD else value

  def _stack(self, u:UOp, index:tuple[UOp, ...]) -> UOp:
    value = self.at(u.src[0], index[1:])
    for i in range(1, len(u.src)): value = (index[0] < i).where(value, self.at(u.src[i], index[1:]))
    return value

  def _reduce(self, u:UOp, index:tuple[UOp, ...]) -> UOp:
    op, count = u.arg
    over = self.k.loops(*u.src[0].shape[:count], kind=AxisType.REDUCE)
    return self.at(u.src[0], over + index).reduce(*over, arg=op)
