"""A SIMD loop, written with vector types, does what the same plain loop does."""
import numpy as np
import pytest
from tinygrad import Device, Tensor, UOp, dtypes
from tinygrad.codegen import to_program
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.uop.ops import AxisType, KernelInfo

pytestmark = pytest.mark.skipif(not Machine(Device.DEFAULT).has_vectors, reason="needs clang or LLVM")

on_llvm = type(Device.default.renderer).__name__ == "CPULLVMRenderer"

SIZE = 160
NUMBERS = [dtypes.float32, dtypes.float64, dtypes.half, dtypes.bfloat16, dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.int32,
           dtypes.uint32, dtypes.int64]

def kernel(statement, count, kind):
  def build(out, x, y):
    i = UOp.range(count, 0, kind)
    return statement(out, x, y, i).end(i).sink(arg=KernelInfo(aligned=False), tag=1)
  return build

def check(statement, dtype, count=55):
  """55 takes three vectors of 16, then one each of 4, 2 and 1."""
  x, y = (Tensor(np.random.default_rng(seed).integers(-9, 9, SIZE, np.int32)).cast(dtype).realize() for seed in (0, 1))
  def run(kind): return x.clone().realize().custom_kernel(x, y, fxn=kernel(statement, count, kind))[0].float().numpy()
  np.testing.assert_array_equal(got := run(AxisType.SIMD), run(AxisType.LOOP))
  assert (got != x.float().numpy()).any()

@pytest.mark.parametrize("dtype", NUMBERS, ids=str)
def test_arithmetic(dtype):
  def value(a, b, i):
    if dtypes.is_float(dtype): return (a < b).where((a * a * a * a).sqrt() - b, (a / 2).trunc() * b + (i % 3).cast(dtype))
    return (a < b).where((a >> 1) ^ (b << 2), a // (b | 1) + a % 5 + (i % 3).cast(dtype))
  check(lambda out, x, y, i: out[i].store(value(x[i], y[i], i).maximum(x[3])), dtype)

def test_bools():
  def as_byte(a): return a.cast(dtypes.uint8) if on_llvm else a.bitcast(dtypes.uint8)  # LLVM has no such bitcast of a scalar either
  def value(a, b, i): return ((a < b) | a.ne(b) & (i % 3).eq(0)).where(a ^ (i < 40), b.cast(dtypes.float64) * 2 > as_byte(a))
  check(lambda out, x, y, i: out[i].store(value(x[i], y[i], i)), dtypes.bool)

INDICES = {
  "reversed": lambda i: 99 - i,
  "every other": lambda i: 2 * i + 1,
  "gated at the start": lambda i: (i - 3).valid(i >= 3),
  "gated at the end": lambda i: (i + 140).valid(i < 20),
  "gated and strided": lambda i: (i * 7).valid(i < 20),
}
READ_ONLY = {"repeated": lambda i: i // 2 * 2, "one element, gated": lambda i: UOp.const(5).valid(i < 9)}

@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.bfloat16, dtypes.bool], ids=str)
class TestAddresses:
  @pytest.mark.parametrize("name", [*INDICES, *READ_ONLY])
  @pytest.mark.parametrize("count", [8, 55])
  def test_load(self, name, count, dtype):
    if on_llvm and dtype == dtypes.bfloat16 and "gated" in name: pytest.skip("LLVM 19 cannot link the plain loop")
    check(lambda out, x, y, i: out[i].store(y.index((INDICES | READ_ONLY)[name](i))), dtype, count)

  @pytest.mark.parametrize("name", INDICES)
  def test_store(self, name, dtype): check(lambda out, x, y, i: out.index(INDICES[name](i)).store(y[i + 40].ne(x[i]).cast(dtype)), dtype)

def test_a_reversed_load_is_a_shuffle():
  arrays = [UOp.placeholder((SIZE,), dtypes.float, i) for i in range(3)]
  sink = kernel(lambda out, x, y, i: out[i].store(x[99 - i] + y[i]), 64, AxisType.SIMD)(*arrays)
  source = to_program(sink, Device.default.renderer).src[2].arg
  if on_llvm: assert "<i32 15, i32 14, " in source and "load <16 x float>" in source and "load float" not in source
  else: assert source.count("__builtin_shufflevector") == 1 and "ext_vector_type(16)" in source and "[" not in source
