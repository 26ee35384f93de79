# A matmul on a CPU. A block of results stays in registers, and each step of the depth adds a row of a panel of `right`, times an element
# of `left` for each row. Blocks and panels all have one size: the last overlaps its neighbour.
# vector.py keeps the products that are too small to pay for this, and all other reduces.
from __future__ import annotations
import functools
from dataclasses import dataclass
from typing import NamedTuple
from tinygrad.dtype import DType
from tinygrad.helpers import ContextVar, all_int, ceildiv, prod
from tinygrad.schedule.kernel.builder import Builder, Index, simplify
from tinygrad.schedule.kernel.machine import VECTOR_FLOATS, Machine
from tinygrad.schedule.kernel.statements import Assign, For, If, Statement
from tinygrad.schedule.kernel.vector import IN_FLIGHT, MOST_ROWS, Vectorizer, in_simd, is_strided, length_of, loads, nodes, stride
from tinygrad.uop.ops import AxisType, Ops, UOp, sint, ssimplify, to_max_shape
from tinygrad.uop.product import product_of

CPU_MATMUL = ContextVar("CPU_MATMUL", 1)

REGISTERS = 15        # for a block of results and a row of its panels. AVX2 has one more, for an element of `left`
SLAB_DEPTH = 256      # what a block adds up before it leaves its registers. twice that if `left` needs no room for a copy
THIN_SLAB = 8         # rows of `right` that a prefetcher follows side by side
SLAB_BYTES = 2**18    # of the panels that a task packs at a time, which stay in the L2 cache
NEAR_BYTES = 2**15    # an operand whose slab spans no more is read where it lies
STRIP_BLOCKS = 8      # of `left`, that are copied at a time
TASK_ROWS = 1024      # that share one packing of a slab
EVEN_TASKS = 8        # for each thread, beyond which one more makes no difference
IN_VECTORS, ONE_BY_ONE = 1 / 4, 1  # cycles to pack an element. storing a result takes a few times as long

def _most(size:sint) -> int: return to_max_shape((size,))[0]

def panel_width(machine:Machine, dtype:DType) -> int: return 2 * machine.register_bytes // dtype.itemsize

class Sizes(NamedTuple):
  """For a Variable, its maximum."""
  rows: int
  columns: int
  depth: int

  @property
  def longer(self) -> int: return max(self.rows, self.columns)

class Matmul(NamedTuple):
  """`store`, in which `total` stands for the sum of left*right along `depth`. It may store an element twice."""
  store: Assign  # its axes are those of the batch
  total: UOp
  left: UOp
  right: UOp
  row: UOp
  column: UOp
  depth: UOp

  @staticmethod
  def of(k:Builder, s:Assign) -> Matmul|None:
    """None if the statement is no matmul. Several axes of one kind become one."""
    reduces = [u for u in nodes(s.value) if u.op is Ops.REDUCE]
    if len(reduces) != 1 or (product:=product_of(reduce:=reduces[0])) is None: return None
    (left, right), over = (x.cast(reduce.dtype) for x in product.src), reduce.src[1:]
    if not all(r in left.ranges and r in right.ranges for r in over) or s.target in nodes(s.value): return None
    rows, columns = ([r for r in s.axes if r in own.ranges and r not in other.ranges] for own,other in ((left, right), (right, left)))
    digits: dict[UOp, UOp] = {}
    row, column, depth = (_joined(k, loops, operand, digits) for loops,operand in ((rows, left), (columns, right), (over, left)))
    value = s.value.substitute({reduce: (total:=k.scratch((1,), reduce.dtype).index(0))}, walk=True)
    target, value, left, right = simplify(UOp.sink(s.target, value, left, right).substitute(digits, walk=True)).src
    return Matmul(Assign(target, value, tuple(r for r in s.axes if r not in digits)), total, left, right, row, column, depth)

  @property
  def sizes(self) -> Sizes: return Sizes(*[_most(length_of(r)) for r in (self.row, self.column, self.depth)])

  @property
  def is_dots(self) -> bool:
    """One vector times a matrix that lies along the depth. That is best read as it lies, which takes no panels."""
    matrix = self.left if self.sizes.columns == 1 else self.right
    is_fixed = all_int([length_of(r) for r in (self.row, self.column, self.depth)])
    return is_fixed and 1 in (self.sizes.rows, self.sizes.columns) and not any(is_strided(x, self.depth) for x in loads(matrix))

  def transposed(self) -> Matmul: return self._replace(left=self.right, right=self.left, row=self.column, column=self.row)

  def in_blocks(self, k:Builder, threads:int=1) -> For:
    """The counters of the result number its tasks. Either operand may be the one in panels."""
    # the choice decides the order of the sums, so it must not depend on the threads
    m = min(self, self.transposed(), key=lambda m: _Blocking(k, m, threads=1).cycles())
    return _MatmulTask(_Blocking(k, m, threads)).statement()

  def in_dots(self, k:Builder) -> For:
    """For one that `is_dots`. Its tasks are a few results each."""
    m = self if self.sizes.columns == 1 else self.transposed()
    tiles = _Pieces(m.sizes.rows, min(m.sizes.rows, 2 * MOST_ROWS))
    (tile, row), (step,) = k.loops(tiles.count, tiles.size), k.loops(m.sizes.depth, kind=AxisType.REDUCE)
    total = (m.left * m.right).substitute({m.depth: step}).reduce(step, arg=Ops.ADD)
    s = m.store.substitute({m.total: total}).substitute({m.row: tiles.overlapping(tile, row)})
    target, value = simplify(UOp.sink(s.target, s.value)).src
    return For((*m.store.axes, tile), Vectorizer(k).fit(Assign(target, value, (row,))))

