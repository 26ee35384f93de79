# Lowers each LOOP to one kernel if it can, and otherwise to one set of kernels that is repeated.
from tinygrad.helpers import DEBUG
from tinygrad.schedule.fuse.graph import Graph
from tinygrad.schedule.loop import plan
from tinygrad.schedule.loop.epilogues import Epilogue, with_epilogues
from tinygrad.schedule.loop.kernel import one_kernel
from tinygrad.schedule.loop.nest import nested
from tinygrad.schedule.loop.peel import peel_outputs
from tinygrad.schedule.loop.repeat import repeated
from tinygrad.schedule.loop.share import in_stages, should_share
from tinygrad.schedule.loop.wide import is_too_wide_for_a_team, move_matmuls
from tinygrad.uop.loop import Keep, Loop, Output, stored_shape
from tinygrad.uop.ops import Ops, UOp

def move_out(sink:UOp) -> UOp: return peel_outputs(move_matmuls(sink))

def lower_loops(sink:UOp) -> UOp:
  graph = Graph(sink)
  for old in graph.in_order(Ops.LOOP): graph.replaced |= _lower(graph, old)
  return graph.rebuild(sink)

def _lower(graph:Graph, old:UOp) -> dict[UOp, UOp]:
  node, results = graph.rebuild(old), list(graph.users[old])
  loop = node.arg.open(node.src).only([u.arg for u in results])
  if isinstance(loop.length, int) and loop.length == 0: return {u: _of_no_steps(loop, out) for u,out in zip(results, loop.outputs)}
  def bare(loop:Loop) -> list[Epilogue]: return [Epilogue(graph, old, result, out) for result,out in zip(results, loop.outputs)]
  if plan.fits_a_kernel(whole:=nested(loop)):
    if should_share(whole): loop = in_stages(whole)
    elif not is_too_wide_for_a_team(whole) and (replaced:=_in_one_kernel(whole, bare(whole))) is not None:
      _report(loop, "one kernel")
      return replaced
  _report(loop, "repeated kernels")
  epilogues = bare(loop)
  call = repeated(loop, [e.dest for e in epilogues])
  return dict(e.written_by(call) for e in epilogues)

def _in_one_kernel(loop:Loop, bare:list[Epilogue]) -> dict[UOp, UOp]|None:
  for schedule in plan.with_fallbacks(loop, plan.choose(loop)):
    for epilogues in [e if schedule.splits(i) else e.extended() for i,e in enumerate(bare)], bare:
      if (built:=one_kernel(with_epilogues(loop, epilogues), schedule, [e.dest for e in epilogues])) is None: continue
      return dict(e.given(built.joined[i]) if i in built.joined else e.written_by(built.call) for i,e in enumerate(epilogues))
  return None

def _report(loop:Loop, lowering:str) -> None:
  if DEBUG >= 2: print(f"loop of {loop.length if isinstance(loop.length, int) else loop.length.render()} steps: {lowering}")

def _of_no_steps(loop:Loop, out:Output) -> UOp:
  if out.keep is Keep.LAST: return next(c.initial for c in loop.carry if c.param is out.value)
  return UOp.const(0, out.value.dtype).expand(stored_shape(out, 0))
