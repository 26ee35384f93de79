# Tasks can split an axis that an output is reduced over, but only if that reduce is the output's last op. A gradient often adds up two
# such reduces. If its state then overflows a workgroup, the ops after them move behind the loop.
from tinygrad.schedule.fuse.graph import Graph
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.loop import plan
from tinygrad.schedule.loop.wide import POINTWISE, carried, elements, finished_after
from tinygrad.uop.loop import Loop
from tinygrad.uop.ops import Ops, UOp

def peel_outputs(sink:UOp) -> UOp:
  graph = Graph(sink)
  for old in graph.in_order(Ops.LOOP):
    if old.device is None or not Machine(old.device).has_grid: continue
    loop = old.arg.open(graph.rebuild(old).src)
    if not plan.fits_a_kernel(loop) or not (late:=_after_the_reduces(loop)) or not plan.overflows_a_team(loop): continue
    if not plan.overflows_a_team((finished:=finished_after(loop, late)).rest): graph.replaced |= graph.results(old, finished.results)
  return graph.rebuild(sink)

def _after_the_reduces(loop:Loop) -> set[UOp]:
  """The ops that follow a reduce which no carry needs, and that read nothing larger than what a step takes in or gives out."""
  most, needed = max((x.max_numel() for x in loop.streams), default=0), carried(loop)
  reduces, late = {u for u in loop.varying if u.op is Ops.REDUCE and u not in needed}, set[UOp]()
  for u in loop.varying:
    follows = u.op in POINTWISE|{Ops.REDUCE} and any(s in reduces or s in late for s in u.src)
    if follows and all(elements(s) <= most for s in u.src if s in loop.varying): late.add(u)
  return late
