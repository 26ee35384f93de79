# Parts of a step as ordinary kernels, which upstream schedules and optimizes.
from typing import Sequence
from tinygrad.schedule.fuse.graph import find
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat, graph_rewrite

# a device's part of a batch axis may have size 1, and rangeify takes no reduce over that
pm_short_reduces = PatternMatcher([
  (UPat(Ops.REDUCE, name="x"), lambda x: x.src[0]._rop(x.arg[0], tuple(range(x.arg[1]))) if 1 in x.src[0].max_shape[:x.arg[1]] else None),
])

def on_buffers(values:Sequence[UOp], buffers:dict[UOp, UOp]) -> tuple[UOp, ...]:
  return graph_rewrite(UOp.maketuple(*values).substitute(buffers, walk=True), pm_short_reduces).src

pm_to_buffers = PatternMatcher([(UPat(Ops.PARAM, name="p"), lambda ctx,p: ctx.get(p.arg.slot))])

def scheduled(assigns:list[tuple[UOp, UOp]]) -> list[UOp]:
  from tinygrad.schedule import create_schedule
  from tinygrad.schedule.rangeify import get_kernel_graph
  sink = UOp.sink(*[dest.after(dest.store(value)) for dest,value in assigns if 0 not in dest.shape])
  if not sink.src: return []
  # upstream's rules for fusion and for the number of arguments count only PARAMs as memory
  buffers = dict(enumerate(find(sink, {Ops.BUFFER}), 1 + max((p.arg.slot for p in find(sink, {Ops.PARAM})), default=0)))
  params = {b: UOp.param(slot, b.dtype, b.shape, b.device) for slot,b in buffers.items()}
  linear = create_schedule(get_kernel_graph(sink.substitute(params, walk=True)))
  return list(graph_rewrite(linear, pm_to_buffers, ctx=buffers, walk=True).src)
