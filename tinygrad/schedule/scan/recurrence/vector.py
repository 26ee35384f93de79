# Fits a statement to a CPU: one of its loops runs along SIMD registers, and a reduce keeps a block of its results in them.
import functools
from typing import NamedTuple, Sequence
from tinygrad.dtype import dtypes
from tinygrad.helpers import all_int, prod
from tinygrad.schedule.scan.builder import Builder, Index, combined, simplify
from tinygrad.schedule.scan.readout.tile import without_branches
from tinygrad.schedule.scan.recurrence import plan
from tinygrad.schedule.scan.recurrence.program import Arrays, Parts, Repeat, Statement
from tinygrad.uop.ops import AxisType, Ops, UOp, identity_element

def _size(*loops:UOp) -> int: return prod(int(r.vmax) + 1 for r in loops)

def _flat(loops:Sequence[UOp]) -> UOp: return UOp.const(0).usum([r * _size(*loops[i+1:]) for i,r in enumerate(loops)]).simplify()

def _parts(u:UOp, *stop:Ops) -> list[UOp]:
  """The nodes of a value, down to its loads and to `stop`."""
  nodes = UOp.sink(u).toposort(lambda x: x.op not in (Ops.INDEX, *stop))
  return list(dict.fromkeys(s for x in nodes for s in x.src))

def _loads(u:UOp) -> list[UOp]: return [x for x in _parts(u) if x.op is Ops.INDEX]

def _is_strided(access:UOp, loop:UOp) -> bool:
  return [term for term in access.src[1].get_idx().split_uop(Ops.ADD) if loop in term.ranges] not in ([], [loop])

class _Reduce(NamedTuple):
  node: UOp
  term: UOp
  over: Index

  @staticmethod
  def of(s:Statement) -> '_Reduce|None':
    found = [u for u in _parts(s.value, Ops.REDUCE) if u.op is Ops.REDUCE]
    return _Reduce(found[0], found[0].src[0], found[0].src[1:]) if len(found) == 1 else None

