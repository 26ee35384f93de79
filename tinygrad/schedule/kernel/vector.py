# Fits a statement to a CPU: one of its loops runs along SIMD registers, and a reduce keeps a block of its results in them.
import functools, itertools
from typing import Iterable, NamedTuple, Sequence
from tinygrad.dtype import dtypes
from tinygrad.helpers import all_int, ceildiv, prod
from tinygrad.renderer.simd import pieces
from tinygrad.schedule.kernel.builder import Builder, Index, combined, simplify
from tinygrad.schedule.kernel.machine import LINE_FLOATS, VECTOR_FLOATS, op_cost
from tinygrad.schedule.kernel.statements import Assign, For, If, Statement
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp, identity_element, sint, ssimplify

COPY_COST = 2      # of moving one element by itself, in ops
FOLD_COST = 4      # of joining the slots of one vector
BLOCK_CELLS = 96   # results that a reduce keeps in registers. AVX2 has room for 128, with its operands
MOST_COLUMNS, MOST_ROWS = 32, 8
IN_FLIGHT = 8      # registers of results that it takes to hide the latency of an op
LONG_REDUCE = 64
MOST_PARTS = 8
UNSWITCH_FROM = 512  # cells of a statement

def vector_width(size:int) -> int:
  """Of the vectors that a loop is cut into, where they have to be alike."""
  return next((width for width in (LINE_FLOATS, VECTOR_FLOATS, 4) if size % width == 0), min(VECTOR_FLOATS, 1 << (size.bit_length() - 1)))

def speedup(size:int) -> float: return size / sum(len(firsts) for _,firsts in pieces(size))

def _divisor(size:int, most:int, multiple:int=1) -> int|None: return next((n for n in range(most, 0, -multiple) if size % n == 0), None)

