import math
from tinygrad.uop.ops import UOp

WIDEST = 8

def simd_pragma(loop:UOp) -> str:
  """Left to itself, clang unrolls a short loop before it would vectorize it, and the unrolled form mostly stays scalar."""
  count = int(loop.vmax) + 1
  # narrower vectors are better than a scalar remainder
  width = math.gcd(count, WIDEST) if count % (WIDEST // 2) == 0 else min(WIDEST, 1 << (count.bit_length() - 1))
  return f"#pragma clang loop unroll(disable) vectorize_width({width})\n"
