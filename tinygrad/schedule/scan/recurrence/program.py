# A task's statements, and the order that they run in.
from __future__ import annotations
from typing import NamedTuple, Sequence
from tinygrad.dtype import AddrSpace, DType
from tinygrad.schedule.scan.builder import Builder, Index, combined
from tinygrad.uop.ops import Ops, UOp, identity_element

class Statement(NamedTuple):
  """Stores `value` at each index of its loops. It owns them, and the last is the innermost."""
  target: UOp
  value: UOp
  loops: Index

class Repeat(NamedTuple):
  counters: Index
  body: Sequence[Statement|Repeat]

Parts = list[Statement|Repeat]

class Arrays:
  """The memory that a task keeps to itself."""
  def __init__(self, k:Builder):
    self.k, self.all = k, list[UOp]()

  def new(self, size:int, dtype:DType, space:AddrSpace=AddrSpace.REG) -> UOp:
    self.all.append(array:=self.k.scratch((size,), dtype, space))
    return array

class Emitter:
  """Makes each statement wait for the one before it."""
  def __init__(self, arrays:Arrays, barriers:bool):
    self.k, self.arrays, self.barriers = arrays.k, set(arrays.all), barriers

  def sequence(self, program:Sequence[Statement|Repeat], inside:Index, before:tuple[UOp, ...]=()) -> UOp:
    for part in program:
      if isinstance(part, Repeat): done = self.sequence(part.body, (*inside, *part.counters), before).end(*part.counters)
      else: done = self._statement(part, inside, before)
      before = (done,)
    return UOp.group(*before)

  def _statement(self, s:Statement, inside:Index, before:tuple[UOp, ...]) -> UOp:
    after, new = (*inside, *before), dict[UOp, UOp]()
    for u in (store:=s.target.store(s.value)).toposort():
      new[u] = u.replace(src=tuple(new[x] for x in u.src))
      if u.op is Ops.INDEX and (u.src[0] in self.arrays or u is s.target): new[u] = _access(u.src[0], new[u].src[1], after, s.loops)
      if u.op is Ops.REDUCE and u.arg[0] is Ops.MAX and u.is_floating_point(): new[u] = self._maximum(new[u], after)
    done = new[store].end(*s.loops)
    # a store that folds away hands on the stores that it waited for, but no barrier
    return done.barrier(*before) if self.barriers else done

  def _maximum(self, reduce:UOp, after:tuple[UOp, ...]) -> UOp:
    """A loop of its own, as that of a REDUCE would drop a NaN."""
    (term, *over), register = reduce.src, self.k.scratch((1,), reduce.dtype)
    cleared = register.after(*after, *reduce.ranges).index(0).store(identity_element(Ops.MAX, reduce.dtype))
    peak = register.after(cleared, *over).index(0)
    return register.after(peak.store(combined(Ops.MAX, peak, term)).end(*over)).index(0)

def _access(array:UOp, index:UOp, after:tuple[UOp, ...], loops:Index) -> UOp:
  # a barrier has to stay outside the loops
  return array.after(*after, *(() if array.addrspace is AddrSpace.LOCAL else loops)).index(index)
