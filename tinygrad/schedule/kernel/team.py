# Fits a statement to a team of work items. Neighbouring items take neighbouring cells, and spare ones take parts of a reduce.
import collections
from typing import Callable
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import all_int, ceildiv, prod
from tinygrad.schedule.kernel.builder import Builder, Index
from tinygrad.schedule.kernel.fragments import Fragments, squeezed
from tinygrad.schedule.kernel.statements import Assign, Statement
from tinygrad.schedule.kernel.vector import flat, length_of, loads, nodes, stride, trips
from tinygrad.uop.ops import AxisType, Ops, UOp, identity_element, sint

LEAST_PART = 8   # terms of a reduce, which take about as long as a barrier
LEAST_SPLIT = 3 * LEAST_PART
SHARED_ROWS = 4  # whose sums an item takes together, so that it loads each weight once for all
BANK_STRIDE = 8  # at a multiple of this, a warp's reads of local memory crowd into a few banks

def _lengths(loops:Index) -> list[sint]: return list(map(length_of, loops))

def digits(number:UOp, loops:Index) -> dict[UOp, UOp]:
  sizes = _lengths(loops)
  return {r: number // prod(sizes[i+1:]) % sizes[i] for i,r in enumerate(loops)}

class Team:
  def __init__(self, k:Builder, member:UOp, has_room:bool=True, fragments:Fragments|None=None):
    self.k, self.member, self.size, self.has_room, self.fragments = k, member, int(member.vmax) + 1, has_room, fragments
    self.partials = collections.defaultdict[DType, list[UOp]](list)
    self.registers: dict[UOp, UOp] = {}  # an item's fragment of each array that has them

  def array(self, shape:tuple[int, ...], dtype:DType) -> UOp:
    """One that has fragments is only a placeholder, which `fit` replaces. A kernel that is left with one has to be built another way."""
    array = self.k.scratch((prod(shape),), dtype, AddrSpace.LOCAL if self.size > 1 else AddrSpace.REG)
    if self.fragments and squeezed(shape) == self.fragments.shape: self.registers[array] = self.k.scratch((self.fragments.cells,), dtype)
    return array

  def turns(self, cells:sint) -> tuple[UOp, UOp]:
    """A loop, and this item's cell in it. Codegen would put a barrier in a plain LOOP, though no turn reads what another writes."""
    turn, = self.k.loops(ceildiv(cells, self.size), kind=AxisType.SCALAR)
    return turn, turn * self.size + self.member

  def own_cell(self, array:UOp, turn:UOp, cell:UOp) -> UOp:
    """That an item takes in one of its `turns` through a whole array."""
    return self.registers[array].index(turn) if array in self.registers else array.index(cell.minimum(array.max_numel() - 1))

  def fit(self, s:Assign) -> list[Statement]:
    if self.fragments and (loops:=self._fragment_loops(s, self.fragments)): return self._in_fragments(s, self.fragments, loops)
    reduces = [u for u in nodes(s.value) if u.op is Ops.REDUCE]
    if len(reduces) != 1 or not all_int(_lengths((*s.axes, *reduces[0].src[1:]))): return [self.shared_out(s)]
    s = s.substitute({reduces[0]: (reduce:=self._along_one_loop(reduces[0], s.axes))})
    cells = tuple(r for r in s.axes if r in reduce.ranges)
    parts = min(self.size // trips(*cells), (depth:=trips(reduce.src[1])) // LEAST_PART)
    if parts > 1 and depth >= LEAST_SPLIT and self.has_room: return self._in_parts(s, reduce, cells, parts)
    return [self._in_rows(s, reduce) or self.shared_out(s)]

  def shared_out(self, s:Assign) -> Assign:
    turn, cell = self.turns(cells:=prod(_lengths(s.axes)))
    return s.substitute(digits(cell, s.axes))._replace(axes=(turn,)).only_if(cell < cells)

  def _along_one_loop(self, reduce:UOp, axes:Index) -> UOp:
    """Where neighbouring items add up neighbouring rows of a local array, each starts at another column."""
    term, over = reduce.src[0], reduce.src[1:]
    step, = self.k.loops(depth:=prod(_lengths(over)), kind=AxisType.REDUCE)
    matrices = [x for x in loads(term) if axes and over[-1] in x.ranges and axes[-1] in x.ranges]
    is_crowded = any(stride(x, over[-1]) == 1 and stride(x, axes[-1]) % BANK_STRIDE == 0 for x in matrices)
    place = (step + axes[-1]) % depth if is_crowded and all(x.addrspace is AddrSpace.LOCAL for x in matrices) else step
    return reduce.replace(src=(term.substitute(digits(place, over), walk=True), step))

  def _in_parts(self, s:Assign, reduce:UOp, cells:Index, parts:int) -> list[Statement]:
    (term, step), op, depth = reduce.src, reduce.arg[0], trips(reduce.src[1])
    (part,), (within,) = self.k.loops(parts), self.k.loops(ceildiv(depth, parts), kind=AxisType.REDUCE)
    place = within * parts + part
    own = (place < depth).where(term.substitute({step: place.minimum(depth - 1)}, walk=True), identity_element(op, reduce.dtype))
    array = self._partials(reduce.dtype)
    def partial(number:UOp) -> UOp: return array.index(flat((number, *cells)))
    first = self.shared_out(Assign(partial(part), own.reduce(within, arg=op), (part, *cells)))
    return [first, *self._joined(s, reduce, partial, parts)]

  def _joined(self, s:Assign, reduce:UOp, partial:Callable[[UOp], UOp], parts:int) -> list[Statement]:
    part, = self.k.loops(parts, kind=AxisType.REDUCE)
    return self.fit(s.substitute({reduce: partial(part).reduce(part, arg=reduce.arg[0])}))

  def _partials(self, dtype:DType) -> UOp:
    """Two take turns, so that a reduce can fill one while the last reads the other."""
    arrays, size = self.partials[dtype], self.fragments.partial_cells if self.fragments else self.size
    arrays.append(arrays.pop(0) if len(arrays) == 2 else self.k.scratch((size,), dtype, AddrSpace.LOCAL))
    return arrays[-1]

  def _in_rows(self, s:Assign, reduce:UOp) -> Assign|None:
    """None unless that saves loads of a weight, and still leaves every item a cell."""
    weights = [x for x in loads(reduce) if x.addrspace is AddrSpace.GLOBAL]
    axis = next((r for r in s.axes if trips(r) % SHARED_ROWS == 0 and any(r not in x.ranges for x in weights)), None)
    is_plain = reduce.arg[0] is Ops.ADD and s.target.addrspace is AddrSpace.LOCAL and all(u.op is not Ops.DETACH for u in nodes(s.value))
    if axis is None or not is_plain or prod(_lengths(s.axes)) < SHARED_ROWS * self.size: return None
    (block,), (row,) = self.k.loops(trips(axis) // SHARED_ROWS), self.k.loops(SHARED_ROWS, kind=AxisType.UPCAST)
    s = self.shared_out(s.substitute({axis: block * SHARED_ROWS + row})._replace(axes=tuple(block if r is axis else r for r in s.axes)))
    return s._replace(axes=(*s.axes, row))

  # ***** arrays in fragments *****

  def _accesses(self, s:Assign) -> list[UOp]:
    return [u for u in UOp.sink(s.target, s.value).toposort() if u.op is Ops.INDEX and u.src[0] in self.registers]

  def _fragment_loops(self, s:Assign, fragments:Fragments) -> Index|None:
    """The loop along each axis of the fragments, if it has no others, and each item needs only its own cells."""
    found = set(map(fragments.loops_of, self._accesses(s)))
    if len(found) != 1 or (loops:=found.pop()) is None or len(reduces:=_reduces_over(s, loops)) > 1: return None
    return loops if set(loops) == {*s.axes, *[r for u in reduces for r in u.src[1:]]} else None

  def _in_fragments(self, s:Assign, fragments:Fragments, loops:Index) -> list[Statement]:
    own = {r: self.k.loops(n, kind=AxisType.SCALAR if r in s.axes else AxisType.REDUCE)[0] for r,n in zip(loops, fragments.own)}
    item = dict(zip(loops, self.k.loops(*fragments.items)))
    cells = {r: own[r] * trips(item[r]) + item[r] for r in loops}
    cells |= {x: self.registers[x.src[0]].index(flat(tuple(own.values()))) for x in self._accesses(s)}
    def on_own_cells(s:Assign) -> Assign:
      return s.substitute(cells).substitute(digits(self.member, tuple(item.values())))._replace(axes=tuple(own[r] for r in s.axes))
    if not (reduces:=_reduces_over(s, loops)): return [on_own_cells(s)]

    # each item reduces its own cells. the rows of those parts are padded, so that they start in different banks
    (term, *over), array = reduces[0].src, self._partials(reduces[0].dtype)
    def partial(part:UOp) -> UOp: return array.index(part * (trips(*s.axes) + 1) + flat(s.axes))
    parts, own_total = [item[r] for r in over], term.reduce(*[own[r] for r in over], arg=reduces[0].arg[0])
    return [on_own_cells(Assign(partial(flat(parts)), own_total, s.axes)), *self._joined(s, reduces[0], partial, trips(*parts))]

def _reduces_over(s:Assign, loops:Index) -> list[UOp]:
  return [u for u in nodes(s.value) if u.op is Ops.REDUCE and not set(loops).isdisjoint(u.src[1:])]