def _joined(k:Builder, loops:list[UOp]|Index, operand:UOp, digits:dict[UOp, UOp]) -> UOp:
  """One loop for all of `loops`, in the order in which `operand` has them in memory."""
  loops = sorted(loops, key=lambda r: max((stride(x, r) for x in loads(operand)), default=0), reverse=True)
  sizes = [length_of(r) for r in loops]
  joined, = k.loops(ssimplify(prod(sizes)))
  for i,r in enumerate(loops): digits[r] = (joined % prod(sizes[i:]) if i else joined) // prod(sizes[i+1:])
  return joined

@dataclass(frozen=True)
class _Pieces:
  """Cuts a length into pieces of one size."""
  length: sint
  size: int

  @staticmethod
  def even(length:sint, most:int, multiple:int=1) -> _Pieces:
    return _Pieces(length, ceildiv(ceildiv(_most(length), ceildiv(_most(length), most)), multiple) * multiple)

  @property
  def count(self) -> sint: return ssimplify(ceildiv(self.length, self.size))

  @property
  def is_exact(self) -> bool: return isinstance(self.length, int) and self.length % self.size == 0

  def cut_short(self, number:UOp) -> sint:
    """The size of a piece, if the last one ends with the length."""
    if self.is_exact or _most(self.count) == 1: return self.size if self.is_exact else self.length
    return (self.length - number * self.size).minimum(self.size).maximum(0)

  def overlapping(self, number:UOp, offset:UOp) -> UOp:
    """A place in a piece, if the last one repeats elements."""
    if not isinstance(self.length, int): return (number * self.size + offset).minimum(self.length - 1).maximum(0)
    return (number * self.size if self.is_exact else (number * self.size).minimum(self.length - self.size)) + offset

