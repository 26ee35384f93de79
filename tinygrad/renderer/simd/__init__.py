# A SIMD loop is written with vector types. Whether a compiler would vectorize it by itself, and how well, depends on its version.
# Such a loop is innermost, and none of its iterations reads what another writes. A slot is one iteration within a vector.
from abc import ABC, abstractmethod
from typing import Iterable
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.uop.ops import AxisType, Ops, UOp, exec_alu

WIDTHS = (16, 8, 4, 2, 1)  # from the floats of a cache line down. a narrower machine takes those in two or four registers

def is_simd(u:UOp) -> bool: return u.op is Ops.RANGE and u.arg[-1] is AxisType.SIMD

def with_simd_loops(uops:list[UOp]) -> list[UOp]:
  """Makes each SIMD loop one LINEAR, of its RANGE and its body."""
  result: list[UOp] = []
  start = None
  for u in uops:
    if u.op is Ops.END and start is not None:
      result[start:] = _as_linear(result[start:])
      start = None
      continue
    if u.op is Ops.RANGE: start = len(result) if is_simd(u) and u.src[0].vmin == u.src[0].vmax else None
    result.append(u)
  return result

def _as_linear(loop:list[UOp]) -> list[UOp]:
  # the NOOPs count as two uses of what the loop reads from outside, which gives it a name. a value with one use is written out there
  return [*[UOp(Ops.NOOP, src=tuple(s for u in loop for s in u.src))] * 2, UOp(Ops.LINEAR, src=tuple(loop))]

def pieces(count:int) -> Iterable[tuple[int, range]]:
  """A width, and the first iteration of each vector of that width."""
  start = 0
  for width in WIDTHS:
    if firsts := range(start, count - width + 1, width): yield width, firsts
    start += len(firsts) * width

