"""On a CPU, LLVM is promised no alignment that a view may lack."""
import re
from unittest import mock
from tinygrad import Tensor
from tinygrad.codegen import do_to_program
from tinygrad.helpers import Target
from tinygrad.renderer.llvmir import CPULLVMRenderer

def test_source():
  with mock.patch("tinygrad.runtime.support.compiler_llvm.CPULLVMCompiler"): ren = CPULLVMRenderer(Target("CPU", arch="x86_64,x86-64"))
  ren.compiler.compile_cached.return_value = b""
  (call,) = (Tensor.empty(64, 64).pad(((1, 0), None)) + 1).schedule_linear().src
  source = do_to_program(call.src[0], ren).src[2].arg
  vectors = re.findall(r"(?:load|store) <.*", source)
  assert vectors and all(line.endswith(", align 4") for line in vectors) and "align 32" not in source
