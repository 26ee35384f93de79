# Moves the elementwise ops after an output into the step.
from dataclasses import replace
from tinygrad.schedule.scan.epilogues import Epilogues
from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.recurrence import Input, Keep, Recurrence, stand_in, steps_first

def with_epilogues(r:Recurrence, epilogues:Epilogues, scan:UOp, results:list[UOp]) -> tuple[Recurrence, list[UOp]]:
  """Also returns the nodes that the outputs then stand for."""
  inputs, outputs, ends = list(r.inputs), [], []
  def current(x:UOp, like:UOp, axis:int) -> UOp:
    if x.shape == (): return x
    steps = steps_first(x._broadcast_to(like.shape), axis)
    inputs.append(Input(param:=stand_in(x, r.device, steps.shape[1:]), steps.cast(param.dtype)))
    return param.cast(x.dtype)
  for out,result in zip(r.outputs, results):
    values = {result: out.value}
    for u in _region(epilogues, scan, result) if out.keep is Keep.EVERY else []:
      values[u] = u.replace(src=tuple(values[s] if s in values else current(epilogues.graph.rebuild(s), u, out.axis) for s in u.src))
    ends.append(list(values)[-1])
    outputs.append(out._replace(value=values[ends[-1]]))
  return replace(r, inputs=tuple(inputs), outputs=tuple(outputs)), ends

def _region(epilogues:Epilogues, scan:UOp, result:UOp) -> list[UOp]:
  """The most ops after `result` of which only the last has other uses."""
  region: dict[UOp, None] = {result: None}
  found: list[UOp] = []
  waiting = set(epilogues.users[result])
  while (u:=min(waiting, key=epilogues.position.__getitem__)).op is not Ops.STORE and epilogues.joins(u, region, scan, fuse=True):
    region[u] = None
    if waiting == {u}: found = list(region)[1:]
    waiting = waiting - {u} | set(epilogues.users[u])
  return found
