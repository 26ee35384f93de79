# Which values of a step get an array, and a statement that fills it. The others are computed where they are read.
from dataclasses import replace
from typing import Iterable, NamedTuple
from tinygrad.dtype import dtypes
from tinygrad.helpers import dedup
from tinygrad.schedule.kernel.machine import COSTLY, op_cost
from tinygrad.uop.loop import Carry, Keep, Loop, Role
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import is_const, operands

class Read(NamedTuple):
  statement: UOp|int   # a materialized value, or the number of an output or a result that is copied
  views: tuple = ()    # between the two
  cells: int = 0       # that the statement loops over

def cells(u:UOp) -> int:
  """The elements that the loops of an op go over."""
  return (u.src[0] if u.op is Ops.REDUCE else u).max_numel()

class Materialized:
  def __init__(self, loop:Loop, always:Iterable[UOp]=()):
    self.loop = loop
    self.reads: dict[UOp, set[Read]] = {u: set() for u in loop.varying}
    self.values: list[UOp] = []  # in the order of their statements
    sums = {out.value for out in loop.outputs if out.keep is Keep.SUM}
    # the carries move on one by one, so no result or output may still have to be computed from them
    copied = [out.value for out in loop.outputs if out.keep is not Keep.SUM] + [c.result for c in loop.carry]
    always = {*always, *[y.base for y in copied if y.base not in loop.params]}
    for i,y in enumerate(loop.values):
      if y in self.reads: self.reads[y].add(Read(i, (), cells(y) if y in sums else y.max_numel()))
    for u in reversed(loop.varying):
      is_added_straight_on = u in sums and len(self.reads[u]) == 1
      if u in always or (self._needs_array(u) and not is_added_straight_on): self.values.insert(0, u)
      if u not in loop.params: self._read_operands(u)

  def _read_operands(self, u:UOp) -> None:
    reads = {Read(u, (), cells(u))} if u in self.values[:1] else self.reads[u]
    if u.op in GroupOp.Movement|{Ops.STACK, Ops.REDUCE}: reads = {read._replace(views=(*read.views, _view(u))) for read in reads}
    for s in operands(u):
      if s in self.reads: self.reads[s] |= reads

  def _needs_array(self, u:UOp) -> bool:
    if u.op in GroupOp.Movement or u in self.loop.params or u.dtype in dtypes.weaks or self._is_one_hot(u): return False
    if self._is_negation(u): return False
    if u.op is Ops.REDUCE or any(read.cells > u.max_numel() for read in self.reads[u]): return True
    return len(self.reads[u]) > 1 and not self._is_cheap(u)

  def _is_cheap(self, u:UOp) -> bool:
    """One fast op on what is in arrays."""
    def is_in_array(s:UOp) -> bool: return s not in self.reads or s.op is Ops.REDUCE or s in self.loop.params or s.max_numel() < u.max_numel()
    return op_cost(u) == 1 and all(is_in_array(s.base) for s in u.src)

  def _is_negation(self, u:UOp) -> bool:
    """It becomes part of a subtraction."""
    return u.op is Ops.MUL and is_const(u.src[1]) and u.src[1].base.vmin == -1 and u.src[0].shape == u.shape

  def _is_one_hot(self, u:UOp) -> bool:
    """Left in its reduce, a comparison with an arange turns that into a load."""
    if u.op not in (Ops.CMPNE, Ops.CMPEQ, Ops.AND) or u.dtype != dtypes.bool: return False
    return any(self._is_one_hot(s.base) if s in self.reads else s.device is None and dtypes.is_int(s.dtype) and not is_const(s) for s in u.src)

  def overwriters(self, carry:Carry) -> list[UOp]:
    """The values that can take the carry's own array in turn: its result, and before that perhaps one that only leads up to it."""
    if not self._overwrites(carry.param, carry.result): return []
    results = {c.result for c in self.loop.carry}
    between = [u for u in self.values if u not in results and self._overwrites(carry.param, u) and self._overwrites(u, carry.result)]
    return [*between[:1], carry.result]

  def _overwrites(self, old:UOp, new:UOp) -> bool:
    """Nothing reads `old` after `new`, which reads it element by element."""
    if new not in self.values or new in self.loop.params or (new.shape, new.dtype) != (old.shape, old.dtype): return False
    earlier = set(self.values[:self.values.index(new)])
    def is_safe(read:Read) -> bool:
      if isinstance(read.statement, UOp): return read.statement in earlier or (read.statement is new and not read.views)
      return old in self.loop.params and read.statement < len(self.loop.outputs) and self.loop.values[read.statement].base is old
    return (old in self.loop.params or old in earlier) and all(map(is_safe, self.reads[old]))

def _view(u:UOp) -> tuple: return (u.op, u.arg, *u.src[1:])

# ***** a loop that replays another has two steps *****

class Halves(NamedTuple):
  forward: Loop
  backward: Loop
  saved: tuple[UOp, ...]  # the values of the forward step that the backward one is given

def halves(loop:Loop) -> Halves:
  """The backward step does not compute again what is costly, nor the replayed carry after the step."""
  forward = replace(loop, carry=loop.replayed, outputs=())
  backward = replace(loop, carry=tuple(c for c in loop.carry if c.role is not Role.REPLAYED))
  worth_saving = {u for u in forward.varying if u.op in COSTLY|{Ops.REDUCE}}
  worth_saving |= {u for c in forward.carry for u in (c.param, c.result) if u in forward.varying and u.op not in GroupOp.Movement}
  worth_saving -= {x.param for x in loop.inputs}
  step = UOp.sink(*backward.values).toposort(lambda u: u.op is Ops.SINK or (u in loop.varying and u not in worth_saving))
  saved = tuple(dedup(s for u in step for s in u.src if s in worth_saving))
  return Halves(forward, replace(backward, given=saved), saved)
