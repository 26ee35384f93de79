# Writes SIMD loops with LLVM's vector types.
from typing import Iterable
from tinygrad.dtype import DType, dtypes
from tinygrad.renderer.llvmir import base_rewrite, lcast, lconst, ldt, lop
from tinygrad.renderer.simd import Piece, pieces
from tinygrad.uop.ops import Ops, UOp

def render_simd_loop(r:dict, loop:UOp) -> str:
  counter, *body = loop.src
  return "\n".join(_LLVMPiece(r, width, f"{r[loop]}.{width}").render(counter, firsts, body) for width,firsts in pieces(int(counter.vmax) + 1))

# by now a bfloat16 is only moved, so its bits will do
def _in_register(dtype:DType) -> str: return "i16" if dtype == dtypes.bfloat16 else ldt(dtype)
def _in_memory(dtype:DType) -> str: return "i8" if dtype == dtypes.bool else _in_register(dtype)

class _LLVMPiece(Piece):
  def __init__(self, r:dict, width:int, name:str):
    super().__init__(r, width)
    self.name = name

  def render(self, counter:UOp, firsts:range, body:list[UOp]) -> str:
    self.start(counter, name:=self.name, firsts)
    for u in body: self.add(u)
    label, index = name[1:], ldt(counter.dtype)
    return "\n".join([f"  br label {name}.start\n{label}.start:\n  br label {name}.body\n{label}.body:",
                      f"  {name} = phi {index} [{firsts.start}, {name}.start], [{name}.next, {name}.end]", *self.lines,
                      f"  br label {name}.end\n{label}.end:\n  {name}.next = add {index} {name}, {self.width}",
                      f"  {name}.more = icmp slt {index} {name}.next, {firsts.stop}",
                      f"  br i1 {name}.more, label {name}.body, label {name}.done\n{label}.done:"])

  # ***** values *****

  def _new(self, instruction:str) -> str:
    self.lines.append(f"  {self.name}.{len(self.lines)} = {instruction}")
    return f"{self.name}.{len(self.lines) - 1}"

  def _type(self, element:str) -> str: return f"<{self.width} x {element}>"

  def _typed(self, u:UOp) -> str: return f"{self._type(_in_register(u.dtype))} {self.vector(u)}"

  def _shuffled(self, element:str, first:str, second:str, places:Iterable[int]) -> str:
    vector, mask = self._type(element), ", ".join(f"i32 {place}" for place in places)
    return self._new(f"shufflevector {vector} {first}, {vector} {second}, {self._type('i32')} <{mask}>")

  def _of_slots(self, element:str, slots:Iterable[str]) -> str:
    vector = "poison"
    for i,slot in enumerate(slots): vector = self._new(f"insertelement {self._type(element)} {vector}, {element} {slot}, i32 {i}")
    return vector

  def _slots(self, typed:str) -> list[str]: return [self._new(f"extractelement {typed}, i32 {i}") for i in range(self.width)]

  def literal(self, u:UOp, value:int) -> str: return str(value)

  def scalar(self, u:UOp) -> str:
    if u.op is Ops.CAST and u.src[0].op is Ops.CONST: return lconst(u.src[0].val, u.dtype)
    if u.op is Ops.CAST and ldt(u.dtype) == ldt(u.src[0].dtype): return self.r[u.src[0]]
    self.r[u] = f"{self.name}.{len(self.lines)}"
    self.lines.append(base_rewrite.rewrite(u, self.r))
    return self.r[u]

  def vector(self, u:UOp) -> str:
    if u in self.vectors: return self.vectors[u]
    element, value = _in_register(u.dtype), self._new(f"bitcast bfloat {self.r[u]} to i16") if u.dtype == dtypes.bfloat16 else self.r[u]
    repeated = self._shuffled(element, self._of_slots(element, [value]), "poison", [0] * self.width)
    if u not in self.offsets: return repeated
    return self._new(f"add {self._type(element)} {repeated}, <{', '.join(f'{element} {offset}' for offset in self.offsets[u])}>")

  def compute(self, u:UOp) -> str:
    x, element = u.src[0], _in_register(u.dtype)
    if u.op is Ops.WHERE: return self._new(f"select {', '.join(map(self._typed, u.src))}")
    if u.op is Ops.TRUNC:
      return self._of_slots(element, [self._new(f"call {element} @llvm.trunc.{element}({element} {slot})") for slot in self._slots(self._typed(x))])
    if u.op not in (Ops.CAST, Ops.BITCAST): return self._new(f"{lop[x.dtype][u.op]} {self._typed(x)}, {self.vector(u.src[1])}")
    if element == _in_register(x.dtype): return self.vector(x)
    return self._new(f"{lcast(x.dtype, u.dtype) if u.op is Ops.CAST else 'bitcast'} {self._typed(x)} to {self._type(element)}")

  # ***** memory *****

  def _pointer(self, address:UOp, index:str) -> str:
    return self._new(f"getelementptr {_in_memory(address.dtype)}, ptr {self.r[address.src[0]]}, {ldt(address.src[1].dtype)} {index}")

  def _window(self, address:UOp, offset:int) -> str:
    return self._pointer(address, self._new(f"add {ldt(address.src[1].dtype)} {self.r[address.src[1]]}, {offset}"))

  def _elements(self, address:UOp) -> list[str]: return [self._pointer(address, i) for i in self._slots(self._typed(address.src[1]))]

  def _read(self, what:str, pointer:str, gate:str|None, address:UOp) -> str:
    """Where the gate is shut, the start of the array is read."""
    if gate is not None: pointer = self._new(f"select i1 {gate}, ptr {pointer}, ptr {self.r[address.src[0]]}")
    return self._new(f"load {what}, ptr {pointer}, align 1")

  def load(self, address:UOp, otherwise:UOp|None=None, gate:UOp|None=None) -> str:
    element, reach = _in_memory(address.dtype), self.reach(address)
    if reach is None or (gate is not None and (self.varies(gate) or address.src[0].max_numel() < self.width)):
      gates: list = [None] * self.width if gate is None else self._slots(self._typed(gate))
      value = self._of_slots(element, [self._read(element, pointer, g, address) for pointer,g in zip(self._elements(address), gates)])
    else:
      starts = reach[0], reach[1] - self.width + 1
      value, second = (self._read(self._type(element), self._window(address, start), self.r.get(gate), address) for start in starts)
      if (places:=self.places(address, *reach)) is not None: value = self._shuffled(element, value, second, places)
    if address.dtype == dtypes.bool: value = self._new(f"trunc {self._type('i8')} {value} to {self._type('i1')}")
    if gate is None or otherwise is None: return value
    return self._new(f"select {self._typed(gate)}, {self._type(_in_register(address.dtype))} {value}, {self._typed(otherwise)}")

  def _write(self, value:str, pointer:str, gate:str|None) -> None:
    store, skip = f"  store {value}, ptr {pointer}, align 1", f"{self.name}.{len(self.lines)}"
    if gate is not None: store = f"  br i1 {gate}, label {skip}.do, label {skip}\n{skip[1:]}.do:\n{store}\n  br label {skip}\n{skip[1:]}:"
    self.lines.append(store)

  def store(self, address:UOp, value:UOp) -> None:
    element = _in_memory(value.dtype)
    vector = self._new(f"zext {self._typed(value)} to {self._type('i8')}") if value.dtype == dtypes.bool else self.vector(value)
    if (whole:=self.store_order(address)) is not None:
      ordered = self._shuffled(element, vector, "poison", whole[1])
      return self._write(f"{self._type(element)} {ordered}", self._window(address, whole[0]), self.r.get(self.gate))
    gates: list = [None] * self.width if self.gate is None else self._slots(self._typed(self.gate))
    for slot,pointer,gate in zip(self._slots(f"{self._type(element)} {vector}"), self._elements(address), gates):
      self._write(f"{element} {slot}", pointer, gate)
