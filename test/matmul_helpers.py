"""Finds the kernels of matmuls, and shrinks their sizes so that small matrices cross every edge."""
import contextlib
from unittest import mock
import pytest
from tinygrad import Context, Device
from tinygrad.schedule import matmul as lowering
from tinygrad.schedule.kernel import machine, matmul
from test.scan_helpers import kernels

with_vectors = pytest.mark.skipif(Device.DEFAULT != "CPU" or not machine.Machine("CPU").has_vectors, reason="needs clang or LLVM on a CPU")

def matmul_kernels(*outs): return [c for c in kernels(*outs) if c.src[0].arg.name.startswith("matmul")]

@contextlib.contextmanager
def in_miniature(register_bytes=32, threads=3):
  """Fails on a CPU with vectors if nothing in it is taken for a matmul."""
  with (mock.patch.multiple(matmul, SLAB_DEPTH=16, SLAB_BYTES=2**11, NEAR_BYTES=2**10, STRIP_BLOCKS=2, TASK_ROWS=24),
        mock.patch.object(lowering, "LARGE", 0), mock.patch.object(machine, "WORK_PER_THREAD", 1),
        mock.patch.object(machine.Machine, "register_bytes", register_bytes), Context(SCACHE=0, NUM_CPU_THREADS=threads),
        mock.patch.object(matmul.Matmul, "in_blocks", autospec=True, side_effect=matmul.Matmul.in_blocks) as in_blocks,
        mock.patch.object(matmul.Matmul, "in_dots", autospec=True, side_effect=matmul.Matmul.in_dots) as in_dots):
    yield
  assert in_blocks.called or in_dots.called or not machine.Machine(Device.DEFAULT).has_vectors
