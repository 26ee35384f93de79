# Turns an assignment of whole tensors into statements that fit the machine: in vectors on a CPU, and shared out in a team of work items.
from typing import Callable, Container, NamedTuple
from tinygrad.codegen.simplify import pm_load_collapse
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.helpers import argsort, ceildiv, prod
from tinygrad.schedule.kernel.builder import Builder, Index, Reader, simplify
from tinygrad.schedule.kernel.statements import Assign, Statement
from tinygrad.schedule.kernel.tasks import Launch
from tinygrad.schedule.kernel.vector import Vectorizer
from tinygrad.uop.axis import cut
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp, graph_rewrite, sint, ssimplify

class Scope(NamedTuple):
  known: dict[UOp, UOp]     # for some values, a tensor to read in their place
  computed: Container[UOp]  # the ops that a statement computes. it reads any other from a buffer

class Row(NamedTuple):
  """An array that holds one row of a store."""
  view: UOp
  load: list[Statement]  # to run before it is read
  save: list[Statement]  # and after it is written

class Assigner:
  def __init__(self, k:Builder, launch:Launch, fixed:Index):
    """`fixed` are the loops that stay the same throughout a task."""
    self.k, self.member, self.team = k, launch.member, int(launch.member.vmax) + 1
    self.in_loop, self.once = Vectorizer(k, fixed), Vectorizer(k)

  def array(self, like:UOp, innermost:int|None) -> UOp:
    space = AddrSpace.LOCAL if self.team > 1 else AddrSpace.REG
    return _laid_out(self.k.scratch((like.max_numel(),), like.dtype, space), like, innermost)

  def assign(self, dest:UOp, value:UOp, scope:Scope, only_if:UOp|None=None, adds:bool=False, once:bool=False) -> list[Statement]:
    """`only_if` broadcasts to `dest`. With `adds`, `dest` keeps what it had."""
    index, reader = self.k.loops(*dest.shape), _ScopeReader(self.k, scope)
    condition = UOp.const(True) if only_if is None else reader.at(only_if._broadcast_to(dest.shape), index)
    target, new, condition = simplify(UOp.sink(reader.at(dest, index), reader.at(value, index), condition)).src
    new = graph_rewrite(new, pm_load_collapse)
    axes = _in_memory_order([r for r in index if r.vmax > 0 or r in target.ranges], target)
    s = Assign(target, target + new if adds else new, axes).only_if(condition)
    if self.k.machine.has_vectors: return (self.once if once else self.in_loop).fit(s)
    return [self._shared_out(s) if self.team > 1 else s]

  def copy(self, dest:UOp, value:UOp, only_if:UOp|None=None) -> list[Statement]:
    """For what does not run at each step, where staging would gain nothing."""
    return self.assign(dest, value, Scope({}, ()), only_if, once=True)

  def _turns(self, cells:sint) -> tuple[UOp, UOp]:
    """A loop, and this item's cell in it. Codegen would put a barrier in a plain LOOP, though no turn reads what another writes."""
    turn, = self.k.loops(ceildiv(cells, self.team), kind=AxisType.SCALAR)
    return turn, turn * self.team + self.member

  def _shared_out(self, s:Assign) -> Assign:
    """Neighbouring work items take neighbouring cells."""
    sizes = [ssimplify(r.src[0]) for r in s.axes]
    turn, cell = self._turns(prod(sizes))
    digits = {r: cell // prod(sizes[i+1:]) % sizes[i] for i,r in enumerate(s.axes)}
    return s.substitute(digits)._replace(axes=(turn,)).only_if(cell < prod(sizes))

  # ***** many rows, of which a statement needs one *****

  def rows(self, like:UOp, count:int) -> UOp:
    """They would overflow a team's local memory, so there each item keeps a share of every row to itself."""
    return self.k.scratch((count, ceildiv(like.max_numel(), self.team)), like.dtype)

  def row(self, rows:UOp, number:UOp, like:UOp, innermost:int|None, array:Callable[[], UOp]) -> Row:
    """A team copies the row to and from `array()`."""
    if self.team == 1: return Row(_laid_out(cut(rows, 0, number, 1), like, innermost), [], [])
    view, turns = array(), rows.max_shape[1]
    def copy(loads:bool) -> Statement:
      turn, cell = self._turns(like.max_numel())
      own, shared = rows.base.index(number * turns + turn), view.base.index(cell.minimum(like.max_numel() - 1))
      return Assign(shared, own, (turn,)).only_if(cell < like.max_numel()) if loads else Assign(own, shared, (turn,))
    return Row(view, [copy(loads=True)], [copy(loads=False)])

def _laid_out(array:UOp, like:UOp, innermost:int|None) -> UOp:
  order = sorted(range(like.ndim), key=lambda d: d == innermost)
  return array.reshape(tuple(like.max_shape[d] for d in order)).permute(argsort(order)).shrink_to(like.shape)

def _in_memory_order(loops:list[UOp], target:UOp) -> Index:
  def stride(loop:UOp) -> int:
    return min((abs(term.const_factor()) for term in target.src[1].split_uop(Ops.ADD) if loop in term.ranges), default=0)
  return tuple(sorted(loops, key=stride, reverse=True))

class _ScopeReader(Reader):
  def __init__(self, k:Builder, scope:Scope):
    super().__init__(k, size=0)
    self.scope = scope

  def _at(self, u:UOp, index:Index) -> UOp:
    if u in self.scope.known: return Reader(self.k, u.max_numel()).at(self.scope.known[u], index)
    if u.op is Ops.DETACH: return self.at(u.src[0], index).detach()
    value = super()._at(u, index)
    return _wrapped(value) if self.k.machine.is_webgpu and u.op in GroupOp.Elementwise|{Ops.REDUCE} else value

  def _fuses(self, u:UOp) -> bool: return u in self.scope.computed

def _wrapped(x:UOp) -> UOp:
  """WGSL keeps a narrow integer in 32 bits, and wraps it only on its way to a buffer."""
  if x.dtype not in dtypes.int8s + dtypes.int16s: return x
  spare = 32 - x.dtype.bitsize
  return (x.cast(dtypes.uint if dtypes.is_unsigned(x.dtype) else dtypes.int) << spare >> spare).cast(x.dtype)
