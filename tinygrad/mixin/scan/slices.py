# A scan whose body works on whole slices, such as a matmul.
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import all_int
from tinygrad.mixin.scan.trace import Trace, trace_of
from tinygrad.uop.one_hot import in_a_body
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import Body, ScanInfo, params

BATCHABLE = GroupOp.ALU | GroupOp.Movement | {Ops.PARAM, Ops.CAST, Ops.REDUCE, Ops.STACK, Ops.DETACH, Ops.CONTIGUOUS}

def can_batch(xs:list[UOp], trace:Trace) -> bool:
  """Whether the scheduler can run the trace on a batch of any length. The trace knows nothing of shards."""
  if any(x.axis is not None for x in (*xs, *trace.body.constants)): return False
  return all(u.op in BATCHABLE and all_int(u.shape) and 0 not in u.shape for u in (*trace.body.inputs, *trace.ops))

def slice_scan(xs:list[UOp], trace:Trace, axis:int, reverse:bool) -> list[UOp]|None:
  trace = trace_of(trace.body.carry, trace.body.inputs, in_a_body(trace.body.results, set(trace.ops)))
  if not can_batch(xs, trace): return None
  captured = trace.body.constants
  carry, inputs, constants = params("carry", trace.body.carry), params("input", trace.body.inputs), params("constant", captured)
  results = trace.body(carry, inputs, [p.cast(c.dtype) for p,c in zip(constants, captured)])
  return ScanInfo(Body(carry, inputs, tuple(results), constants), axis, reverse)(*xs, *[c.cast(strong_dtype(c.dtype)) for c in captured])
