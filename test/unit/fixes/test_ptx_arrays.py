"""An array goes to .local memory if PTX's registers cannot stand for it."""
from unittest import mock
import pytest
from tinygrad import UOp, dtypes
from tinygrad.codegen import do_to_program
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import Target
from tinygrad.renderer.ptx import PTXRenderer
from tinygrad.uop.ops import KernelInfo

def source(done):
  with mock.patch("tinygrad.runtime.support.compiler_cuda.PTXCompiler"): ren = PTXRenderer(Target("CUDA", arch="sm_80"))
  ren.compiler.compile_cached.return_value = b""
  return do_to_program(done.sink(arg=KernelInfo(), tag=1), ren).src[2].arg

def buffers(dtype): return UOp.placeholder((99,), dtype, 0), UOp.placeholder((99,), dtype, 1, AddrSpace.REG)

@pytest.mark.parametrize("dtype,kind", [(dtypes.float, "f32"), (dtypes.bool, "u8")])
def test_index_at_run_time(dtype, kind):
  (out, array), i, j = buffers(dtype), UOp.range(99, 0), UOp.range(99, 1)
  code = source(out[j].store(array.after(array[i].store(out[i]).end(i))[98 - j]).end(j))
  assert all(text in code for text in (f"private1[{99 * dtype.itemsize}]", f"st.local.{kind}", f"ld.local.{kind}"))

@pytest.mark.parametrize("gated", [False, True])
def test_a_constant_index_is_a_register_unless_it_is_gated(gated):
  (out, array), i = buffers(dtypes.float), UOp.range(99, 0)
  index = UOp.const(3).valid(i < 7) if gated else UOp.const(3)
  assert ("ld.local" in source(out[i].store(array.after(array[3].store(out[0])).index(index)).end(i))) == gated
