# Writes SIMD loops with clang's vector types.
import collections
from typing import Any, Iterable, Sequence
from tinygrad.dtype import AddrSpace, DType, dtypes
from tinygrad.helpers import dedup
from tinygrad.renderer.bf16_registers import opaque_bits
from tinygrad.renderer.simd import WIDTHS, Piece, pieces
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp

MASK = dtypes.int32  # a vector of bools holds 0 or -1 in each slot
SIGNED = {dtype.itemsize: dtype for dtype in dtypes.sints}

def render_counter(ren:Any, counter:UOp) -> str|None:
  """A counter of 32 bits would have to be widened for its addresses, which takes clang long in a kernel of many loops."""
  if counter.arg[-1] not in (AxisType.LOOP, AxisType.SCALAR) or counter.dtype != dtypes.int32: return None
  pragma, name = "#pragma clang loop vectorize(disable)\n" * (counter.arg[-1] is AxisType.SCALAR), ren[counter]
  return f"{pragma}for (long {name}_ = 0; {name}_ < {ren[counter.src[0]]}; {name}_++) {{ {ren.render_type(counter)} {name} = {name}_;"

def render_address(ren:Any, array:UOp, index:UOp) -> str|None:
  """In a SCALAR loop the terms are added to the pointer one by one. clang 14 would widen their sum anew for each access."""
  if index.op is not Ops.ADD or array.addrspace is AddrSpace.ALU or not any(r.arg[-1] is AxisType.SCALAR for r in index.ranges): return None
  terms = list(index.split_uop(Ops.ADD))
  # no pointer on the way may leave the array, and a register may have changed since the sum read it
  if any(term.vmin < 0 for term in terms) or index.op_in_backward_slice_with_self(Ops.LOAD): return None
  return f"({'+'.join(ren[x] for x in (array, *terms))})"

def render_simd_loop(ren:Any, loop:UOp) -> str:
  counter, *body = loop.src
  return "\n".join(_ClangPiece(ren, width).render(counter, firsts, body) for width,firsts in pieces(int(counter.vmax) + 1))

def simd_prelude(ren:Any, uops:list[UOp]) -> str:
  loops = [u.src for u in uops if u.op is Ops.LINEAR]
  types = dedup((dtype, width) for loop in loops for width,_ in pieces(int(loop[0].vmax) + 1) for dtype in _dtypes_in(loop))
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

