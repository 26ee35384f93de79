# Which values of a step get an array, and a statement that fills it. The others are computed where they are read.
from typing import NamedTuple
from tinygrad.dtype import dtypes
from tinygrad.schedule.scan.recurrence.plan import cells, op_cost
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.recurrence import Keep, Recurrence
from tinygrad.uop.scan import is_const, operands

class Read(NamedTuple):
  statement: UOp|int   # a held value, or the number of an output or a result that is copied
  views: tuple = ()    # between the two
  cells: int = 0       # that the statement loops over

class Held:
  def __init__(self, r:Recurrence, always:set[UOp]):
    self.r = r
    self.reads: dict[UOp, set[Read]] = {u: set() for u in r.varying}
    self.values: list[UOp] = []  # in the order of their statements
    # a sum adds its reduce straight onto its array
    sums = {out.value for out in r.outputs if out.keep is Keep.SUM}
    # and the carries move on one by one, so none may still have to be computed from another
    kept = [out.value for out in r.outputs if out.keep is not Keep.SUM] + [c.result for c in r.carry]
    always = always | {y.base for y in kept if y.base not in r.params}
    for i,y in enumerate(r.values):
      if y in self.reads: self.reads[y].add(Read(i, (), cells(y) if y in sums else y.max_numel()))
    for u in reversed(r.varying):
      reads = self.reads[u]
      if u in always or (not (u in sums and len(reads) == 1) and self._needs_array(u)):
        self.values.insert(0, u)
        reads = {Read(u, (), cells(u))}
      if u.op in GroupOp.Movement|{Ops.STACK, Ops.REDUCE}: reads = {read._replace(views=(*read.views, _view(u))) for read in reads}
      for s in operands(u):
        if s in self.reads: self.reads[s] |= reads

  def _needs_array(self, u:UOp) -> bool:
    if u.op in GroupOp.Movement|{Ops.PARAM} or u.dtype in dtypes.weaks or self._is_one_hot(u): return False
    if self._is_negation(u): return False
    if u.op is Ops.REDUCE or any(read.cells > u.max_numel() for read in self.reads[u]): return True
    return len(self.reads[u]) > 1 and not self._is_cheap(u)

  def _is_cheap(self, u:UOp) -> bool:
    """One fast op on what is in arrays."""
    def is_in_array(s:UOp) -> bool: return s not in self.reads or s.op in (Ops.PARAM, Ops.REDUCE) or s.max_numel() < u.max_numel()
    return op_cost(u) == 1 and all(is_in_array(s.base) for s in u.src)

  def _is_negation(self, u:UOp) -> bool:
    """It becomes part of a subtraction."""
    return u.op is Ops.MUL and is_const(u.src[1]) and u.src[1].base.vmin == -1 and u.src[0].shape == u.shape

  def _is_one_hot(self, u:UOp) -> bool:
    """Left in its reduce, a comparison with an arange turns that into a load."""
    if u.op not in (Ops.CMPNE, Ops.CMPEQ, Ops.AND) or u.dtype != dtypes.bool: return False
    return any(self._is_one_hot(s.base) if s in self.reads else s.device is None and dtypes.is_int(s.dtype) and not is_const(s) for s in u.src)

  def overwrites(self, param:UOp, result:UOp) -> bool:
    """Whether `result` can take the array of the carry `param`: nothing reads that later, and `result` reads it element by element."""
    if result not in self.values or result.op is Ops.PARAM: return False
    earlier = set(self.values[:self.values.index(result)])
    def is_safe(read:Read) -> bool:
      if isinstance(read.statement, int): return read.statement < len(self.r.outputs) and self.r.values[read.statement].base is param
      return read.statement in earlier or (read.statement is result and not read.views)
    return all(map(is_safe, self.reads[param]))

def _view(u:UOp) -> tuple: return (u.op, u.arg, *u.src[1:])
