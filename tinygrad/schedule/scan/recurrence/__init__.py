# Lowers a recurrence to one kernel if it can, and otherwise to one set of kernels that is repeated.
from typing import NamedTuple
from tinygrad.helpers import DEBUG
from tinygrad.schedule.scan.builder import Output, new_buffer
from tinygrad.schedule.scan.epilogues import Epilogues
from tinygrad.schedule.scan.recurrence.epilogues import with_epilogues
from tinygrad.schedule.scan.recurrence.kernel import one_kernel
from tinygrad.schedule.scan.recurrence.prepare import prepared
from tinygrad.schedule.scan.recurrence.repeat import repeated
from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.recurrence import Keep, Output as StepOutput, Recurrence

class _Destination(NamedTuple):
  node: UOp    # to replace: an output, or its only use if that is a STORE which the kernel can make
  buffer: UOp

  def written_by(self, call:UOp) -> UOp: return call if self.node.op is Ops.STORE else Output(self.buffer, self.node).after(call)

  def given(self, value:UOp) -> UOp: return self.buffer.store(value) if self.node.op is Ops.STORE else value

def lower_recurrence(epilogues:Epilogues, old:UOp, max_bufs:dict[str, int]) -> dict[UOp, UOp]:
  node, results = epilogues.graph.rebuild(old), list(epilogues.users[old])
  r = prepared(node.arg.open(node.src).only([u.arg for u in results]))
  if isinstance(r.length, int) and r.length == 0: return {u: _of_no_steps(r, out) for u,out in zip(results, r.outputs)}
  for fused, ends in with_epilogues(r, epilogues, old, results), (r, results):
    dests = [_destination(epilogues, old, u, r) for u in ends]
    if (built:=one_kernel(fused, [d.buffer for d in dests], max_bufs)) is not None:
      _report(r, "one kernel")
      return {d.node: d.given(built.sums[i]) if i in built.sums else d.written_by(built.call) for i,d in enumerate(dests)}
  _report(r, "repeated kernels")
  dests = [_destination(epilogues, old, u, r) for u in results]
  call = repeated(r, [d.buffer for d in dests])
  return {d.node: d.written_by(call) for d in dests}

def _report(r:Recurrence, lowering:str) -> None:
  if DEBUG >= 2: print(f"recurrence of {r.length if isinstance(r.length, int) else r.length.render()} steps: {lowering}")

def _destination(epilogues:Epilogues, scan:UOp, u:UOp, r:Recurrence) -> _Destination:
  user, *others = epilogues.users[u]
  if user.op is Ops.STORE and not others and epilogues.joins(user, {u: None}, scan, fuse=False):
    return _Destination(user, epilogues.graph.rebuild(user.src[0]))
  return _Destination(u, new_buffer(u, u.shape, r.device))

def _of_no_steps(r:Recurrence, out:StepOutput) -> UOp:
  if out.keep is Keep.LAST: return next(c.initial for c in r.carry if c.param is out.value)
  return UOp.const(0, out.value.dtype).expand(out.shape(0))
