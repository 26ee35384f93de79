# A bfloat16 that a loop carries, or that is picked by a branch, makes LLVM call a library function that may not be there. Its bits do not.
from dataclasses import replace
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
