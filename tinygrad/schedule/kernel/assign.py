# Turns an assignment of whole tensors into statements that fit the machine: in vectors on a CPU, and shared out in a team of work items.
from typing import Callable, Container, NamedTuple
from tinygrad.codegen.simplify import pm_load_collapse
from tinygrad.dtype import dtypes
from tinygrad.helpers import argsort, ceildiv, prod
from tinygrad.schedule.kernel.builder import Builder, Index, Reader, combined, simplify
from tinygrad.schedule.kernel.machine import LINE_FLOATS, VECTOR_FLOATS
from tinygrad.schedule.kernel.matmul import CPU_MATMUL, Matmul
from tinygrad.schedule.kernel.statements import Assign, For, Statement
from tinygrad.schedule.kernel.team import Team
from tinygrad.schedule.kernel.vector import Vectorizer, in_memory_order
from tinygrad.uop.axis import cut
from tinygrad.uop.index import in_range, pick_axes
from tinygrad.uop.ops import GroupOp, Ops, UOp, graph_rewrite, sint

FEWEST_PRODUCTS = 2**14  # of one matrix of a batch, that a Matmul takes

class Scope(NamedTuple):
  known: dict[UOp, UOp]     # for some values, a tensor to read in their place
  computed: Container[UOp]  # the ops that a statement computes. it reads any other from a buffer

class Row(NamedTuple):
  """An array that holds one row of a store."""
  view: UOp
  load: list[Statement]  # to run before it is read
  save: list[Statement]  # and after it is written

class Assigner:
  def __init__(self, k:Builder, team:Team, fixed:Index):
    """`fixed` are the loops that stay the same throughout a task."""
    self.k, self.team = k, team
    self.in_loop, self.once = Vectorizer(k, fixed), Vectorizer(k)
    self.bare: dict[UOp, UOp] = {}

  def index(self, size:sint, value:UOp) -> UOp:
    """A bare range that stands for `value` until the kernel is emitted. Views simplify better on that."""
    bare, = self.k.loops(size)
    self.bare[bare] = value
    return bare

  def array(self, like:UOp, innermost:int|None) -> UOp: return _laid_out(self.team.array(like.max_shape, like.dtype), like, innermost)

  def assign(self, dest:UOp, value:UOp, scope:Scope, only_if:UOp|None=None, adds:bool=False, once:bool=False) -> list[Statement]:
    """`only_if` broadcasts to `dest`. With `adds`, `dest` keeps what it had."""
    index, reader = self.k.loops(*dest.shape), _ScopeReader(self.k, scope)
    condition = UOp.const(True) if only_if is None else reader.at(only_if._broadcast_to(dest.shape), index)
    target, new, condition = simplify(UOp.sink(reader.at(dest, index), reader.at(value, index), condition)).src
    new = graph_rewrite(new, pm_load_collapse)
    return self._fitted(Assign(target, target + new if adds else new, index), condition, once)

  def scatter(self, dest:UOp, node:UOp, scope:Scope) -> list[Statement]:
    """Makes the writes of a SCATTER in `dest`, one pick after another."""
    (_, index, src), axis, picks = node.src, node.arg.axis, pick_axes(node)
    at, reader = self.k.loops(*index.shape), _ScopeReader(self.k, scope)
    slot = reader.at(index, at)
    target, new, condition = simplify(UOp.sink(reader.picked(dest, node, at), reader.at(src, at), in_range(slot, dest.shape[axis]))).src
    new = graph_rewrite(new, pm_load_collapse)
    s = Assign(target, new if node.arg.op is Ops.STORE else combined(node.arg.op, target, new), at[:axis] + at[axis+len(picks):])
    return [For(tuple(at[d] for d in picks), self._fitted(s, condition))]

  def _fitted(self, s:Assign, condition:UOp, once:bool=False) -> list[Statement]:
    s = s._replace(axes=in_memory_order([r for r in s.axes if r.vmax > 0 or r in s.target.ranges], s.target)).only_if(condition)
    if self.k.machine.has_vectors and (blocked:=self._as_matmul(s)) is not None: return [blocked]
    if self.k.machine.has_vectors: return (self.once if once else self.in_loop).fit(s)
    return self.team.fit(s) if self.team.size > 1 else [s]

  def _as_matmul(self, s:Assign) -> Statement|None:
    """Also under BEAM, which never searches these kernels."""
    if not CPU_MATMUL or (m:=Matmul.of(self.k, s)) is None or m.is_dots: return None
    pays = prod(m.sizes) >= FEWEST_PRODUCTS and m.sizes.longer >= LINE_FLOATS and m.sizes.depth >= VECTOR_FLOATS
    return m.in_blocks(self.k) if pays else None

  def copy(self, dest:UOp, value:UOp, only_if:UOp|None=None, fuse:bool=False) -> list[Statement]:
    """For what a CPU does not run at each step, where staging would gain nothing. With `fuse`, it may compute the ops before `value`."""
    return self.assign(dest, value, Scope({value: value} if fuse else {}, ()), only_if, once=True)

  # ***** many rows, of which a statement needs one *****

  def rows(self, like:UOp, count:int) -> UOp:
    """They would overflow a team's local memory, so there each item keeps a share of every row to itself."""
    return self.k.scratch((count, ceildiv(like.max_numel(), self.team.size)), like.dtype)

  def row(self, rows:UOp, number:UOp, like:UOp, innermost:int|None, array:Callable[[], UOp]) -> Row:
    """A team copies the row to and from `array()`."""
    if self.team.size == 1: return Row(_laid_out(cut(rows, 0, number, 1), like, innermost), [], [])
    view, turns = array(), rows.max_shape[1]
    def copy(loads:bool) -> Statement:
      turn, cell = self.team.turns(like.max_numel())
      own, shared = rows.base.index(number * turns + turn), self.team.own_cell(view.base, turn, cell)
      return Assign(shared, own, (turn,)).only_if(cell < like.max_numel()) if loads else Assign(own, shared, (turn,))
    return Row(view, [copy(loads=True)], [copy(loads=False)])

