# A bfloat16 that a loop carries, or that is picked by a branch, makes LLVM call a library function that may not be there. Its bits do not.
from dataclasses import replace
from typing import Any
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

def _of_bits(address:UOp) -> UOp:
  if address.op is Ops.BUFFER: return address.replace(dtype=None, arg=replace(address.arg, dtype=dtypes.uint16))
  return address.replace(dtype=None, src=(_of_bits(address.src[0]), *address.src[1:]))

def _access_bits(access:UOp, address:UOp) -> UOp|None:
  if address.addrspace is not AddrSpace.REG: return None
  operands = [x.bitcast(dtypes.uint16) if x.dtype == dtypes.bfloat16 else x for x in access.src[1:]]
  bits = access.replace(dtype=None, src=(_of_bits(address), *operands))
  return bits.bitcast(dtypes.bfloat16) if access.op is Ops.LOAD else bits

pm_bf16_registers = PatternMatcher([
  (UPat((Ops.LOAD, Ops.STORE), src=(UPat(Ops.INDEX, dtypes.bfloat16, name="address"),), allow_any_len=True, name="access"), _access_bits),
])

def opaque_bits(value:str) -> str:
  """clang 22 would see through the casts around a select of bits."""
  return f'({{unsigned short bits = {value}; __asm__("" : "+r"(bits)); bits;}})'

def render_gated_load(ctx:Any, address:UOp, otherwise:UOp, gate:UOp) -> str:
  loaded, default = (f"__builtin_bit_cast(unsigned short, {x})" for x in (ctx.render_access(address), ctx[otherwise]))
  return f"__builtin_bit_cast(__bf16, {opaque_bits(f'{ctx[gate]}?{loaded}:{default}')})"

bf16_string_rewrite = PatternMatcher([
  (UPat(Ops.INDEX, dtypes.bfloat16, name="address").load(UPat.var("otherwise"), UPat.var("gate")), render_gated_load),
])
