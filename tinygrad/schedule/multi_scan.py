from tinygrad.uop.ops import UOp

def scan_multi(root:UOp) -> UOp:
  """Each device scans its own lanes. A gradient that arrives sharded in any other way is gathered."""
  from tinygrad.schedule.multi import copy_multi, shard_srcs
  axis = root.gettuple(0).axis
  if axis is None: return root.replace(src=tuple(x if x.axis is None else copy_multi(x, x.device) for x in root.src))
  return UOp.maketuple(*[y.unshard(axis) for y in root.arg(*shard_srcs(root.src, axis))])
