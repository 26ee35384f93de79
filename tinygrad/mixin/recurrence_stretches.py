# For the gradient, a large carry is only stored between stretches of steps. Each stretch is run again just before it is walked back.
import math
from dataclasses import replace
from typing import Sequence
from tinygrad.uop.axis import cut
from tinygrad.uop.ops import UOp
from tinygrad.uop.recurrence import Carry, Input, Keep, Output, Recurrence, stand_in, steps_at

LARGE_CARRY = 4  # times what a step reads and writes
SHORTEST_STRETCH, LONGEST_STRETCH = 8, 32

def stretch(r:Recurrence) -> int:
  """The steps between stored carries, or 0 to store them all."""
  streams = [*[x.param for x in r.inputs], *[out.value for out in r.outputs if out.keep is Keep.EVERY]]
  is_large = sum(c.param.max_numel() for c in r.carry) > LARGE_CARRY * sum(x.max_numel() for x in streams)
  return min(math.isqrt(r.length), LONGEST_STRETCH) if is_large and isinstance(r.length, int) and r.length >= SHORTEST_STRETCH**2 else 0

def in_stretches(r:Recurrence) -> list[UOp]:
  """The outputs, by a recurrence whose step is a whole stretch, and one over the rest. The gradient of that step runs it again."""
  size = stretch(r)
  # the rest holds the last step, whose results may go unused
  count = (int(r.length) - 1) // size
  rest = int(r.length) - count * size
  inner = replace(r, outputs=(*[out._replace(axis=0) for out in r.outputs], *[Output(Keep.LAST, c.param) for c in r.carry]), axis=0)
  def run(initial:Sequence[UOp], xs:Sequence[UOp], length:int) -> list[UOp]:
    carry = tuple(c._replace(initial=x) for c,x in zip(r.carry, initial))
    return replace(inner, carry=carry, inputs=tuple(Input(x.param, steps) for x,steps in zip(r.inputs, xs)), length=length).results()

  whole = [cut(x.steps, 0, rest if r.reverse else 0, count * size).unflatten(0, (count, size)) for x in r.inputs]
  before, current = [stand_in(c.param, r.device) for c in r.carry], [stand_in(x, r.device, x.shape[1:]) for x in whole]
  ys, own = run(before, current, size), len(r.outputs)
  last = {c.param: p for c,p in zip(r.carry, before)}
  outputs = tuple(Output(out.keep, last[out.value] if out.keep is Keep.LAST else y) for out,y in zip(inner.outputs, ys))
  carry = tuple(Carry(p, c.initial, y) for p,c,y in zip(before, r.carry, ys[own:]))
  first = Recurrence(carry, tuple(map(Input, current, whole)), outputs, count, r.reverse, r.device).results()
  then = run(first[own:], [cut(x.steps, 0, 0 if r.reverse else count * size, rest) for x in r.inputs], rest)

  def joined(i:int, out:Output) -> UOp:
    if out.keep is Keep.LAST: return then[i]
    if out.keep is Keep.SUM: return first[i] + then[i]
    parts = [first[i].flatten(0, 1), then[i]]
    return steps_at(UOp.cat(*parts[::-1 if r.reverse else 1]), out.axis)
  return [joined(i, out) for i,out in enumerate(r.outputs)]