class _Block(NamedTuple):
  """The results of a reduce that stay in registers."""
  rows: int
  columns: int
  width: int  # of the vectors of a row
  ways: int   # partial results for each, so that enough are in flight to hide the latency of the op

  @staticmethod
  def of(rows:int, columns:int, over:Index) -> '_Block':
    columns = _divisor(columns, MOST_COLUMNS, vector_width(columns)) or columns
    rows = _divisor(rows, min(MOST_ROWS, BLOCK_CELLS // columns)) or 1
    ways = _divisor(trips(over[-1]), max(1, IN_FLIGHT // ceildiv(rows * columns, VECTOR_FLOATS))) if trips(*over) >= LONG_REDUCE else 1
    return _Block(rows, columns, columns if columns % vector_width(columns) else vector_width(columns), ways or 1)

def length_of(loop:UOp) -> sint: return ssimplify(loop.src[0])

def trips(*loops:UOp) -> int: return prod(int(r.vmax) + 1 for r in loops)

def flat(loops:Sequence[UOp]) -> UOp: return UOp.const(0).usum([r * trips(*loops[i+1:]) for i,r in enumerate(loops)]).simplify()

def nodes(u:UOp, *stop:Ops) -> list[UOp]:
  """The nodes of a value, down to its loads and to `stop`."""
  computed = UOp.sink(u).toposort(lambda x: x.op not in (Ops.INDEX, *stop))
  return list(dict.fromkeys(s for x in computed for s in x.src))

def loads(u:UOp) -> list[UOp]: return [x for x in nodes(u) if x.op is Ops.INDEX]

def is_strided(access:UOp, loop:UOp) -> bool:
  return [term for term in access.src[1].get_idx().split_uop(Ops.ADD) if loop in term.ranges] not in ([], [loop])

def stride(access:UOp, loop:UOp) -> int:
  return min((abs(term.const_factor()) for term in access.src[1].get_idx().split_uop(Ops.ADD) if loop in term.ranges), default=0)

def in_memory_order(loops:Iterable[UOp], access:UOp) -> Index: return tuple(sorted(loops, key=lambda loop: stride(access, loop), reverse=True))

def with_own_loops(k:Builder, s:Assign, innermost:AxisType=AxisType.LOOP, outer:AxisType=AxisType.LOOP) -> Assign:
  new = tuple(k.loops(r.src[0], kind=innermost if r is s.axes[-1] else outer)[0] for r in s.axes)
  return s.substitute(dict(zip(s.axes, new)))._replace(axes=new)

def in_simd(k:Builder, s:Assign) -> Assign: return with_own_loops(k, s._replace(value=_without_branches(k, s.value)), AxisType.SIMD)

def _uniform_condition(s:Assign, loops:Index) -> UOp|None:
  selects = [u for u in nodes(s.value) if u.op is Ops.WHERE and u.dtype not in dtypes.weaks]
  return next((u.src[0] for u in selects if not {*u.src[0].ranges} & {*loops} and not loads(u.src[0])), None)

def _seams(s:Assign, loop:UOp) -> list[int]:
  """Its ends, and the places at which a comparison with it changes."""
  compared = [u.src[1] for u in s.value.toposort() if u.op is Ops.CMPLT and u.src[0] is loop and u.src[1].op is Ops.CONST]
  return sorted({0, trips(loop), *[int(u.vmax) for u in compared]})

class _Reduce(NamedTuple):
  node: UOp
  term: UOp
  over: Index

  @staticmethod
  def of(s:Assign) -> '_Reduce|None':
    found = [u for u in nodes(s.value, Ops.REDUCE) if u.op is Ops.REDUCE]
    return _Reduce(found[0], found[0].src[0], found[0].src[1:]) if len(found) == 1 else None

class Vectorizer:
  def __init__(self, k:Builder, fixed:Index|None=None):
    """With `fixed`, the statements are in a loop. What depends on no other loops around them is staged once, in the prologue."""
    self.k, self.fixed, self.prologue = k, fixed, list[Statement]()

  def fit(self, s:Assign, may_fold:bool=True) -> list[Statement]:
    reduce = _Reduce.of(s)
    loops = s.axes + (reduce.over if reduce else ())
    if not all_int([length_of(r) for r in loops]) or any(u.op is Ops.REDUCE for u in nodes(reduce.term if reduce else s.value)): return [s]
    if trips(*loops) >= UNSWITCH_FROM and (condition:=_uniform_condition(s, loops)) is not None: return self._unswitched(s, condition, may_fold)
    if not reduce and s.axes and 1 < len(parts:=list(itertools.pairwise(_seams(s, s.axes[-1])))) <= MOST_PARTS:
      if all(end - start >= LINE_FLOATS for start,end in parts): return [x for part in parts for x in self.fit(self._part(s, *part))]
    along = [r for r in s.axes[-1:] if not is_strided(s.target, r)]
    folded = [r for r in reduce.over if trips(r) > 1] if reduce and may_fold else []
    vector = min([None, *along, *folded], key=lambda r: self._cost(s, loops, r))
    if vector is None: return [with_own_loops(self.k, s, AxisType.SCALAR, AxisType.SCALAR)]
    if reduce and vector in reduce.over: return self._folded(s, reduce, vector)
    s, ahead = self._staged(s, loops, vector)
    return ahead + (self._blocked(s, reduce) if (reduce:=_Reduce.of(s)) else [in_simd(self.k, s)])

  def _unswitched(self, s:Assign, condition:UOp, may_fold:bool) -> list[Statement]:
    """A select that is the same for all cells is made once, between two forms of the statement."""
    def form(holds:bool) -> If:
      value = simplify(s.value.substitute({condition: UOp.const(holds)}))
      return If(condition if holds else ~condition, self.fit(with_own_loops(self.k, s._replace(value=value)), may_fold))
    return [form(True), form(False)]

  def _part(self, s:Assign, start:int, end:int) -> Assign:
    """Each part of a concatenation needs no masks."""
    loop, = self.k.loops(end - start)
    target, value = simplify(UOp.sink(s.target, s.value).substitute({s.axes[-1]: loop + start})).src
    return with_own_loops(self.k, Assign(target, value, (*s.axes[:-1], loop)))

  def _cost(self, s:Assign, loops:Index, vector:UOp|None) -> float:
    """In scalar ops."""
    work = trips(*loops) * sum(op_cost(u) for u in nodes(s.value) if u.dtype not in dtypes.weaks)
    if vector is None: return work
    copied = sum(trips(*[r for r in loops if r in u.ranges]) for u in loads(s.value) if is_strided(u, vector) and not self._is_fixed(u, loops))
    folded = 0 if vector in s.axes else trips(*s.axes)
    return work / speedup(trips(vector)) + COPY_COST * copied + FOLD_COST * folded

  def _is_fixed(self, load:UOp, loops:Index) -> bool:
    return self.fixed is not None and {*load.ranges} <= {*loops, *self.fixed} and not load.op_in_backward_slice_with_self(Ops.BUFFER)

  def _array(self, size:int, like:UOp) -> UOp: return self.k.scratch((size,), like.dtype)

  def _staged(self, s:Assign, loops:Index, vector:UOp) -> tuple[Assign, list[Statement]]:
    """Copies what `vector` would read out of order into arrays."""
    ahead: list[Statement] = []
    staged: dict[UOp, UOp] = {}
    for load in filter(lambda u: is_strided(u, vector), loads(s.value)):
      cells = (*[r for r in loops if r in load.ranges and r is not vector], vector)
      staged[load] = self._array(trips(*cells), load).index(flat(cells))
      copy = with_own_loops(self.k, Assign(staged[load], load, cells), AxisType.SCALAR, AxisType.SCALAR)
      (self.prologue if self._is_fixed(load, loops) else ahead).append(copy)
    return s._replace(value=s.value.substitute(staged, walk=True)), ahead

  def _folded(self, s:Assign, reduce:_Reduce, vector:UOp) -> list[Statement]:
    """Reduces to a vector for each result, and then across that. What does not fill a vector is reduced by itself."""
    op, size, width = reduce.node.arg[0], trips(vector), min(VECTOR_FLOATS, vector_width(trips(vector)))
    (outer, rest), (slot,) = self.k.loops(size // width, size % width, kind=AxisType.REDUCE), self.k.loops(width)
    def part(index:UOp, loop:UOp) -> UOp:
      over, term = [r for r in (*reduce.over, loop) if r is not vector and trips(r) > 1], simplify(reduce.term.substitute({vector: index}))
      return reduce.node.replace(src=(term, *over)) if over else term
    array = self._array(trips(*s.axes, slot), reduce.node)
    program = self.fit(with_own_loops(self.k, Assign(array.index(flat((*s.axes, slot))), part(outer * width + slot, outer), (*s.axes, slot))), False)
    while array.max_numel() > trips(*s.axes):
      program.append(pairs:=self._in_pairs(op, array))
      array = pairs.target.src[0]
    total = array.index(flat(s.axes))
    if size % width: total = combined(op, total, self._with_own_reduce_loops(part(size - size % width + rest, rest)))
    return program + self.fit(s.substitute({reduce.node: total}), may_fold=False)

  def _with_own_reduce_loops(self, u:UOp) -> UOp:
    return u.substitute({r: self.k.loops(r.src[0], kind=AxisType.REDUCE)[0] for r in u.src[1:]}, walk=True) if u.op is Ops.REDUCE else u

  def _in_pairs(self, op:Ops, array:UOp) -> Assign:
    """Joins neighbours, of all results in one loop. Result by result, that would be scalar code."""
    pair, = self.k.loops(array.max_numel() // 2, kind=AxisType.SIMD)
    return Assign(self._array(trips(pair), array).index(pair), combined(op, array.index(2 * pair), array.index(2 * pair + 1)), (pair,))

  def _blocked(self, s:Assign, reduce:_Reduce) -> list[Statement]:
    """Takes a block of results at a time through the whole reduce."""
    *others, vector = s.axes
    row = _row_loop(others, vector, reduce)
    rows, columns, width, ways = _Block.of(1 if row is None else trips(row), trips(vector), reduce.over)
    way, *cells = self.k.loops(ways, rows, columns // width, width)
    blocks = self.k.loops(trips(vector) // columns, 1 if row is None else trips(row) // rows)
    steps = self.k.loops(*map(trips, reduce.over[:-1]), trips(reduce.over[-1]) // ways)
    at = dict(zip(reduce.over, (*steps[:-1], steps[-1] * ways + way))) | {vector: blocks[0] * columns + flat(cells[1:])}
    if row is not None: at[row] = blocks[1] * rows + cells[0]

    def statement(target:UOp, value:UOp, *outer:UOp) -> Assign:
      return in_simd(self.k, Assign(target, value, (*outer, *cells)).substitute(at))
    op, array = reduce.node.arg[0], self._array(trips(way, *cells), reduce.node)
    part = array.index(flat((way, *cells)))
    total = functools.reduce(functools.partial(combined, op), [array.index(i * trips(*cells) + flat(cells)) for i in range(ways)])
    clear = statement(part, part.const_like(identity_element(op, part.dtype)), way)
    update = statement(part, combined(op, part, reduce.term), way)
    store = statement(s.target, s.value.substitute({reduce.node: total}, walk=True))
    return [For((*[r for r in others if r is not row], *blocks), [clear, For(steps, [update]), store])]

def _row_loop(loops:Sequence[UOp], vector:UOp, reduce:_Reduce) -> UOp|None:
  """Rows of a block share the loads that run along the vector. Failing that, they still hide the latency of the reduce."""
  return max(reversed(loops), key=lambda r: sum(vector in u.ranges and r not in u.ranges for u in loads(reduce.term)), default=None)

def _without_branches(k:Builder, value:UOp) -> UOp:
  """C evaluates only one side of a select. A load on that side would keep the loop from being vectorized."""
  @functools.cache
  def rebuilt(u:UOp) -> UOp:
    srcs = tuple(map(rebuilt, u.src))
    if u.op is Ops.WHERE and u.dtype not in dtypes.weaks and u.src[0].op is not Ops.CONST: srcs = (srcs[0], *[computed(s) for s in srcs[1:]])
    return u.replace(src=srcs)
  @functools.cache
  def computed(u:UOp) -> UOp: return k.in_register(u, GroupOp.Elementwise-{Ops.WHERE}|{Ops.INDEX}) if u.dtype not in dtypes.weaks else u
  return rebuilt(value)