class Vectorizer:
  def __init__(self, k:Builder, arrays:Arrays, step:UOp):
    self.k, self.arrays, self.step = k, arrays, step
    self.prologue: Parts = []  # for what is the same at every step

  def fit(self, s:Statement, may_fold:bool=True) -> Parts:
    reduce = _Reduce.of(s)
    loops = s.loops + (reduce.over if reduce else ())
    if not all_int([r.src[0].ssimplify() for r in loops]) or any(u.op is Ops.REDUCE for u in _parts(reduce.term if reduce else s.value)): return [s]
    along = [r for r in s.loops[-1:] if not _is_strided(s.target, r)]
    folded = [r for r in reduce.over if _size(r) % plan.vector_width(_size(r)) == 0] if reduce and may_fold else []
    vector = min([None, *along, *folded], key=lambda r: self._cost(s, loops, r))
    if vector is None: return [self._own_loops(s, AxisType.SCALAR, AxisType.SCALAR)]
    if reduce and vector in reduce.over: return self._folded(s, reduce, vector)
    s, ahead = self._staged(s, loops, vector)
    return ahead + (self._blocked(s, reduce) if (reduce:=_Reduce.of(s)) else [self._in_simd(s)])

  def _cost(self, s:Statement, loops:Index, vector:UOp|None) -> float:
    """In scalar ops."""
    work = _size(*loops) * sum(plan.op_cost(u) for u in _parts(s.value) if u.dtype not in dtypes.weaks)
    if vector is None: return work
    copied = sum(_size(*[r for r in loops if r in u.ranges]) for u in _loads(s.value) if _is_strided(u, vector) and not self._is_invariant(u))
    folded = 0 if vector in s.loops else _size(*s.loops) * plan.vector_width(_size(vector))
    return work / plan.speedup(_size(vector)) + plan.COPY_COST * (copied + folded)

  def _is_invariant(self, load:UOp) -> bool:
    return self.step not in load.ranges and not any(u in self.arrays.all for u in load.backward_slice)

  def _own_loops(self, s:Statement, innermost:AxisType=AxisType.LOOP, outer:AxisType=AxisType.LOOP) -> Statement:
    new = tuple(self.k.loops(r.src[0], kind=innermost if r is s.loops[-1] else outer)[0] for r in s.loops)
    target, value = UOp.sink(s.target, s.value).substitute(dict(zip(s.loops, new)), walk=True).src
    return Statement(target, value, new)

  def _in_simd(self, s:Statement) -> Statement: return self._own_loops(s._replace(value=without_branches(self.k, s.value)), AxisType.SIMD)

  def _staged(self, s:Statement, loops:Index, vector:UOp) -> tuple[Statement, Parts]:
    """Copies what `vector` would read out of order into arrays."""
    ahead: Parts = []
    staged: dict[UOp, UOp] = {}
    for load in filter(lambda u: _is_strided(u, vector), _loads(s.value)):
      cells = (*[r for r in loops if r in load.ranges and r is not vector], vector)
      is_invariant = self._is_invariant(load)
      staged[load] = self.arrays.new(_size(*cells), load.dtype).index(_flat(cells))
      (self.prologue if is_invariant else ahead).append(self._own_loops(Statement(staged[load], load, cells), AxisType.SCALAR, AxisType.SCALAR))
    return s._replace(value=s.value.substitute(staged, walk=True)), ahead

  def _folded(self, s:Statement, reduce:_Reduce, vector:UOp) -> Parts:
    """Reduces to a register's width, and then across that."""
    width = plan.vector_width(_size(vector))
    outer, lane = self.k.loops(_size(vector) // width, width)
    partial = self.arrays.new(_size(*s.loops, lane), reduce.node.dtype).index(_flat((*s.loops, lane)))
    over = [r for r in (*reduce.over, outer) if r is not vector and _size(r) > 1]
    term = simplify(reduce.term.substitute({vector: outer * width + lane}))
    first = Statement(partial, reduce.node.replace(src=(term, *over)) if over else term, (*s.loops, lane))
    across, = self.k.loops(width, kind=AxisType.REDUCE)
    value = s.value.substitute({reduce.node: reduce.node.replace(src=(partial.substitute({lane: across}), across))}, walk=True)
    return self.fit(self._own_loops(first), may_fold=False) + self.fit(s._replace(value=value), may_fold=False)

  def _blocked(self, s:Statement, reduce:_Reduce) -> Parts:
    """Takes a block of results at a time through the whole reduce."""
    *others, vector = s.loops
    columns = plan.block_columns(_size(vector))
    width = columns if columns % plan.vector_width(columns) else plan.vector_width(columns)
    row, rows = _row_loop(others, vector, reduce), 1
    if row is not None: rows = plan.block_rows(_size(row), columns)
    ways = plan.block_ways(_size(reduce.over[-1]), rows * columns // width)
    way, *cells = self.k.loops(ways, rows, columns // width, width)
    blocks = self.k.loops(_size(vector) // columns, 1 if row is None else _size(row) // rows)
    steps = self.k.loops(*map(_size, reduce.over[:-1]), _size(reduce.over[-1]) // ways)
    at = dict(zip(reduce.over, (*steps[:-1], steps[-1] * ways + way))) | {vector: blocks[0] * columns + _flat(cells[1:])}
    if row is not None: at[row] = blocks[1] * rows + cells[0]

    def statement(target:UOp, value:UOp, *outer:UOp) -> Statement:
      target, value = UOp.sink(target, value).substitute(at, walk=True).src
      return self._in_simd(Statement(target, value, (*outer, *cells)))
    op, array = reduce.node.arg[0], self.arrays.new(_size(way, *cells), reduce.node.dtype)
    part = array.index(_flat((way, *cells)))
    total = functools.reduce(functools.partial(combined, op), [array.index(i * _size(*cells) + _flat(cells)) for i in range(ways)])
    clear = statement(part, part.const_like(identity_element(op, part.dtype)), way)
    update = statement(part, combined(op, part, reduce.term), way)
    store = statement(s.target, s.value.substitute({reduce.node: total}, walk=True))
    return [Repeat((*[r for r in others if r is not row], *blocks), [clear, Repeat(steps, [update]), store])]

def _row_loop(loops:Sequence[UOp], vector:UOp, reduce:_Reduce) -> UOp|None:
  """Rows of a block share the loads that run along the vector. Failing that, they still hide the latency of the reduce."""
  return max(reversed(loops), key=lambda r: sum(vector in u.ranges and r not in u.ranges for u in _loads(reduce.term)), default=None)
