from tinygrad.uop.lanes import Axes, Part, sharded_lanes
from tinygrad.uop.ops import AxisType, Ops, UOp

def loop_multi(node:UOp) -> UOp|None:
  """Each device runs its own lanes. If the step mixes along the sharded axis, each runs all of it."""
  from tinygrad.schedule.multi import copy_multi
  if all(x.axis is None for x in node.src): return None
  def gathered(x:UOp) -> UOp: return x if x.axis is None else copy_multi(x, x.device)
  if (lanes:=sharded_lanes(loop:=node.arg.open(node.src))) is None: return node.replace(src=tuple(map(gathered, node.src)))

  def shard(x:UOp, axes:Axes) -> UOp:
    if (axis:=axes[0]) is None: return gathered(x)
    return x.src[0] if x.axis == axis else gathered(x)._shard(axis, UOp.range(len(loop.device), -1, AxisType.DEVICE))
  def joined(i:int, y:UOp) -> UOp:
    if (axis:=lanes.stored_axes(loop, i)[0]) is not None: return y.unshard(axis)
    return y if lanes.outputs[i] == (None,) else y.allreduce(Ops.ADD, loop.device)
  local = Part(loop, lanes, (lanes.sizes[0] // len(loop.device),), shard).loop.node()
  return UOp.maketuple(*[joined(i, local.gettuple(i)) for i in range(len(loop.outputs))])
