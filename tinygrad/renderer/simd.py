import math
from tinygrad.uop.ops import AxisType, Ops, UOp

WIDEST = 16  # floats in a cache line. a narrower machine takes them in two or four registers

def is_simd(u:UOp) -> bool: return u.op is Ops.RANGE and u.arg[-1] is AxisType.SIMD

def simd_pragma(loop:UOp) -> str:
  """Left to itself, clang unrolls a short loop before it would vectorize it, and the unrolled form mostly stays scalar."""
  count = int(loop.vmax) + 1
  # narrower vectors are better than a scalar remainder
  width = math.gcd(count, WIDEST) if count % 4 == 0 else min(WIDEST // 2, 1 << (count.bit_length() - 1))
  return f"#pragma clang loop unroll(disable) vectorize_width({width})\n"

def simd_attribute(uops:list[UOp]) -> str:
  """Without this, clang keeps to half of an AVX-512 register."""
  return f"\n__attribute__((min_vector_width({32 * WIDEST})))" if any(map(is_simd, uops)) else ""

def simd_alignment(buffer:UOp) -> str: return f"_Alignas({4 * WIDEST}) " if buffer.max_numel() >= WIDEST else ""
