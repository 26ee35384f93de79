"""A contiguous slice is a view, which need not start at a multiple of a vector's size."""
import pytest
from tinygrad import Device, Tensor
from tinygrad.renderer.cstyle import ClangRenderer

@pytest.mark.skipif(type(Device.default.renderer) is not ClangRenderer, reason="needs clang")
def test_read_and_write():
  x, y = (Tensor(list(range(1025))).realize()[1:].contiguous().realize() for _ in range(2))
  assert y.assign(x.flip(0)).tolist() == list(range(1024, 0, -1))
  assert x.clone().tolist() == list(range(1, 1025))
