# A scan whose body works on whole slices, such as a matmul, and its gradient.
from typing import Iterable, Sequence
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import all_int
from tinygrad.mixin.scan_gradient import Operands, all_steps, live_seeds, pull_back
from tinygrad.uop.axis import delay
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import Body, ScanGradInfo, ScanInfo, params, scan_in_order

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
  if node.op is Ops.SCAN and node.arg.body.pointwise: return None
  grads = _serial_gradient(ctx, node) if node.op is Ops.SCAN and not node.arg.associative else _deferred_gradient(ctx, node)
  return tuple(g if x.is_floating_point() else None for g,x in zip(grads, node.src))

def _deferred_gradient(ctx:UOp, node:UOp) -> list[UOp]:
  """A loop and a tree have different gradients, so this one waits for the scheduler to pick."""
  seeds = {i: g.cast(x.dtype) for i,(g,x) in enumerate(zip(ctx.src, node.src)) if g.op is not Ops.NOOP and x.is_floating_point()}
  grad = UOp(Ops.SCAN_GRAD, src=(*node.src, *seeds.values()), arg=ScanGradInfo(node.arg, tuple(seeds)))
  return [grad.gettuple(i) if seeds else x.const_like(0) for i,x in enumerate(node.src)]

def _serial_gradient(ctx:UOp, scan:UOp) -> list[UOp]:
  body, axis, reverse = scan.arg.body, scan.arg.axis, scan.arg.reverse
  seeds, steps = live_seeds(ctx, scan), all_steps(scan)

  def reach(later:Sequence[UOp], own:Sequence[UOp], next_step:Sequence[UOp]) -> list[UOp]:
    pulled = pull_back(body, Operands.of(next_step), dict(zip(seeds, later))).carry
    return [seed + pulled[i] for i,seed in zip(seeds, own)]
  next_steps = [delay(x, axis, not reverse) for x in steps.flat()]
  reached = dict(zip(seeds, scan_in_order(list(seeds.values()), next_steps, reach, axis, not reverse)))

  # the head is its own result, and every other input gets its share of its step. a loop that carries nothing works those out
  def share(_:Sequence[UOp], whole:Sequence[UOp], step:Sequence[UOp]) -> Sequence[UOp]:
    return pull_back(body, Operands.of(step), {i: whole[i] for i in seeds}).inputs
  return scan_in_order([reached.get(i, x.const_like(0)) for i,x in enumerate(scan.src)], steps.flat(), share, axis, reverse)
