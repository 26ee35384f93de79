# The language of a task's program. A statement works on elements of the kernel's arguments, and of arrays from Builder.scratch.
from __future__ import annotations
from typing import NamedTuple, Sequence
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.schedule.kernel.builder import Builder, Index, combined, guarded
from tinygrad.uop.ops import Ops, UOp, identity_element

class Assign(NamedTuple):
  """Stores `value` at each index of its axes. It owns those loops, and the last is the innermost. What is behind a DETACH is rounded by itself."""
  target: UOp
  value: UOp
  axes: Index = ()

  def only_if(self, condition:UOp) -> Assign:
    if condition.op is Ops.CONST and condition.val: return self
    # an update must not read what its owner is writing either
    return self.substitute({self.target: guarded(self.target, condition)})

  def substitute(self, new:dict[UOp, UOp]) -> Assign:
    target, value = UOp.sink(self.target, self.value).substitute(new, walk=True).src
    return Assign(target, value, self.axes)

class For(NamedTuple):
  counters: Index
  body: Sequence[Statement]

class If(NamedTuple):
  condition: UOp
  body: Sequence[Statement]

class While(NamedTuple):
  """Runs its body, and again as long as `condition` holds after that. `counter` stands for what `register` holds at the start of a pass."""
  counter: UOp
  register: UOp
  body: Sequence[Statement]
  condition: UOp

class Alone(NamedTuple):
  """
  No item of a team touches another's cells in it, so it holds no barrier.
  Codegen would add one to a loop that is not SCALAR, and before a use of local memory that waits for a store to it.
  """
  body: Sequence[Statement]

Statement = Assign|For|If|While|Alone

class _Effects(NamedTuple):
  reads: frozenset[UOp] = frozenset()
  writes: frozenset[UOp] = frozenset()

  def __or__(self, other:_Effects) -> _Effects: return _Effects(self.reads | other.reads, self.writes | other.writes)

  def conflicts(self, other:_Effects) -> bool: return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)

def _effects(*program:Statement) -> _Effects:
  found = _Effects()
  for s in program:
    found |= _Effects(_arrays(s.target, s.value), frozenset(s.target.src[:1])) if isinstance(s, Assign) else _effects(*s.body)
    if isinstance(s, (If, While)): found |= _Effects(_arrays(s.condition))
  return found

def _arrays(*values:UOp) -> frozenset[UOp]: return frozenset(u.src[0] for u in UOp.sink(*values).toposort() if u.op is Ops.INDEX)

def _phases(program:Sequence[Statement]) -> list[list[Statement]]:
  """Cuts the program wherever a statement has to wait. Those of one phase may run in any order."""
  phases: list[list[Statement]] = []
  so_far = _Effects()
  for s in program:
    if (effects:=_effects(s)).conflicts(so_far) or not phases:
      phases.append([])
      so_far = _Effects()
    phases[-1].append(s)
    so_far |= effects
  return phases

def emit(k:Builder, program:Sequence[Statement], launch:Index=(), in_team:bool=False) -> UOp:
  """The program as one UOp, which leaves the loops of the launch open. The items of a team meet at a barrier after each phase."""
  return _Emitter(k, _effects(*program).writes, in_team).block(program, launch, ())

class _Emitter(NamedTuple):
  k: Builder
  written: frozenset[UOp]
  in_team: bool

  def block(self, program:Sequence[Statement], inside:Index, before:tuple[UOp, ...]) -> UOp:
    for phase in _phases(program):
      done = [self._statement(s, inside, before) for s in phase]
      # a store that folds away hands on the stores that it waited for, but no barrier
      before = (UOp.barrier(*done, *before) if self.in_team else UOp.group(*done),)
    return UOp.group(*before)

  def _statement(self, s:Statement, inside:Index, before:tuple[UOp, ...]) -> UOp:
    if isinstance(s, For): return self.block(s.body, (*inside, *s.counters), before).end(*s.counters)
    if isinstance(s, If):
      passes = self._ordered(s.condition, (*inside, *before)).where(1, 0)
      return self._statement(For(self.k.loops(passes), s.body), inside, before)
    if isinstance(s, Alone): return self._replace(in_team=False).block(s.body, inside, before)
    if isinstance(s, While): return self._while(s, inside, before)
    return self._ordered(s.target.store(s.value), (*inside, *before), s.axes).end(*s.axes)

  def _while(self, s:While, inside:Index, before:tuple[UOp, ...]) -> UOp:
    inside = (*inside, loop:=UOp.loop(next(self.k.ids)))
    value = self._ordered(s.register, (*inside, *before)).maximum(0).minimum(s.counter.vmax).cast(dtypes.weakint)
    done = self.block(s.body, inside, before).substitute({s.counter: value}, walk=True)
    return done.end(loop, self._ordered(s.condition, (*inside, done)))

  def _ordered(self, root:UOp, after:tuple[UOp, ...], axes:Index=()) -> UOp:
    new: dict[UOp, UOp] = {}
    for u in root.toposort():
      new[u] = u.replace(src=tuple(new[x] for x in u.src))
      if u.op is Ops.INDEX and u.src[0] in self.written: new[u] = _access(u.src[0], new[u].src[1], after, axes)
      if u.op is Ops.DETACH: new[u] = self.k.in_register(new[u].src[0])
      if u.op is Ops.REDUCE and u.arg[0] is Ops.MAX and u.is_floating_point(): new[u] = self._maximum(new[u], (*after, *u.ranges))
    return new[root]

  def _maximum(self, reduce:UOp, after:tuple[UOp, ...]) -> UOp:
    """A loop of its own, as that of a REDUCE would drop a NaN."""
    (term, *over), register = reduce.src, self.k.scratch((1,), reduce.dtype)
    cleared = register.after(*after).index(0).store(identity_element(Ops.MAX, reduce.dtype))
    peak = register.after(cleared, *over).index(0)
    return register.after(peak.store(combined(Ops.MAX, peak, term)).end(*over)).index(0)

def _access(array:UOp, index:UOp, after:tuple[UOp, ...], axes:Index) -> UOp:
  # a barrier has to stay outside a statement's own loops
  return array.after(*after, *(() if array.addrspace is AddrSpace.LOCAL else axes)).index(index)
