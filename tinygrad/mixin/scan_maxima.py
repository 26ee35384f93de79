# The gradient of a maximum looks for the elements that equal it. A scan may round them differently in each schedule.
from tinygrad.uop.ops import GroupOp, Ops, UOp

def own_maximum(reduce:UOp) -> UOp:
  """After a scan, the gradient takes the maximum anew, and not from a buffer that an earlier schedule has filled."""
  computed = reduce.toposort(lambda u: u.op not in (Ops.CONTIGUOUS, Ops.AFTER))
  return reduce.replace(src=(reduce.src[0].detach(),)) if any(u.op in GroupOp.Scan for u in computed) else reduce