class Piece(ABC):
  """
  Writes the iterations of a loop that run at one width. `r` has the text of each scalar.
  A value is the same in all slots, or an index that is its first slot plus constant offsets, or a vector. Only the last is no scalar.
  """
  def __init__(self, r:dict, width:int):
    self.r, self.width, self.lines = r, width, list[str]()
    self.vectors: dict[UOp, str] = {}
    self.offsets: dict[UOp, tuple[int, ...]] = {}
    self.firsts: dict[UOp, int] = {}  # the first slot of an index, where that is a constant
    self.registers: dict[UOp, UOp] = {}  # the value of each register of one element
    self.gate: UOp|None = None        # of the stores

  @abstractmethod
  def literal(self, u:UOp, value:int) -> str: ...
  @abstractmethod
  def scalar(self, u:UOp) -> str: ...
  @abstractmethod
  def vector(self, u:UOp) -> str:
    """Any value, as a vector with a name."""
  @abstractmethod
  def compute(self, u:UOp) -> str: ...
  @abstractmethod
  def load(self, address:UOp, otherwise:UOp|None=None, gate:UOp|None=None) -> str: ...
  @abstractmethod
  def store(self, address:UOp, value:UOp) -> None: ...

  def start(self, counter:UOp, name:str, firsts:range) -> None:
    self.r[counter], self.offsets[counter] = name, tuple(range(self.width))
    if len(firsts) == 1: self._constant(counter, [firsts[0] + slot for slot in range(self.width)])

  def varies(self, u:UOp) -> bool: return u in self.vectors or u in self.offsets

  def add(self, u:UOp) -> None:
    if u.op in (Ops.NOOP, Ops.GROUP, Ops.CONST): return
    if u.op is Ops.AFTER: self.r[u] = self.r[u.src[0]]
    elif u.op is Ops.INDEX: self.r[u] = None if u.src[1] in self.vectors else self.scalar(u)
    elif u.op in (Ops.IF, Ops.ENDIF): self.gate = u.src[0] if u.op is Ops.IF else None
    elif u.op is Ops.STORE: self._store_or_hold(*u.src)
    elif u.op is Ops.LOAD and (value:=self.registers.get(u.src[0].buf_uop)) is not None:
      self.vectors[u] = self.vector(value) if len(u.src) == 1 else self.compute(UOp(Ops.WHERE, src=(u.src[2], value, u.src[1])))
    elif u.op is Ops.LOAD and any(map(self.varies, (u.src[0].src[1], *u.src[1:]))): self.vectors[u] = self.load(*u.src)
    elif not any(map(self.varies, u.src)): self.r[u] = self.scalar(u)
    elif not self._add_index(u): self.vectors[u] = self.compute(u)

  def _store_or_hold(self, address:UOp, value:UOp) -> None:
    array = address.src[0]
    if array.addrspace is not AddrSpace.REG or array.max_numel() > 1 or not self.varies(value): return self.store(address, value)
    self.vectors[value], self.registers[array.buf_uop] = self.vector(value), value
    self.offsets.pop(value, None)

  # ***** indices *****

  def _first(self, u:UOp) -> int|None: return u.src[0].val if u.op is Ops.CAST and u.src[0].op is Ops.CONST else self.firsts.get(u)

  def _offsets(self, u:UOp) -> tuple[int, ...]: return self.offsets.get(u, (0,) * self.width)

  def _constant(self, u:UOp, slots:list[int]) -> None:
    self.r[u] = self.literal(u, slots[0])
    self.firsts[u], self.offsets[u] = slots[0], tuple(value - slots[0] for value in slots)

  def _add_index(self, u:UOp) -> bool:
    """Adds `u` as an index, and returns False if it is none."""
    if not all(x.dtype in (dtypes.int32, dtypes.int64) and x not in self.vectors for x in (u, *u.src)): return False
    firsts, slots = [self._first(s) for s in u.src], list(zip(*map(self._offsets, u.src)))
    if u.op is Ops.BITCAST or (u.op in (Ops.SHL, Ops.SHR) and self.varies(u.src[1])): return False
    if None not in firsts:
      operands = [[first + offset for first,offset in zip(firsts, slot)] for slot in slots]
      self._constant(u, [x[0] if u.op is Ops.CAST else exec_alu(u.op, u.dtype, x) for x in operands])
      return True
    if u.op in (Ops.ADD, Ops.SUB, Ops.NEG): self.offsets[u] = tuple(exec_alu(u.op, u.dtype, slot) for slot in slots)
    elif u.op is Ops.CAST: self.offsets[u] = self.offsets[u.src[0]]
    elif u.op in (Ops.MUL, Ops.SHL) and firsts[1] is not None and not self.varies(u.src[1]):
      self.offsets[u] = tuple(exec_alu(u.op, u.dtype, (offset, firsts[1])) for offset,_ in slots)
    else: return False
    self.r[u] = self.scalar(u)
    return True

  # ***** memory *****

  def reach(self, address:UOp) -> tuple[int, int]|None:
    """The lowest and the highest offset of one or two vectors that hold every slot, and no element beyond the array."""
    if (index:=address.src[1]) not in self.offsets: return None
    low, high = min(self.offsets[index]), max(self.offsets[index])
    # the even and the odd elements come from the same two vectors
    if self.width > 1 and high - low + 2 == 2 * self.width and 0 <= index.vmin:
      if index.vmax - (odd:=int(index.vmin) % 2) + 1 < address.src[0].max_numel(): return low - odd, high - odd + 1
    if high - low + 1 >= self.width: return (low, high) if high - low < 2 * self.width else None
    # fewer elements than a vector are read with their neighbours, if it is known where the array ends
    if index not in self.firsts or (size:=address.src[0].max_numel()) < self.width: return None
    low = min(low, size - self.width - self.firsts[index])
    return low, low + self.width - 1

  def places(self, address:UOp, low:int, high:int) -> list[int]|None:
    """Of each slot, in the vector that starts at `low` and then the one that ends at `high`. None if the first is the value."""
    offsets, second = self.offsets[address.src[1]], high - self.width + 1
    if offsets == tuple(range(low, high + 1)): return None
    return [offset - low if offset < low + self.width else offset - second + self.width for offset in offsets]

  def store_order(self, address:UOp) -> tuple[int, list[int]]|None:
    """The lowest offset and the slot for each element from there on, if the store fills one whole vector."""
    offsets = self.offsets.get(address.src[1], ())
    if self.gate is not None and self.varies(self.gate): return None
    if sorted(offsets) != list(range(low:=min(offsets, default=0), low + self.width)): return None
    return low, [offsets.index(low + i) for i in range(self.width)]
