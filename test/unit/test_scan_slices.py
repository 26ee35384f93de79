"""A body that is not pointwise is a loop on a CPU if it is small, and a tree otherwise."""
import math
from unittest import mock
import pytest
import torch
from tinygrad import Context, Device, Tensor
from tinygrad.schedule.scan import plan
from test.scan_helpers import compare, kernels, matmul, rotations

empty = Tensor.empty

@pytest.mark.skipif(Device.DEFAULT != "CPU", reason="only a CPU loops matrices")
def test_small_matrices_loop_and_large_ones_do_not():
  y = (x := empty(8192, 8, 8)).associative_scan(matmul)
  assert len(kernels(y, *y.gradient(x, gradient=empty(y.shape)))) == 3
  assert len(kernels(empty(16, 39, 39).associative_scan(matmul))) == 1 < len(kernels(empty(16, 40, 40).associative_scan(matmul)))

def test_tree_is_logarithmic():
  counts = {n: len(kernels(empty(n, 40, 40).associative_scan(matmul))) for n in (16, 255, 4096)}
  assert all(math.log2(n) <= count <= 3 * math.log2(n) for n, count in counts.items())

@pytest.mark.parametrize("n", [64, 1000, 4097])
def test_tree_combines_each_element_twice(n):
  batches = []
  # the scheduler cannot batch a clone
  empty(n).associative_scan(lambda a, b: batches.append(len(a)) or (a + b).clone())
  assert n - 1 <= sum(batches) <= 2 * n + 3 and len(batches) <= 2 * math.log2(n) + 3

def test_every_op_of_a_batched_body():
  def fn(l, r):
    flipped = (torch.stack if isinstance(l, torch.Tensor) else Tensor.stack)([l[:, 1], l[:, 0]], dim=1).flip(1)
    shifted = (torch.cat if isinstance(l, torch.Tensor) else lambda xs, dim: Tensor.cat(*xs, dim=dim))([r[:, :1], r[:, 1:]], dim=1)
    return (shifted.transpose(1, 2) @ flipped.transpose(1, 2)).transpose(1, 2)
  with mock.patch.object(plan, "loops_slices", return_value=False), Context(SCACHE=0): compare(lambda scan, x: scan(x, fn), rotations(5, 2), order=2)
