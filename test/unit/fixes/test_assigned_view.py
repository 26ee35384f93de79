"""A contiguous slice is a copy, and not a view, if its buffer is assigned to in the same schedule."""
import numpy as np
import pytest
from tinygrad import Tensor

@pytest.mark.parametrize("to,source", [(slice(1024, None), slice(-1024)), (slice(-1024), slice(1024, None))])
def test_overlapping_move(to, source):
  x = Tensor((a := np.arange(2**20, dtype=np.int32)).copy()).realize()
  x[to] = x[source].contiguous()
  a[to] = a[source].copy()
  np.testing.assert_array_equal(x.numpy(), a)

def test_slice_keeps_the_old_values():
  x = Tensor.arange(8).clone().realize()
  old = x[2:].contiguous()
  old.realize(x.assign(x + 1))
  assert (old.tolist(), x.tolist()) == (list(range(2, 8)), list(range(1, 9)))
