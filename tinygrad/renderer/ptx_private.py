# PTX cannot pick a register at run time. An array that needs it lives in the .local memory of its thread.
from typing import Any, Callable
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.uop.ops import Ops, UOp

def private_arrays(uops:list[UOp]) -> set[UOp]:
  """Those with an index that is no constant, or with a gated load."""
  def is_dynamic(u:UOp) -> bool:
    if u.op is Ops.INDEX: return u.src[1].op is not Ops.CAST or u.src[1].src[0].op is not Ops.CONST
    return u.op is Ops.LOAD and len(u.src) > 1
  return {u.src[0].buf_uop for u in uops if is_dynamic(u) and u.src[0].addrspace is AddrSpace.REG}

def is_private(u:UOp, arrays:set[UOp]) -> bool:
  if u.op in (Ops.INDEX, Ops.LOAD, Ops.STORE): return u.src[0].addrspace is AddrSpace.REG and u.src[0].buf_uop in arrays
  return u in arrays

def render_private(ren:Any, u:UOp, register:Callable[..., str]) -> list[str]:
  """`register` gives a new one of a type."""
  if u.op is Ops.LOAD: return _load(ren, u, register)
  if u.op is Ops.STORE: return _store(ren, u, register)
  ren.r[u] = address = register("address", dtype="u64")
  if u.op is Ops.BUFFER: return [f".local .align 16 .b8 private{u.arg.slot}[{u.nbytes()}];", f"mov.u64 {address}, private{u.arg.slot};"]
  array, index = u.src
  return [f"cvt.s64.{ren.types[index.dtype]} {address}, {ren.r[index]};", f"mad.lo.s64 {address}, {address}, {u.dtype.itemsize}, {ren.r[array]};"]

# a bool is a predicate in a register, and a byte in memory

def _load(ren:Any, u:UOp, register:Callable[..., str]) -> list[str]:
  address, *gated = (ren.r[s] for s in u.src)
  ren.r[u] = value = register("val", u)
  loaded = register("byte", dtype="u16") if u.dtype == dtypes.bool else value
  lines = [f"ld.local.{ren.mem_types[u.dtype]} {loaded}, [{address}];"]
  if u.dtype == dtypes.bool: lines.append(f"setp.ne.u16 {value}, {loaded}, 0;")
  if not gated: return lines
  otherwise, gate = gated
  kind = "pred" if u.dtype == dtypes.bool else "b" + ren.types[u.dtype][1:]
  return [f"mov.{kind} {value}, {otherwise};", *[f"@{gate} {line}" for line in lines]]

def _store(ren:Any, u:UOp, register:Callable[..., str]) -> list[str]:
  address, value, dtype = ren.r[u.src[0]], ren.r[u.src[1]], u.src[1].dtype
  if dtype != dtypes.bool: return [f"st.local.{ren.mem_types[dtype]} [{address}], {value};"]
  byte = register("byte", dtype="u16")
  return [f"selp.u16 {byte}, 1, 0, {value};", f"st.local.u8 [{address}], {byte};"]
