# A scan whose body works on whole slices, such as a matmul, and its gradient.
from typing import Iterable
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import all_int
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import Body, ScanGradInfo, ScanInfo, params

BATCHABLE = GroupOp.ALU | GroupOp.Movement | {Ops.PARAM, Ops.CAST, Ops.REDUCE, Ops.STACK, Ops.DETACH, Ops.CONTIGUOUS}

def can_batch(xs:list[UOp], trace:Body, ops:Iterable[UOp]) -> bool:
  """Whether the scheduler can run the trace on a batch of any length. The trace knows nothing of shards."""
  if any(x.axis is not None for x in (*xs, *trace.constants)): return False
  return all(u.op in BATCHABLE and all_int(u.shape) and 0 not in u.shape for u in (*trace.inputs, *ops))

def slice_scan(xs:list[UOp], trace:Body, axis:int, reverse:bool) -> list[UOp]:
  carry, inputs, constants = params("carry", trace.carry), params("input", trace.inputs), params("constant", trace.constants)
  results = trace(carry, inputs, [p.cast(c.dtype) for p,c in zip(constants, trace.constants)])
  body = Body(carry, inputs, tuple(results), constants)
  return ScanInfo(body, axis, reverse)(*xs, *[c.cast(strong_dtype(c.dtype)) for c in trace.constants])

def slice_gradient(ctx:UOp, node:UOp) -> tuple[UOp|None, ...]|None:
  """A loop and a tree have different gradients, so this one waits for the scheduler to pick."""
  if node.op is Ops.SCAN and node.arg.body.pointwise: return None
  seeds = {i: g.cast(x.dtype) for i,(g,x) in enumerate(zip(ctx.src, node.src)) if g.op is not Ops.NOOP and x.is_floating_point()}
  grad = UOp(Ops.SCAN_GRAD, src=(*node.src, *seeds.values()), arg=ScanGradInfo(node.arg, tuple(seeds)))
  return tuple(grad.gettuple(i) if seeds and x.is_floating_point() else None for i,x in enumerate(node.src))
