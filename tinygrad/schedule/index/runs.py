# A scatter on a GPU, with no atomics. Sorted by index, the elements of a bin form a run. A scan joins each run, and its last element is placed.
from tinygrad.dtype import dtypes
from tinygrad.schedule.index import plan
from tinygrad.schedule.index.radix import radix_argsort
from tinygrad.schedule.index.tasks import place, stored_on, varying_axes
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.uop.axis import delay, is_head
from tinygrad.uop.index import argsort, gather, in_range
from tinygrad.uop.one_hot import one_hot
from tinygrad.uop.ops import Ops, UOp

def scatter_by_runs(machine:Machine, node:UOp) -> UOp:
  if plan.fuses_on_a_gpu(node): return one_hot(node)
  (table, index, src), axis = node.src, node.arg.axis
  bins, varying = table.max_shape[axis], varying_axes(machine, index)
  # lanes that share their index are sorted once
  index = index.shrink_to(tuple(n if d == axis or d in varying else 1 for d,n in enumerate(index.shape)))
  index = stored_on(machine, in_range(index, bins).where(index, bins))
  order = _order(machine, index.cast(dtypes.uint64 if bins > dtypes.uint32.max else dtypes.uint32), axis, bins.bit_length())

  index, src = stored_on(machine, one_hot(gather(index, order, axis))), one_hot(gather(src, order.expand(src.shape), axis))
  if node.arg.op is not Ops.STORE: src = _joined(src, _edges(index, axis, reverse=False), axis, node.arg.op)
  lasts = _edges(index, axis, reverse=True).where(index, -1)
  return place(machine, stored_on(machine, table), lasts.expand(src.shape), src, axis)

def _order(machine:Machine, keys:UOp, axis:int, bits:int) -> UOp:
  return one_hot(node) if plan.fuses(node:=argsort(keys, axis, bits)) else radix_argsort(machine, keys, axis, bits)

def _edges(index:UOp, axis:int, reverse:bool) -> UOp:
  """The first element of each run, or in reverse the last."""
  return is_head(index, axis, reverse) | index.ne(delay(index, axis, reverse))

def _joined(src:UOp, firsts:UOp, axis:int, op:Ops) -> UOp:
  def join(left:tuple[UOp, UOp], right:tuple[UOp, UOp]) -> tuple[UOp, UOp]:
    return left[0] | right[0], right[0].where(right[1], left[1].alu(op, right[1]))
  return UOp.associative_scan((firsts, src), join, axis)[1]  # type: ignore[arg-type]