class _Blocking:
  """The sizes of a matmul's loops. A task takes a tile of blocks and panels through the whole depth, one slab at a time."""
  def __init__(self, k:Builder, m:Matmul, threads:int):
    self.k, self.m, self.dtype = k, m, m.total.dtype
    (rows, columns, _), self.register = m.sizes, k.machine.register_bytes // self.dtype.itemsize
    self.panels = _Pieces(length_of(m.column), min(panel_width(k.machine, self.dtype), 1 << (columns.bit_length() - 1)))
    self.blocks, self.together = min(self._shapes(rows), key=lambda shape: self._cycles_of_a_step(*shape))
    lies_along = m.left.op is Ops.INDEX and not is_strided(m.left, m.depth)
    self.slabs = _Pieces.even(length_of(m.depth), SLAB_DEPTH * 2 if lies_along else SLAB_DEPTH)
    # with one block, packing would take longer than the products. a thin slab is then a few rows, which are read side by side
    self.streams = _most(self.blocks.count) == 1 and self.runs_along_panels(m.right) and not self._is_near(self._by_panel(m.right)[0])
    if self.streams: self.slabs = _Pieces.even(length_of(m.depth), THIN_SLAB)
    self.row_tiles, self.column_tiles = self._tiles(threads)

  # ***** sizes *****

  def _registers(self, rows:int, panels:int) -> int: return rows * panels * ceildiv(self.panels.size, self.register)

  def _shapes(self, rows:int) -> list[tuple[_Pieces, int]]:
    """The rows of a block, and the panels that it takes together."""
    counts = [n for n in (1, 2, 3, 4) if n == 1 or (isinstance(self.panels.count, int) and self.panels.count % n == 0)]
    shapes = [(h, n) for n in counts for h in range(min(rows, MOST_ROWS), 0, -1) if self._registers(h + 1, n) <= REGISTERS]
    return [(_Pieces(length_of(self.m.row), h), n) for h,n in shapes]

  def _cycles_of_a_step(self, blocks:_Pieces, together:int) -> float:
    """Two multiply-adds and two loads fit in a cycle, and the loop takes a little more."""
    registers, loaded = self._registers(blocks.size, together), blocks.size + self._registers(1, together)
    return _most(blocks.count) * _most(self.panels.count) / together * (max(registers, IN_FLIGHT, loaded) + loaded / 8) / 2

  def _tiles(self, threads:int) -> tuple[_Pieces, _Pieces]:
    """Tiles are counted in blocks and in panels. The longer side is cut again until the threads get equal shares."""
    blocks, panels = _most(self.blocks.count), _most(self.panels.count)
    panel_bytes, batch = self.slabs.size * self.panels.size * self.dtype.itemsize, prod(_most(length_of(r)) for r in self.m.store.axes)
    down, across = ceildiv(blocks * self.blocks.size, TASK_ROWS), ceildiv(panels * panel_bytes, SLAB_BYTES)
    while (tasks:=batch * down * across) % threads and tasks < EVEN_TASKS * threads and (down < blocks or across < panels):
      is_tall = blocks * self.blocks.size / down > 2 * panels * self.panels.size / across and isinstance(self.blocks.length, int)
      if down < blocks and (is_tall or across >= panels): down += 1
      else: across += 1
    return _Pieces.even(self.blocks.count, ceildiv(blocks, down)), _Pieces.even(self.panels.count, ceildiv(panels, across), self.together)

  # ***** what is read where it lies *****

  def _by_panel(self, x:UOp) -> tuple[UOp, UOp]:
    panel, slot = self.k.loops(self.panels.count, self.panels.size)
    return simplify(x.substitute({self.m.column: self.panels.overlapping(panel, slot)}, walk=True)), slot

  def runs_along_panels(self, x:UOp) -> bool:
    x, slot = self._by_panel(x)
    return not any(is_strided(access, slot) for access in loads(x))

  def _is_near(self, x:UOp) -> bool:
    return all(stride(access, self.m.depth) * self.slabs.size * self.dtype.itemsize <= NEAR_BYTES for access in loads(x))

  @functools.cached_property
  def packs_right(self) -> bool:
    right = self.m.right
    if self.streams: return False
    return right.op is not Ops.INDEX or not self.runs_along_panels(right) or not self._is_near(self._by_panel(right)[0])

  @functools.cached_property
  def copies_left(self) -> bool: return self.m.left.op is not Ops.INDEX or not self._is_near(self.m.left)

  def cycles(self) -> float:
    """An estimate, of one matrix of the batch."""
    (rows, columns, depth), m = self.m.sizes, self.m
    packing = self.packs_right * columns * _most(self.row_tiles.count) * (IN_VECTORS if self.runs_along_panels(m.right) else ONE_BY_ONE)
    copying = self.copies_left * rows * _most(self.column_tiles.count) * IN_VECTORS
    storing = rows * columns * (2 * IN_VECTORS if self.runs_along_panels(m.store.target) else 4 * ONE_BY_ONE)
    return depth * (self._cycles_of_a_step(self.blocks, self.together) + packing + copying) + storing

