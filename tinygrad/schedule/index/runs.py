# A scatter on a GPU, with no atomics. Sorted by index, the elements of a bin form a run. A scan joins each run, and its last element is placed.
from tinygrad.dtype import dtypes
from tinygrad.schedule.index import plan
from tinygrad.schedule.index.radix import radix_argsort, radix_sort
from tinygrad.schedule.index.tasks import call_kernel, place, stored_on, varying_axes
from tinygrad.schedule.kernel.builder import Builder, written_by
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.statements import Assign, emit
from tinygrad.uop.axis import delay, is_head, put
from tinygrad.uop.index import argsort, gather, in_range
from tinygrad.uop.one_hot import one_hot
from tinygrad.uop.ops import AxisType, Ops, UOp, identity_element

def scatter_by_runs(machine:Machine, node:UOp) -> UOp:
  if plan.fuses_on_a_gpu(node): return one_hot(node)
  (table, index, src), axis = node.src, node.arg.axis
  bins, varying = table.max_shape[axis], varying_axes(machine, index)
  # lanes that share their index are sorted once
  index = index.shrink_to(tuple(n if d == axis or d in varying else 1 for d,n in enumerate(index.shape)))
  if node.arg.op is Ops.STORE or index.shape != src.shape: index, most = in_range(index, bins).where(index, bins), bins
  else:
    # a bin for what is out of range could take one more pass
    src, most = in_range(index, bins).where(src, identity_element(node.arg.op, src.dtype)), bins - 1
    index = in_range(index, bins).where(index, 0)
  index, src = _by_index(machine, index, src, axis, max(1, most.bit_length()))
  if node.arg.op is not Ops.STORE: src = _joined(src, _edges(index, axis, reverse=False), axis, node.arg.op)
  if plan.searches_for_runs(bins, index.max_shape[axis]): return _place_found(machine, stored_on(machine, table), index.expand(src.shape), src, axis)
  lasts = _edges(index, axis, reverse=True).where(index, -1)
  return place(machine, stored_on(machine, table), lasts.expand(src.shape), src, axis)

def _by_index(machine:Machine, index:UOp, src:UOp, axis:int, bits:int) -> tuple[UOp, UOp]:
  """Both, sorted. A source with an index for each element moves along with that, which saves two gathers."""
  def keys(index:UOp) -> UOp: return index.cast(dtypes.uint64 if bits > 32 else dtypes.uint32)
  is_short = plan.fuses(argsort(keys(index), axis, bits))
  if not is_short and index.shape == src.shape and bits <= 32 - plan.MOST_DIGIT_BITS:
    src, sorted_keys = radix_sort(machine, keys(index), axis, bits, src)
    return sorted_keys.cast(dtypes.int32), src
  index = stored_on(machine, index)
  order = one_hot(argsort(keys(index), axis, bits)) if is_short else radix_argsort(machine, keys(index), axis, bits)
  return stored_on(machine, one_hot(gather(index, order, axis))), one_hot(gather(src, order.expand(src.shape), axis))

def _place_found(machine:Machine, table:UOp, index:UOp, src:UOp, axis:int) -> UOp:
  """Each bin finds the last element of its run by a binary search."""
  def body(k:Builder, index:UOp, src:UOp) -> UOp:
    at, picks = k.loops(*table.shape, kind=AxisType.WEAK), index.max_shape[axis]
    def read(x:UOp, position:UOp) -> UOp: return k.read(put(at, axis, position.cast(dtypes.weakint)), x)[0]
    last, own = UOp.const(0, dtypes.int32), at[axis].cast(index.dtype)
    for bit in reversed(range((picks - 1).bit_length())):
      probe = (last + 2**bit).minimum(picks - 1)
      last = (read(index, probe) <= own).where(probe, last)
    return emit(k, [Assign(k.read(at, table)[0], read(src, last), at).only_if(read(index, last).eq(own))])
  return written_by(table, call_kernel(machine, "place_found", body, index, src, serial=False))

def _edges(index:UOp, axis:int, reverse:bool) -> UOp:
  """The first element of each run, or in reverse the last."""
  return is_head(index, axis, reverse) | index.ne(delay(index, axis, reverse))

def _joined(src:UOp, firsts:UOp, axis:int, op:Ops) -> UOp:
  def join(left:tuple[UOp, UOp], right:tuple[UOp, UOp]) -> tuple[UOp, UOp]:
    return left[0] | right[0], right[0].where(right[1], left[1].alu(op, right[1]))
  return UOp.associative_scan((firsts, src), join, axis)[1]  # type: ignore[arg-type]
