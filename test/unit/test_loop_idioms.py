"""clang does not search a kernel's loops for a CRC, which would never end on this one."""
import subprocess, sys
import pytest
from tinygrad import Device

@pytest.mark.skipif(Device.DEFAULT != "CPU", reason="needs clang")
def test_a_deep_loop_body_compiles():
  source = """void f(float *out, float *in) {
    float peak = 0;
    for (int i = 0; i < 800; i++) { float x = in[i]; %s peak = x > peak ? x : peak; }
    *out = peak;
  }""" % ("x = x > 1 ? x * x : x * 3;" * 60)
  code = f"from tinygrad.runtime.support.compiler_cpu import ClangCompiler; ClangCompiler(['x86_64', 'x86-64']).compile({source!r})"
  subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
