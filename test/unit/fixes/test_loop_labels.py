"""CPU:X86 keeps nested loops apart when their counters are spilled."""
import os, platform, subprocess, sys
import pytest

@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs x86")
def test_more_values_than_registers():
  code = """from tinygrad import Tensor, UOp
from tinygrad.uop.ops import AxisType, KernelInfo
def count(out, *xs):
  done, nested = (), [UOp.range(2, 2 * depth + 1, AxisType.LOOP) for depth in range(3)]
  # at each depth, a short loop comes before the one that goes deeper
  for depth in range(4):
    total = out.after(*done, *nested[:depth], short := UOp.range(3, 2 * depth, AxisType.LOOP))[0]
    done = (total.store(total + UOp.usum(*[x[short] for x in xs])).end(short),)
  return done[0].end(*nested).sink(arg=KernelInfo(), tag=1)
print(Tensor([0]).realize().custom_kernel(*[Tensor([1, 2, 3]).realize() for _ in range(6)], fxn=count)[0].item())"""
  output = subprocess.check_output([sys.executable, "-c", code], env={**os.environ, "DEV": "CPU:X86"}, text=True, timeout=30)
  assert int(output) == 6 * 6 * (1 + 2 + 4 + 8)
