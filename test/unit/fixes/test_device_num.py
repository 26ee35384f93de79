"""A kernel that needs its device's number gets it, also after instruction selection."""
import os, platform, subprocess, sys
import pytest

@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")
def test_x86():
  # enough arguments that the number is passed on the stack
  code = """from tinygrad import Tensor
devices = "CPU:1", "CPU:2"
print(sum([Tensor([3, 4]).to(devices).realize() for _ in range(6)], Tensor([1, 2]).shard(devices, 0).realize()).tolist())"""
  assert subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "DEV": "CPU:X86"}, text=True).strip() == "[19, 26]"
