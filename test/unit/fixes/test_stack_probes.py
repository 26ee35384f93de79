"""A large stack frame is entered one page at a time, as Windows needs."""
import pytest
from tinygrad import Device
from tinygrad.runtime.support.compiler_cpu import ClangCompiler

SUB_ONE_PAGE = bytes.fromhex("4881ec00100000")  # sub rsp, 4096

@pytest.mark.skipif(Device.DEFAULT != "CPU", reason="needs clang")
def test_large_frame():
  source = "void f(float *out, int i) { volatile float frame[32768]; frame[i] = 1; *out = frame[0]; }"
  assert SUB_ONE_PAGE in ClangCompiler(["x86_64", "x86-64"]).compile(source)
