"""An array that is indexed at run time stays on the stack, which AMD GPUs have in address space 5."""
import re
from unittest import mock
from tinygrad import UOp, dtypes
from tinygrad.codegen import do_to_program
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import Target
from tinygrad.renderer.llvmir import AMDLLVMRenderer
from tinygrad.uop.ops import KernelInfo

def test_source():
  out, array = UOp.placeholder((99,), dtypes.int, 0), UOp.placeholder((99,), dtypes.int, 1, AddrSpace.REG)
  i, j = UOp.range(99, 0), UOp.range(99, 1)
  kernel = out[j].store(array.after(array[i].store(out[i]).end(i))[98 - j]).end(j).sink(arg=KernelInfo(), tag=1)
  with mock.patch("tinygrad.runtime.support.compiler_llvm.AMDLLVMCompiler"): ren = AMDLLVMRenderer(Target("AMD", arch="gfx1100"))
  ren.compiler.compile_cached.return_value = b""
  assert re.findall("alloca .*", do_to_program(kernel, ren).src[2].arg) == ["alloca [99 x i32], addrspace(5)"]