class _MatmulTask:
  """For each slab it packs its panels of `right`, and then takes each block of `left` through all of those."""
  def __init__(self, plan:_Blocking):
    self.plan, self.k, self.m = plan, plan.k, plan.m
    self.height, self.width = plan.blocks.size, plan.panels.size
    self.row_tile, self.column_tile = self.k.loops(plan.row_tiles.count, plan.column_tiles.count)
    self.slab, = self.k.loops(plan.slabs.count if isinstance(plan.slabs.count, int) else plan.slabs.count.maximum(1))
    strip_size = _Pieces.even(plan.row_tiles.size, STRIP_BLOCKS if plan.copies_left else plan.row_tiles.size).size
    self.strips = _Pieces(plan.row_tiles.cut_short(self.row_tile), strip_size)
    self.strip, = self.k.loops(self.strips.count)
    self.is_one_slab = _most(plan.slabs.count) == 1
    # the spare step keeps the panels in different cache sets
    self.packed = self._array(plan.column_tiles.size, plan.slabs.size + 1, self.width)
    self.copied = self._array(self.strips.size, plan.slabs.size, MOST_ROWS)
    self.totals = self._array(1 if self.is_one_slab else plan.row_tiles.size, self.height, plan.column_tiles.size, self.width)

  def _array(self, *shape:int) -> UOp: return self.k.scratch((prod(shape),), self.plan.dtype)

  def statement(self) -> For:
    block, = self.k.loops(self.strips.cut_short(self.strip))
    is_last = self.slab >= self.slab.src[0] - 1
    stores = [self._store(block)] if self.is_one_slab else [If(is_last, [self._store(block)])]
    strip = [*self._copy(), For((block,), [self._multiply(block), *stores])]
    slab = [*self._pack(), For((self.strip,), strip)]
    return For((*self.m.store.axes, self.row_tile, self.column_tile), [For((self.slab,), slab)])

  # ***** places. a block counts from the start of its strip, a panel from that of its tile, and a step from that of its slab *****

  def _steps(self) -> UOp: return self.k.loops(self.plan.slabs.cut_short(self.slab), kind=AxisType.SCALAR)[0]
  def _panels(self) -> UOp: return self.k.loops(self.plan.column_tiles.cut_short(self.column_tile))[0]

  def _rows(self, block:UOp, row:UOp) -> dict[UOp, UOp]:
    return {self.m.row: self.plan.blocks.overlapping(self.row_tile * self.plan.row_tiles.size + self.strip * self.strips.size + block, row)}

  def _columns(self, panel:UOp, slot:UOp) -> dict[UOp, UOp]:
    return {self.m.column: self.plan.panels.overlapping(self.column_tile * self.plan.column_tiles.size + panel, slot)}

  def _at(self, x:UOp, step:UOp, places:dict[UOp, UOp]) -> UOp:
    return x.substitute(places | {self.m.depth: self.slab * self.plan.slabs.size + step}, walk=True)

  def _packed(self, panel:UOp, step:UOp, slot:UOp) -> UOp: return self.packed.index((panel * (self.plan.slabs.size + 1) + step) * self.width + slot)

  @functools.cached_property
  def _copies_across(self) -> bool: return not any(is_strided(x, self.m.row) for x in loads(self.m.left)) and self.height > 1

  def _copied(self, block:UOp, row:UOp, step:UOp) -> UOp:
    """With steps that are no power of two apart, clang 14 would compute the address of each row by itself."""
    depth = self.plan.slabs.size
    return self.copied.index(block * depth * MOST_ROWS + (step * MOST_ROWS + row if self._copies_across else row * depth + step))

  def _total(self, block:UOp, row:UOp, panel:UOp, slot:UOp) -> UOp:
    number = 0 if self.is_one_slab else self.strip * self.strips.size + block
    return self.totals.index(((number * self.height + row) * self.plan.column_tiles.size + panel) * self.width + slot)

  # ***** statements *****

  def _pack(self) -> list[Statement]:
    """Reads `right` in the order of its memory. More rows of a transposed one at a time could overflow a cache set."""
    if not self.plan.packs_right: return []
    step, panel = self._steps(), self._panels()
    is_transposed = not self.plan.runs_along_panels(self.m.right)
    part, slot = self.k.loops(self.width // (wide:=min(self.width, VECTOR_FLOATS) if is_transposed else self.width), wide)
    value = self._at(self.m.right, step, self._columns(panel, part * wide + slot))
    axes = (panel, part, step, slot) if is_transposed else (step, panel, part, slot)
    return [in_simd(self.k, Assign(self._packed(panel, step, part * wide + slot), value, axes))]

  def _copy(self) -> list[Statement]:
    if not self.plan.copies_left: return []
    step, (block, row) = self._steps(), self.k.loops(self.strips.cut_short(self.strip), self.height)
    axes = (step, block, row) if self._copies_across else (block, row, step)
    return [in_simd(self.k, Assign(self._copied(block, row, step), self._at(self.m.left, step, self._rows(block, row)), axes))]

  def _multiply(self, block:UOp) -> Statement:
    plan, step = self.plan, self._steps()
    group, = self.k.loops(ssimplify(plan.column_tiles.cut_short(self.column_tile) // plan.together))
    row, member, slot = cells = self.k.loops(self.height, plan.together, self.width)
    panel = group * plan.together + member
    left = self._copied(block, row, step) if plan.copies_left else self._at(self.m.left, step, self._rows(block, row))
    right = self._packed(panel, step, slot) if plan.packs_right else self._at(self.m.right, step, self._columns(panel, slot))
    part = self._array(self.height, plan.together, self.width).index((row * plan.together + member) * self.width + slot)
    total, zero = self._total(block, row, panel, slot), UOp.const(0, plan.dtype)
    def each(target:UOp, value:UOp) -> Assign: return in_simd(self.k, Assign(target, value, cells))
    so_far = part if self.is_one_slab else part + (self.slab < 1).where(zero, total)
    return For((group,), [each(part, zero), For((step,), [each(part, part + left * right)]), each(total, so_far)])

  def _store(self, block:UOp) -> Statement:
    panel, (row, slot) = self._panels(), self.k.loops(self.height, self.width)
    places = self._rows(block, row) | self._columns(panel, slot) | {self.m.total: self._total(block, row, panel, slot)}
    is_transposed = is_strided(self.m.store.target, self.m.column) and not is_strided(self.m.store.target, self.m.row) and self.height > 1
    return in_simd(self.k, self.m.store.substitute(places)._replace(axes=(panel, slot, row) if is_transposed else (row, panel, slot)))
