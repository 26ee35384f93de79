# Writes a SIMD loop with clang's vector types. Whether clang would vectorize it by itself, and how well, depends on its version.
# Such a loop is innermost, and none of its iterations reads what another writes. A lane is one iteration within a vector.
import collections
from typing import Any, Iterable, Sequence
from tinygrad.dtype import AddrSpace, DType, dtypes
from tinygrad.helpers import dedup
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp, exec_alu

WIDTHS = (16, 8, 4, 2, 1)  # from the floats of a cache line down. a narrower machine takes those in two or four registers
MASK = dtypes.int32        # a vector of bools holds 0 or -1 in each lane
SIGNED = {dtype.itemsize: dtype for dtype in dtypes.sints}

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

def _pieces(count:int) -> Iterable[tuple[int, range]]:
  """A width, and the first iteration of each vector of that width."""
  start = 0
  for width in WIDTHS:
    if firsts := range(start, count - width + 1, width): yield width, firsts
    start += len(firsts) * width

def render_simd_loop(ren:Any, loop:UOp) -> str:
  counter, *body = loop.src
  return "\n".join(_Piece(ren, width).render(counter, firsts, body) for width,firsts in _pieces(int(counter.vmax) + 1))

def simd_prelude(ren:Any, uops:list[UOp]) -> str:
  loops = [u.src for u in uops if u.op is Ops.LINEAR]
  types = dedup((dtype, width) for loop in loops for width,_ in _pieces(int(loop[0].vmax) + 1) for dtype in _dtypes_in(loop))
  typedefs = [f"typedef {ren.render_dtype(dtype)} {_type_name(dtype, width)} __attribute__((aligned(1),ext_vector_type({width})));"
              for dtype,width in types]
  # without the attribute, clang keeps to half of an AVX-512 register
  return "\n".join(["", *typedefs, f"__attribute__((min_vector_width({32 * WIDTHS[0]})))"]) if loops else ""

def simd_alignment(buffer:UOp) -> str: return f"_Alignas({4 * WIDTHS[0]}) " if buffer.max_numel() >= WIDTHS[0] else ""

def _dtypes_in(loop:Sequence[UOp]) -> list[DType]:
  used = dedup(x.dtype for u in loop for x in (u, *u.src) if x.dtype != dtypes.void and x.dtype not in dtypes.weaks)
  return [MASK, *[form for dtype in used for form in (_in_memory(dtype), _promoted(dtype), SIGNED[_promoted(dtype).itemsize])]]

def _type_name(dtype:DType, width:int) -> str:
  return f"{'f' if dtypes.is_float(dtype) else 'u' if dtypes.is_unsigned(dtype) else 'i'}{dtype.bitsize}x{width}"

# by now a bfloat16 is only moved, so its bits will do
def _in_memory(dtype:DType) -> DType: return {dtypes.bool: dtypes.int8, dtypes.bfloat16: dtypes.uint16}.get(dtype, dtype)
def _in_register(dtype:DType) -> DType: return MASK if dtype == dtypes.bool else _in_memory(dtype)

def _bits(scalar:str, dtype:DType) -> str: return f"__builtin_bit_cast(unsigned short, {scalar})" if dtype == dtypes.bfloat16 else scalar

def _promoted(dtype:DType) -> DType:
  """What C would compute a scalar in."""
  return dtype if dtype.itemsize >= 4 else dtypes.float32 if dtype == dtypes.half else dtypes.int32

