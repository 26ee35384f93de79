# An exp2 that is within 1 ulp, denormals included. Clamping the input takes the place of a select for each special value.
from tinygrad.dtype import dtypes
from tinygrad.helpers import polyN
from tinygrad.uop.ops import UOp

# a minimax fit of 2**x on [-0.5, 0.5]
COEFFICIENTS = [1.5353362e-4, 1.33988747e-3, 9.61843736e-3, 5.55033247e-2, 0.240226479, 0.693147203, 1.0]
BIAS = 127
ROUNDER = 2**23 + 2*BIAS  # adding it leaves a rounded sum in the low bits of a float
LOWEST, HIGHEST = -152, 129  # these give 0 and infinity

def exp2_float32(x:UOp) -> UOp:
  # a NaN fails both tests, and then goes through the polynomial
  x = (x < LOWEST).where(x.const_like(LOWEST), x)
  x = (x > HIGHEST).where(x.const_like(HIGHEST), x)
  biased = (x + ROUNDER).bitcast(dtypes.uint32) & 0x1ff
  fraction = x - (biased.bitcast(dtypes.int32) - 2*BIAS).cast(dtypes.float32)
  # the power of two comes in two halves, as the whole may be out of range
  half = (biased >> 1) << 23
  return polyN(fraction, COEFFICIENTS) * half.bitcast(dtypes.float32) * ((biased << 23) - half).bitcast(dtypes.float32)
