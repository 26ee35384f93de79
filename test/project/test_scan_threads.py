"""The kernels of a scan promise that their launches may overlap."""
import pytest
from tinygrad import Tensor, Context, Device
from test.scan_helpers import programs

empty = Tensor.empty

@pytest.mark.skipif(not Device.default.renderer.has_threads, reason="needs CPU threads")
@pytest.mark.parametrize("program", [lambda x: x.cumsum(0), lambda x: x.cummax(1)[0], lambda x: x.masked_select(x > 0, 9)])
def test_threaded_kernels_are_independent(program):
  with Context(NUM_CPU_THREADS=2): threaded = [c.src[0] for c in programs(program(empty(2**10, 2**11))) if c.src[0].arg.global_size[0] > 1]
  assert threaded and all(p.to_elf().independent_outs is not None for p in threaded)
