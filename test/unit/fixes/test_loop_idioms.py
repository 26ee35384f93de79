"""clang does not search a kernel's loops for a CRC, which would never end on a deep one."""
import os, subprocess, sys
import pytest
from tinygrad import Device
from tinygrad.runtime.support.compiler_cpu import ClangCompiler

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU" or sys.platform == "win32", reason="needs clang and a shell")

def arguments(version, folder):
  """That a clang of this version is given."""
  (clang := folder / "clang").write_text(f'#!/bin/sh\necho {version} "$@"\n')
  clang.chmod(0o755)
  code = "from tinygrad.runtime.support.compiler_cpu import ClangCompiler; print(ClangCompiler(['x86_64', 'x86-64']).compile(''))"
  return subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "CC": str(clang)}, text=True)

def test_a_deep_loop_body_compiles(tmp_path):
  # without the flag, the compile below would hang and not fail
  assert "-disable-loop-idiom-all" in arguments("22.1.0", tmp_path)
  assert "-mllvm" not in arguments("11.0.1", tmp_path)
  source = """void f(float *out, float *in) {
    float peak = 0;
    for (int i = 0; i < 800; i++) { float x = in[i]; %s peak = x > peak ? x : peak; }
    *out = peak;
  }""" % ("x = x > 1 ? x * x : x * 3;" * 60)
  assert ClangCompiler(["x86_64", "x86-64"]).compile(source).startswith(b"\x7fELF")