def _laid_out(array:UOp, like:UOp, innermost:int|None) -> UOp:
  order = sorted(range(like.ndim), key=lambda d: d == innermost)
  return array.reshape(tuple(like.max_shape[d] for d in order)).permute(argsort(order)).shrink_to(like.shape)

class _ScopeReader(Reader):
  def __init__(self, k:Builder, scope:Scope):
    super().__init__(k, size=0)
    self.scope = scope

  def _at(self, u:UOp, index:Index) -> UOp:
    if u in self.scope.known: return Reader(self.k, u.max_numel()).at(self.scope.known[u], index)
    if u.op is Ops.DETACH: return self.at(u.src[0], index).detach()
    if u.op is Ops.GATHER and (u in self.scope.computed or u.is_virtual):
      return in_range(self.at(u.src[1], index), u.src[0].shape[u.arg.axis]).where(self.picked(u.src[0], u, index), UOp.const(0, u.dtype))
    value = super()._at(u, index)
    return _wrapped(value) if self.k.machine.is_webgpu and u.op in GroupOp.Elementwise|{Ops.REDUCE} else value

  def picked(self, table:UOp, node:UOp, at:Index) -> UOp:
    """The element that the index of `node` names, or any if that is out of range."""
    axis, (bare,) = node.arg.axis, self.k.loops(bins:=table.max_shape[node.arg.axis])
    element = simplify(self.at(table, (*at[:axis], bare, *at[axis+len(pick_axes(node)):])))
    return element.substitute({bare: _within(self.at(node.src[1], at), bins)}, walk=True)

  def _fuses(self, u:UOp) -> bool: return u in self.scope.computed

def _within(index:UOp, bins:int) -> UOp:
  """The select takes one comparison. The bounds after it keep the address in 32 bits, and a compiler drops them."""
  return in_range(index, bins).where(index, 0).maximum(0).minimum(bins - 1).cast(dtypes.weakint)

def _wrapped(x:UOp) -> UOp:
  """WGSL keeps a narrow integer in 32 bits, and wraps it only on its way to a buffer."""
  if x.dtype not in dtypes.int8s + dtypes.int16s: return x
  spare = 32 - x.dtype.bitsize
  return (x.cast(dtypes.uint if dtypes.is_unsigned(x.dtype) else dtypes.int) << spare >> spare).cast(x.dtype)
