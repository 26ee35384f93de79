"""An associative body that is not pointwise runs as loops, or on a tree."""
import math
from unittest import mock
import pytest
import torch
from tinygrad import Context, Device, Tensor
from tinygrad.schedule.loop import slices
from tinygrad.schedule.loop.slices import Lowering
from test.loop_helpers import loop_kernels
from test.scan_helpers import compare, kernels, matmul, rotations

empty = Tensor.empty
on_cpu = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

def lowered_as(lowering): return mock.patch.object(slices, "choose_lowering", return_value=lowering)

@on_cpu
@pytest.mark.parametrize("shape", [(1, 256, 8, 8), (8, 256, 8, 8), (32, 256, 8, 8), (4099, 256, 8, 8), (1, 256, 64, 64), (2, 9, 512, 512)])
def test_matrices_of_any_size_and_batch_loop(shape):
  with Context(NUM_CPU_THREADS=2):
    assert len(kernels(empty(shape).associative_scan(matmul, 1))) == 1
    assert len(loop_kernels(*(x := empty(shape)).associative_scan(matmul, 1).gradient(x, gradient=empty(shape)))) == 2

@on_cpu
def test_one_long_lane_is_chunked_for_idle_threads():
  def count(threads):
    with Context(NUM_CPU_THREADS=threads): return len(loop_kernels(empty(2**16, 8, 8).associative_scan(matmul)))
  assert (count(1), count(64)) == (1, 3)

def test_debug_shows_the_lowering(capsys):
  with Context(DEBUG=2, SCACHE=0): kernels(empty(9, 2, 2).associative_scan(matmul))
  assert "associative scan of 9 steps: a loop\nloop of 9 steps: one kernel" in capsys.readouterr().out

def test_tree_is_logarithmic():
  with lowered_as(Lowering.TREE), Context(SCACHE=0): counts = {n: len(kernels(empty(n, 40, 40).associative_scan(matmul))) for n in (16, 255, 4096)}
  assert all(math.log2(n) <= count <= 3 * math.log2(n) for n, count in counts.items())

def test_every_op_of_a_batched_body():
  def fn(l, r):
    flipped = (torch.stack if isinstance(l, torch.Tensor) else Tensor.stack)([l[:, 1], l[:, 0]], dim=1).flip(1)
    shifted = (torch.cat if isinstance(l, torch.Tensor) else lambda xs, dim: Tensor.cat(*xs, dim=dim))([r[:, :1], r[:, 1:]], dim=1)
    return (shifted.transpose(1, 2) @ flipped.transpose(1, 2)).transpose(1, 2)
  with lowered_as(Lowering.TREE), Context(SCACHE=0): compare(lambda scan, x: scan(x, fn), rotations(5, 2), order=2)