class _Piece:
  """
  Writes the iterations of a loop that run at one width.
  A value is the same in all lanes, or an index that is its first lane plus constant offsets, or a vector. Only the last is no scalar.
  """
  def __init__(self, ren:Any, width:int):
    self.ren, self.width, self.lines = ren, width, list[str]()
    self.vectors: dict[UOp, str] = {}
    self.offsets: dict[UOp, tuple[int, ...]] = {}
    self.firsts: dict[UOp, int] = {}   # the first lane of an index, where that is a constant
    self.pinned: dict[UOp, UOp] = {}   # what a register of one element holds
    self.gate: UOp|None = None         # of the stores

  def render(self, counter:UOp, firsts:range, body:list[UOp]) -> str:
    name = self.ren.r[counter] = "first"
    self.offsets[counter] = tuple(range(self.width))
    if len(firsts) == 1: self._constant(counter, [firsts[0] + lane for lane in range(self.width)])
    uses = collections.Counter(s for u in body for s in u.src)
    for u in body:
      self._add(u)
      # a multiply only fuses with an add in the same expression
      if u in self.vectors and (uses[u] > 1 or u.op not in GroupOp.ALU): self.vectors[u] = self._named(u.dtype, self.vectors[u])
    header = "" if len(firsts) == 1 else f"for (int {name} = {firsts.start}; {name} < {firsts.stop}; {name} += {self.width}) "
    return "\n  ".join([header + "{", *self.lines]) + "\n}"

  def _add(self, u:UOp) -> None:
    if u.op in (Ops.NOOP, Ops.GROUP, Ops.CONST): return
    if u.op is Ops.AFTER: self.ren.r[u] = self.ren[u.src[0]]
    elif u.op is Ops.INDEX: self.ren.r[u] = None if u.src[1] in self.vectors else self.ren.string_rewrite.rewrite(u, self.ren)
    elif u.op in (Ops.IF, Ops.ENDIF): self.gate = u.src[0] if u.op is Ops.IF else None
    elif u.op is Ops.STORE: self._store(*u.src)
    elif u.op is Ops.LOAD and u.src[0].buf_uop in self.pinned: self._load_pinned(u)
    elif u.op is Ops.LOAD and any(map(self._varies, (u.src[0].src[1], *u.src[1:]))): self.vectors[u] = self._load(*u.src)
    elif not any(map(self._varies, u.src)): self._scalar(u)
    elif not self._add_index(u): self.vectors[u] = self._compute(u)

  # ***** values *****

  def _varies(self, u:UOp) -> bool: return u in self.vectors or u in self.offsets

  def _type(self, dtype:DType) -> str: return _type_name(_in_register(dtype), self.width)

  def _declared(self, c_type:str, value:str) -> str:
    if value.isidentifier(): return value
    self.lines.append(f"{c_type} v{len(self.lines)} = {value};")
    return f"v{len(self.lines) - 1}"

  def _named(self, dtype:DType, vector:str) -> str: return self._declared(self._type(dtype), vector)

  def _scalar(self, u:UOp) -> None: self.ren.r[u] = self._declared(self.ren.render_type(u), self.ren.string_rewrite.rewrite(u, self.ren))

  def _of_lanes(self, dtype:DType, lanes:Iterable[object]) -> str: return f"({self._type(dtype)}){{{','.join(map(str, lanes))}}}"

  def _vector(self, u:UOp) -> str:
    if u in self.vectors: return self.vectors[u]
    repeated = f"({self._type(u.dtype)})({'-(int)' if u.dtype == dtypes.bool else ''}({_bits(self.ren[u], u.dtype)}))"
    return f"({repeated}+{self._of_lanes(u.dtype, self.offsets[u])})" if u in self.offsets else f"({repeated})"

  def _lanes(self, u:UOp) -> list[str]:
    if u in self.offsets: return [f"({self.ren[u]}+{offset})" for offset in self.offsets[u]]
    if u not in self.vectors: return [self.ren[u]] * self.width
    self.vectors[u] = self._named(u.dtype, self.vectors[u])
    return [f"{self.vectors[u]}[{lane}]" for lane in range(self.width)]

  def _converted(self, vector:str, old:DType, new:DType) -> str:
    return vector if old == new else f"__builtin_convertvector({vector}, {self._type(new)})"

  # ***** indices *****

  def _first(self, u:UOp) -> int|None: return u.src[0].val if u.op is Ops.CAST and u.src[0].op is Ops.CONST else self.firsts.get(u)

  def _offsets(self, u:UOp) -> tuple[int, ...]: return self.offsets.get(u, (0,) * self.width)

  def _constant(self, u:UOp, lanes:list[int]) -> None:
    self.ren.r[u] = f"({lanes[0]}{'l' * (u.dtype == dtypes.int64)})"
    self.firsts[u], self.offsets[u] = lanes[0], tuple(value - lanes[0] for value in lanes)

  def _add_index(self, u:UOp) -> bool:
    """Adds `u` as an index, and returns False if it is none."""
    if not all(x.dtype in (dtypes.int32, dtypes.int64) and x not in self.vectors for x in (u, *u.src)): return False
    firsts, lanes = [self._first(s) for s in u.src], list(zip(*map(self._offsets, u.src)))
    if u.op is Ops.BITCAST or (u.op in (Ops.SHL, Ops.SHR) and self._varies(u.src[1])): return False
    if None not in firsts:
      operands = [[first + offset for first,offset in zip(firsts, lane)] for lane in lanes]
      self._constant(u, [x[0] if u.op is Ops.CAST else exec_alu(u.op, u.dtype, x) for x in operands])
      return True
    if u.op in (Ops.ADD, Ops.SUB, Ops.NEG): self.offsets[u] = tuple(exec_alu(u.op, u.dtype, lane) for lane in lanes)
    elif u.op is Ops.CAST: self.offsets[u] = self.offsets[u.src[0]]
    elif u.op in (Ops.MUL, Ops.SHL) and firsts[1] is not None and not self._varies(u.src[1]):
      self.offsets[u] = tuple(exec_alu(u.op, u.dtype, (offset, firsts[1])) for offset,_ in lanes)
    else: return False
    self._scalar(u)
    return True

  # ***** arithmetic *****

  def _compute(self, u:UOp) -> str:
    x = u.src[0]
    if u.op is Ops.WHERE: return self._select(x, u.dtype, *map(self._vector, u.src[1:]))
    if u.op is Ops.CAST: return self._converted(self._number(x), _in_register(x.dtype), u.dtype)
    if u.op is Ops.BITCAST:
      return self._from_memory(f"__builtin_bit_cast({self._type(_in_memory(u.dtype))}, {self._to_memory(x)})", u.dtype)
    if u.op in (Ops.SQRT, Ops.TRUNC): return self._of_lanes(u.dtype, [self.ren.code_for_op[u.op](lane, u.dtype) for lane in self._lanes(x)])
    # false < true holds of numbers, and not of masks
    operands = map(self._number if u.op is Ops.CMPLT else self._vector, u.src)
    wide = _promoted(x.dtype)
    result = self.ren.code_for_op[u.op](*[self._converted(v, _in_register(s.dtype), wide) for v,s in zip(operands, u.src)], wide)
    return self._converted(f"({result})", SIGNED[wide.itemsize] if u.op in GroupOp.Comparison else wide, _in_register(u.dtype))

  def _number(self, u:UOp) -> str: return f"(-{self._vector(u)})" if u.dtype == dtypes.bool else self._vector(u)

  def _select(self, condition:UOp, dtype:DType, then:str, otherwise:str) -> str:
    then, otherwise = self._named(dtype, then), self._named(dtype, otherwise)
    if not self._varies(condition): return f"({self.ren[condition]}?{then}:{otherwise})"
    narrow, wide = _in_register(dtype), _promoted(dtype)
    mask = self._converted(self._vector(condition), MASK, SIGNED[wide.itemsize])
    return self._converted(f"({mask}?{self._converted(then, narrow, wide)}:{self._converted(otherwise, narrow, wide)})", wide, narrow)

  # ***** memory *****

  def _to_memory(self, u:UOp) -> str: return self._converted(self._number(u), _in_register(u.dtype), _in_memory(u.dtype))

  def _from_memory(self, vector:str, dtype:DType) -> str:
    return f"({self._converted(vector, dtypes.int8, MASK)}!=0)" if dtype == dtypes.bool else vector

  def _window(self, address:UOp, offset:int) -> str:
    array, index = address.src
    return f"(*({self._type(_in_memory(address.dtype))}*)({self.ren[array]}+({self.ren[index]}+{offset})))"

  def _elements(self, address:UOp) -> list[str]: return [f"{self.ren[address.src[0]]}[{i}]" for i in self._lanes(address.src[1])]

  def _gathered(self, address:UOp) -> list[str]: return [_bits(element, address.dtype) for element in self._elements(address)]

  def _reach(self, address:UOp) -> tuple[int, int]|None:
    """The lowest and the highest offset of one or two vectors that hold every lane, and no element beyond the array."""
    if (index:=address.src[1]) not in self.offsets: return None
    low, high = min(self.offsets[index]), max(self.offsets[index])
    if high - low + 1 >= self.width: return (low, high) if high - low < 2 * self.width else None
    if index not in self.firsts or (size:=address.src[0].max_numel()) < self.width: return None
    low = min(low, size - self.width - self.firsts[index])
    return low, low + self.width - 1

  def _shuffled(self, address:UOp, low:int, high:int) -> str:
    offsets, second = self.offsets[address.src[1]], high - self.width + 1
    if offsets == tuple(range(low, high + 1)): return self._window(address, low)
    places = [offset - low if offset < low + self.width else offset - second + self.width for offset in offsets]
    return f"__builtin_shufflevector({self._window(address, low)}, {self._window(address, second)}, {','.join(map(str, places))})"

  def _load(self, address:UOp, otherwise:UOp|None=None, gate:UOp|None=None) -> str:
    dtype, reach = address.dtype, self._reach(address)
    if gate is None or not self._varies(gate):
      stored = self._shuffled(address, *reach) if reach else self._of_lanes(_in_memory(dtype), self._gathered(address))
      loaded = self._from_memory(stored, dtype)
      return loaded if gate is None or otherwise is None else f"({self.ren[gate]}?{loaded}:{self._vector(otherwise)})"
    assert otherwise is not None
    return self._select(gate, dtype, self._from_memory(self._masked(address, gate, reach), dtype), self._vector(otherwise))

  def _masked(self, address:UOp, gate:UOp, reach:tuple[int, int]|None) -> str:
    """What is in the array can be read whatever the gate says. Only at its ends do the lanes have to go one by one."""
    (array, index), dtype = address.src, _in_memory(address.dtype)
    one_by_one = self._of_lanes(dtype, [f"{g}?{element}:0" for g,element in zip(self._lanes(gate), self._gathered(address))])
    if not self._varies(index): whole, reach = f"({self._type(dtype)})({self._gathered(address)[0]})", (0, 0)
    elif reach: whole = self._shuffled(address, *reach)
    else: return one_by_one
    is_inside = f"{self.ren[index]}>={-reach[0]} && {self.ren[index]}<{array.max_numel() - reach[1]}"
    return f"(__builtin_expect({is_inside}, 1)?{whole}:{one_by_one})"

  def _pin(self, register:UOp, value:UOp) -> None:
    self.vectors[value], self.pinned[register.buf_uop] = self._named(value.dtype, self._vector(value)), value
    self.offsets.pop(value, None)

  def _load_pinned(self, load:UOp) -> None:
    held = self.pinned[load.src[0].buf_uop]
    self.vectors[load] = self._vector(held) if len(load.src) == 1 else self._select(load.src[2], load.dtype, *map(self._vector, (held, load.src[1])))

  def _scatter(self, address:UOp, vector:str) -> None:
    guards = [f"if ({g}) " for g in self._lanes(self.gate)] if self.gate is not None else [""] * self.width
    lanes = [f"{vector}[{lane}]" for lane in range(self.width)]
    if address.dtype == dtypes.bfloat16: lanes = [f"__builtin_bit_cast(__bf16, (unsigned short){lane})" for lane in lanes]
    self.lines += [f"{g}{element} = {lane};" for g,element,lane in zip(guards, self._elements(address), lanes)]

  def _store(self, address:UOp, value:UOp) -> None:
    array, index = address.src
    if array.addrspace is AddrSpace.REG and array.max_numel() == 1 and self._varies(value): return self._pin(array, value)
    offsets, is_masked = self.offsets.get(index, ()), self.gate is not None and self._varies(self.gate)
    guard = "" if self.gate is None or is_masked else f"if ({self.ren[self.gate]}) "
    if not is_masked and not self._varies(index) and not self._varies(value):
      return self.lines.append(f"{guard}{self.ren[array]}[{self.ren[index]}] = {self.ren[value]};")
    vector = self._named(_in_memory(value.dtype), self._to_memory(value))
    if is_masked or sorted(offsets) != list(range(low:=min(offsets, default=0), low + self.width)): return self._scatter(address, vector)
    if low: vector = f"__builtin_shufflevector({vector}, {vector}, {','.join(str(offsets.index(low + i)) for i in range(self.width))})"
    self.lines.append(f"{guard}{self._window(address, low)} = {vector};")