class _ClangPiece(Piece):
  def __init__(self, ren:Any, width:int):
    super().__init__(ren.r, width)
    self.ren = ren

  def render(self, counter:UOp, firsts:range, body:list[UOp]) -> str:
    self.start(counter, name:="first", firsts)
    uses = collections.Counter(s for u in body for s in u.src)
    for u in body:
      self.add(u)
      # a multiply only fuses with an add in the same expression
      if u in self.vectors and (uses[u] > 1 or u.op not in GroupOp.ALU): self.vectors[u] = self._named(u.dtype, self.vectors[u])
    header = "" if len(firsts) == 1 else f"for (int {name} = {firsts.start}; {name} < {firsts.stop}; {name} += {self.width}) "
    return "\n  ".join([header + "{", *self.lines]) + "\n}"

  # ***** values *****

  def literal(self, u:UOp, value:int) -> str: return f"({value}{'l' * (u.dtype == dtypes.int64)})"

  def _type(self, dtype:DType) -> str: return _type_name(_in_register(dtype), self.width)

  def _declared(self, c_type:str, value:str) -> str:
    if value.isidentifier(): return value
    self.lines.append(f"{c_type} v{len(self.lines)} = {value};")
    return f"v{len(self.lines) - 1}"

  def _named(self, dtype:DType, vector:str) -> str: return self._declared(self._type(dtype), vector)

  def scalar(self, u:UOp) -> str:
    value = self.ren.string_rewrite.rewrite(u, self.ren)
    return value if u.op is Ops.INDEX else self._declared(self.ren.render_type(u), value)

  def vector(self, u:UOp) -> str: return self._named(u.dtype, self._vector(u))

  def _of_slots(self, dtype:DType, slots:Iterable[object]) -> str: return f"({self._type(dtype)}){{{','.join(map(str, slots))}}}"

  def _vector(self, u:UOp) -> str:
    if u in self.vectors: return self.vectors[u]
    repeated = f"({self._type(u.dtype)})({'-(int)' if u.dtype == dtypes.bool else ''}({_bits(self.ren[u], u.dtype)}))"
    return f"({repeated}+{self._of_slots(u.dtype, self.offsets[u])})" if u in self.offsets else f"({repeated})"

  def _slots(self, u:UOp) -> list[str]:
    if u in self.offsets: return [f"({self.ren[u]}+{offset})" for offset in self.offsets[u]]
    if u not in self.vectors: return [self.ren[u]] * self.width
    self.vectors[u] = self._named(u.dtype, self.vectors[u])
    return [f"{self.vectors[u]}[{slot}]" for slot in range(self.width)]

  def _converted(self, vector:str, old:DType, new:DType) -> str:
    return vector if old == new else f"__builtin_convertvector({vector}, {self._type(new)})"

  # ***** arithmetic *****

  def compute(self, u:UOp) -> str:
    x = u.src[0]
    if u.op is Ops.WHERE: return self._select(x, u.dtype, *map(self._vector, u.src[1:]))
    if u.op is Ops.CAST: return self._converted(self._number(x), _in_register(x.dtype), u.dtype)
    if u.op is Ops.BITCAST:
      return self._from_memory(f"__builtin_bit_cast({self._type(_in_memory(u.dtype))}, {self._to_memory(x)})", u.dtype)
    if u.op in (Ops.SQRT, Ops.TRUNC): return self._of_slots(u.dtype, [self.ren.code_for_op[u.op](slot, u.dtype) for slot in self._slots(x)])
    # false < true holds of numbers, and not of masks
    operands = map(self._number if u.op is Ops.CMPLT else self._vector, u.src)
    wide = _promoted(x.dtype)
    result = self.ren.code_for_op[u.op](*[self._converted(v, _in_register(s.dtype), wide) for v,s in zip(operands, u.src)], wide)
    return self._converted(f"({result})", SIGNED[wide.itemsize] if u.op in GroupOp.Comparison else wide, _in_register(u.dtype))

  def _number(self, u:UOp) -> str: return f"(-{self._vector(u)})" if u.dtype == dtypes.bool else self._vector(u)

  def _select(self, condition:UOp, dtype:DType, then:str, otherwise:str) -> str:
    then, otherwise = self._named(dtype, then), self._named(dtype, otherwise)
    if not self.varies(condition): return f"({self.ren[condition]}?{then}:{otherwise})"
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

  def _elements(self, address:UOp) -> list[str]: return [f"{self.ren[address.src[0]]}[{i}]" for i in self._slots(address.src[1])]

  def _gathered(self, address:UOp) -> list[str]: return [_bits(element, address.dtype) for element in self._elements(address)]

  def _shuffled(self, address:UOp, low:int, high:int) -> str:
    if (places:=self.places(address, low, high)) is None: return self._window(address, low)
    return f"__builtin_shufflevector({self._window(address, low)}, {self._window(address, high - self.width + 1)}, {','.join(map(str, places))})"

  def load(self, address:UOp, otherwise:UOp|None=None, gate:UOp|None=None) -> str:
    dtype, reach = address.dtype, self.reach(address)
    if gate is None or not self.varies(gate):
      stored = self._shuffled(address, *reach) if reach else self._of_slots(_in_memory(dtype), self._gathered(address))
      loaded = self._from_memory(stored, dtype)
      return loaded if gate is None or otherwise is None else f"({self.ren[gate]}?{loaded}:{self._vector(otherwise)})"
    assert otherwise is not None
    return self._select(gate, dtype, self._from_memory(self._masked(address, gate, reach), dtype), self._vector(otherwise))

  def _masked(self, address:UOp, gate:UOp, reach:tuple[int, int]|None) -> str:
    """What is in the array can be read whatever the gate says. Only at its ends do the slots have to go one by one."""
    (array, index), dtype = address.src, _in_memory(address.dtype)
    slots = [f"{g}?{element}:0" for g,element in zip(self._slots(gate), self._gathered(address))]
    one_by_one = self._of_slots(dtype, map(opaque_bits, slots) if address.dtype == dtypes.bfloat16 else slots)
    if not self.varies(index): whole, reach = f"({self._type(dtype)})({self._gathered(address)[0]})", (0, 0)
    elif reach: whole = self._shuffled(address, *reach)
    else: return one_by_one
    is_inside = f"{self.ren[index]}>={-reach[0]} && {self.ren[index]}<{array.max_numel() - reach[1]}"
    return f"(__builtin_expect({is_inside}, 1)?{whole}:{one_by_one})"

  def _scatter(self, address:UOp, vector:str) -> None:
    guards = [f"if ({g}) " for g in self._slots(self.gate)] if self.gate is not None else [""] * self.width
    slots = [f"{vector}[{slot}]" for slot in range(self.width)]
    if address.dtype == dtypes.bfloat16: slots = [f"__builtin_bit_cast(__bf16, (unsigned short){slot})" for slot in slots]
    self.lines += [f"{g}{element} = {slot};" for g,element,slot in zip(guards, self._elements(address), slots)]

  def store(self, address:UOp, value:UOp) -> None:
    (array, index), is_masked = address.src, self.gate is not None and self.varies(self.gate)
    guard = "" if self.gate is None or is_masked else f"if ({self.ren[self.gate]}) "
    if not is_masked and not self.varies(index) and not self.varies(value):
      return self.lines.append(f"{guard}{self.ren[array]}[{self.ren[index]}] = {self.ren[value]};")
    vector = self._named(_in_memory(value.dtype), self._to_memory(value))
    if (whole:=self.store_order(address)) is None: return self._scatter(address, vector)
    low, order = whole
    if order != sorted(order): vector = f"__builtin_shufflevector({vector}, {vector}, {','.join(map(str, order))})"
    self.lines.append(f"{guard}{self._window(address, low)} = {vector};")
