# Takes the index ops down to each device's part, and writes out those that need no kernel of their own.
from tinygrad.dtype import dtypes, sum_acc_dtype
from tinygrad.helpers import ALLREDUCE_CAST
from tinygrad.schedule.index import plan
from tinygrad.uop.index import accumulate, index_axis, picked_shard_axis
from tinygrad.uop.narrow import narrowed
from tinygrad.uop.one_hot import one_hot
from tinygrad.uop.ops import AxisType, Ops, UOp

def index_op_multi(node:UOp) -> UOp|None:
  if node.op is Ops.GATHER: return one_hot(_with_index_like_result(node))
  if all(x.op is not Ops.UNSHARD for x in node.src):
    if node.arg.count: return None if plan.selects(node) else narrowed(node)
    return one_hot(node) if plan.fuses(node) else None
  if (axis:=node.axis) is not None: return _sharded(node, axis).unshard(axis)
  if node.op is Ops.SCATTER and node.arg.op is not Ops.STORE: return _reduced_across_devices(node)
  return node.replace(src=tuple(map(_whole, node.src)))

def _whole(x:UOp) -> UOp:
  from tinygrad.schedule.multi import copy_multi
  return copy_multi(x, x.device) if x.op is Ops.UNSHARD else x

def _device_number(node:UOp) -> UOp: return UOp.range(len(node.device), -1, AxisType.DEVICE)

def _part(x:UOp, axis:int|None, node:UOp) -> UOp:
  if axis is None: return _whole(x)
  return x.src[0] if x.op is Ops.UNSHARD and x.axis == axis else _whole(x)._shard(axis, _device_number(node))

def _with_index_like_result(gather:UOp) -> UOp:
  """Left to the one-hot form, the whole comparison would be copied between devices."""
  table, index = gather.src
  return gather if index.op is not Ops.UNSHARD or index.axis == gather.axis else gather.replace(src=(table, _whole(index)))

def _sharded(node:UOp, axis:int) -> UOp:
  """A device takes its own lanes. If it is the bins that are sharded, it sees every index, and those of others are out of its range."""
  table = _part(node.src[0], axis, node)
  if node.op is Ops.ARGSORT: return node.replace(src=(table,))
  index, src = (_part(x, index_axis(node, axis), node) for x in node.src[1:])
  if axis == node.arg.axis: index = index.maximum(-1) - (_device_number(node) * table.shape[axis]).cast(index.dtype)
  return node.replace(src=(table, index, src))

def _reduced_across_devices(node:UOp) -> UOp:
  index, src = (_part(x, picked_shard_axis(node), node) for x in node.src[1:])
  travels_narrow = ALLREDUCE_CAST and src.dtype in (dtypes.bfloat16, dtypes.half)
  if node.arg.op is Ops.ADD and not travels_narrow: src = src.cast(sum_acc_dtype(src.dtype))
  return accumulate(node.arg.op, node.shape, index, src, node.arg.axis).allreduce(node.arg.op, node.device).cast(node.dtype)
