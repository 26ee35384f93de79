# Which values of a step get an array, and a statement that fills it. The others are computed where they are read.
import graphlib
from dataclasses import replace
from typing import Iterable, NamedTuple
from tinygrad.dtype import dtypes
from tinygrad.helpers import dedup
from tinygrad.schedule.kernel.machine import COSTLY, op_cost
from tinygrad.uop.index import gather
from tinygrad.uop.loop import Carry, Keep, Loop, Role
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import is_const, operands
from tinygrad.uop.writes import is_overwrite

class Read(NamedTuple):
  statement: UOp|int   # a materialized value, or the number of an output or a result that is copied
  views: tuple = ()    # between the two
  cells: int = 0       # that the statement loops over

def cells(u:UOp) -> int:
  """The elements that the loops of an op go over."""
  return (u.src[0] if u.op is Ops.REDUCE else u.src[1] if u.op is Ops.SCATTER else u).max_numel()

OWN_STATEMENT = {Ops.GATHER, Ops.SCATTER, Ops.GETTUPLE}

class Materialized:
  def __init__(self, loop:Loop, always:Iterable[UOp]=()):
    self.loop = loop
    self.reads: dict[UOp, set[Read]] = {u: set() for u in loop.varying}
    self.values: list[UOp] = []  # in the order of their statements
    self.waits: dict[UOp|int, set] = {}  # the statements that have to come before each
    sums = {out.value for out in loop.outputs if out.keep is Keep.SUM}
    # the carries move on one by one, so no result or output may still have to be computed from them
    copied = [out.value for out in loop.outputs if out.keep is not Keep.SUM] + [c.result for c in loop.carry]
    always = {*always, *[y.base for y in copied if y.base not in loop.params]}
    always |= {u for u in loop.varying if u.op in OWN_STATEMENT and u not in loop.params}
    always |= {s.base for u in loop.varying if u.op is Ops.LOOP for s in u.src if s.base not in loop.params}
    always |= {s for u in loop.varying if is_overwrite(u) for s in u.src[1:] if s not in loop.params}  # they may read the table
    for i,y in enumerate(loop.values):
      if y in self.reads: self.reads[y].add(Read(i, (), cells(y) if y in sums else y.max_numel()))
    for u in reversed(loop.varying):
      is_added_straight_on = u in sums and len(self.reads[u]) == 1
      if u in always or (self._needs_array(u) and not is_added_straight_on): self.values.insert(0, u)
      if u not in loop.params: self._read_operands(u)

  def _read_operands(self, u:UOp) -> None:
    reads = {Read(u, (), cells(u))} if u in self.values[:1] else self.reads[u]
    if u.op in GroupOp.Movement|{Ops.STACK, Ops.REDUCE}|OWN_STATEMENT: reads = {read._replace(views=(*read.views, _view(u))) for read in reads}
    for i,s in enumerate(operands(u)):
      # only the table of a GATHER is read at its index
      if s in self.reads: self.reads[s] |= {read._replace(views=(u.op,)) for read in reads} if u.op is Ops.GATHER and i else reads

  def _needs_array(self, u:UOp) -> bool:
    if u.op in GroupOp.Movement|{Ops.LOOP} or u in self.loop.params or u.dtype in dtypes.weaks or self._is_one_hot(u): return False
    if self._is_negation(u): return False
    if u.op is Ops.REDUCE or any(read.cells > u.max_numel() for read in self.reads[u]): return True
    if all(self._is_lookup(read) and read.cells < u.max_numel() for read in self.reads[u]): return False
    return len(self.reads[u]) > 1 and not self._is_cheap(u)

  def _is_lookup(self, read:Read) -> bool: return isinstance(u:=read.statement, UOp) and u.op is Ops.GATHER and read.views[0] == _view(u)

  def is_read_only_where_written(self, scatter:UOp) -> bool:
    return all(read.views == (_view(gather(scatter, scatter.src[1], scatter.arg.axis)),) for read in self.reads[scatter])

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
    if new not in self.values or new.op in OWN_STATEMENT or new in self.loop.params or (new.shape, new.dtype) != (old.shape, old.dtype): return False
    earlier = set(self.values[:self.values.index(new)])
    def is_safe(read:Read) -> bool:
      if isinstance(read.statement, UOp): return read.statement in earlier or (read.statement is new and not read.views)
      return old in self.loop.params and read.statement < len(self.loop.outputs) and self.loop.values[read.statement].base is old
    return (old in self.loop.params or old in earlier) and all(map(is_safe, self.reads[old]))

  # ***** tables *****

  def _readers(self, u:UOp) -> set[UOp|int]:
    """Without the outputs that are a carry. Those are stored before the step, or after the last."""
    early = {i for i,out in enumerate(self.loop.outputs) if out.value.base in self.loop.params}
    return {read.statement for read in self.reads[u]} - early

  def try_to_order_writes(self, carry:Carry, chain:list[UOp]) -> bool:
    """Puts each write after all that reads the table as it was. False if there is no such order, and the table has to be copied."""
    writes = list(filter(is_overwrite, chain))
    readers = {write: self._readers(old) - {write} for old,write in zip([carry.param, *writes], writes)}
    if any(s in (carry.param, *writes) for write in writes for s in write.src[1:]): return False
    if not all(isinstance(reader, UOp) for found in readers.values() for reader in found): return False
    waits: dict[UOp|int, set] = {u: self.waits.get(u, set()) | readers.get(u, set()) for u in self.values}
    for u in self.values:
      for read in self.reads[u]: waits.get(read.statement, set()).add(u)
    try: self.values = list(graphlib.TopologicalSorter({u: [s for s in self.values if s in waits[u]] for u in self.values}).static_order())
    except graphlib.CycleError: return False
    self.waits = waits
    return True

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
