# The gradients of GATHER and SCATTER are made of those two, so higher orders follow.
from tinygrad.dtype import dtypes
from tinygrad.uop.index import accumulate, gather, in_range, last_writers, overwrite, positions, with_one_pick_axis
from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.scan_tree import scratch

def gather_gradient(ctx:UOp, node:UOp) -> tuple[UOp|None, ...]:
  (table, index), axis, dy = node.src, node.arg.axis, ctx.cast(node.dtype)
  if node.arg.unique: return overwrite(table.const_like(0), index, dy, axis, unique=True), None
  return accumulate(Ops.ADD, table.shape, index, dy, axis), None

def scatter_gradient(ctx:UOp, node:UOp) -> tuple[UOp|None, ...]:
  dy = ctx.cast(node.dtype)
  if node.arg.op is Ops.STORE: return _overwrite_gradient(dy, node)
  if node.arg.op is Ops.ADD: return None, None, _picked(dy, node)
  return None, None, _max_gradient(dy, node) if node.arg.op is Ops.MAX else _product_gradient(dy, node)

def _picked(bins:UOp, node:UOp) -> UOp: return gather(bins, node.src[1], node.arg.axis, node.arg.unique)

def _into_bins(op:Ops, values:UOp, node:UOp) -> UOp: return accumulate(op, node.shape, node.src[1], values, node.arg.axis)

def _overwrite_gradient(dy:UOp, node:UOp) -> tuple[UOp|None, ...]:
  _, index, src = node.src
  if node.arg.unique: return node.replace(src=(dy, index, src.const_like(0))), None, _picked(dy, node)
  writers = last_writers(flat:=with_one_pick_axis(node))
  stays = _picked(writers, flat).eq(positions(flat.src[1].shape, node.arg.axis)).reshape(index.shape)
  kept = node.replace(src=(dy, index, src.const_like(0))) if index.max_numel() < node.max_numel() else (writers < 0).where(dy, 0)
  return kept, None, stays.where(_picked(dy, node), 0)

def _max_gradient(dy:UOp, node:UOp) -> UOp:
  """The elements that equal their bin's maximum share its gradient."""
  src = scratch(node.src[2].detach())  # stored, as two kernels need not round it alike
  is_max = src.eq(_picked(_into_bins(Ops.MAX, src, node), node))
  ties = _into_bins(Ops.ADD, is_max.cast(dtypes.int32), node)
  return is_max.where(_picked(dy / ties.maximum(1), node), 0)

def _product_gradient(dy:UOp, node:UOp) -> UOp:
  """An element's derivative is the product of the others in its bin. Zeros are counted, since they cannot be divided out."""
  _, index, src = node.src
  is_zero = src.eq(0)
  factors = (is_zero | ~in_range(index, node.shape[node.arg.axis])).where(1, src)
  only_zero = _into_bins(Ops.ADD, is_zero.cast(dtypes.int32), node).eq(1)
  at_zero = only_zero.where(dy * _into_bins(Ops.MUL, factors, node), 0)
  return is_zero.where(_picked(at_zero, node), _picked(dy * node, node) / factors)
