# A table is a carry that a step changes only by overwriting some of its elements. That can be done in place, and it can be undone.
from typing import Sequence
from tinygrad.helpers import argsort
from tinygrad.uop.index import gather, overwrite
from tinygrad.uop.ops import Ops, UOp

LAYOUTS = {Ops.RESHAPE, Ops.PERMUTE}

def is_overwrite(u:UOp) -> bool: return u.op is Ops.SCATTER and u.arg.op is Ops.STORE

def unviewed(x:UOp, view:UOp) -> UOp:
  """`x`, which has the layout of `view`, in that of its src."""
  return x.permute(argsort(view.marg)) if view.op is Ops.PERMUTE else x.reshape(view.src[0].shape)

def write_chain(before:UOp, after:UOp) -> list[UOp]:
  """The overwrites and the views that lead from `before` to `after`. Empty if anything else does, or if the views move an element."""
  chain: list[UOp] = []
  while after.op in LAYOUTS|{Ops.CONTIGUOUS} or is_overwrite(after):
    chain.insert(0, after)
    after = after.src[0]
  return chain if after is before and any(map(is_overwrite, chain)) and _cancel(before, chain) else []

def _cancel(base:UOp, chain:list[UOp]) -> bool:
  x = base
  for u in chain:
    if u.op is Ops.RESHAPE: x = (x.src[0] if x.op is Ops.RESHAPE else x).reshape(u.shape)
    if u.op is Ops.PERMUTE: x = x.src[0].permute([x.marg[d] for d in u.marg]) if x.op is Ops.PERMUTE else x.permute(u.marg)
  return x is base

def overwritten(write:UOp) -> UOp: return gather(write.src[0], write.src[1], write.arg.axis)

def undone(table:UOp, chain:Sequence[UOp], saved:dict[UOp, UOp]) -> UOp:
  """Takes `table` from the end of `chain` to its start. `saved` stands in for the index of each write, and for what it overwrote."""
  for u in reversed(chain):
    table = overwrite(table, saved[u.src[1]], saved[overwritten(u)], u.arg.axis) if is_overwrite(u) else unviewed(table, u)
  return table

def masks_of_writes(mask:UOp, chain:Sequence[UOp]) -> dict[UOp, UOp]:
  """`mask` has the shape of the table. Returns it in the layout of each write."""
  found: dict[UOp, UOp] = {}
  for u in chain:
    if u.op in LAYOUTS: mask = mask._mop(u.op, u.marg)
    if is_overwrite(u): found[u] = mask
  return found

def only_where(write:UOp, mask:UOp) -> UOp:
  table, index, src = write.src
  return write.replace(src=(table, gather(mask, index, write.arg.axis).where(index, -1), src))
