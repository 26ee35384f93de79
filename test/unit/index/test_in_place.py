"""A scatter writes to the buffer that keeps its result, unless something else reads that."""
import numpy as np
import pytest
from tinygrad import Tensor, dtypes
from tinygrad.engine.realize import estimate_uop
from test.index_helpers import ids
from test.scan_helpers import has_local, kernels, programs, same, uniform

pytestmark = pytest.mark.skipif(has_local(), reason="counts the kernels of a CPU")

def test_the_gradient_of_rows_is_one_kernel():
  x = Tensor.empty(2**16, 64)
  assert len(kernels(x[Tensor.empty(999, dtype=dtypes.int)].sum().gradient(x)[0])) == 1

def test_setitem_touches_only_its_rows():
  x = Tensor.zeros(2**16, 8).realize()
  x[Tensor.empty(100, dtype=dtypes.int)] = Tensor.empty(100, 8)
  (call,) = programs(x)
  assert estimate_uop(call).lds < 50 * 100 * 8

def test_an_index_that_is_read_from_the_table():
  x = Tensor(want := ids(100, high=100)).realize()
  x.assign(x.scatter(0, x, Tensor.arange(100)))
  np.put(want, want.copy(), np.arange(100))
  same(x, want)

def test_a_reader_of_the_old_table_is_not_overtaken():
  x = Tensor(old := uniform(100)).realize()
  before = x * 2
  Tensor.realize(x.assign(x.scatter(0, Tensor(ids(50, high=100)), 0.)), before)
  same(before, old * 2)

def test_a_scatter_that_reads_the_one_before():
  index, want = Tensor.arange(40).clone().realize(), np.arange(40)
  y = Tensor.zeros(100, dtype=dtypes.int).realize().scatter(0, index, index)
  same(y.scatter(0, index, y[:40].flip(0))[:40], want[::-1])
  same(y.scatter(0, y[:40] + 1, index)[1:41], want)

def test_a_setitem_that_reads_the_one_before():
  x, index = Tensor.zeros(100, dtype=dtypes.int).realize(), Tensor.arange(1, 41).clone().realize()
  x[index] = 7
  x[index] = index
  x[index] = x[:40] + 1
  same(x[:41], np.arange(41))
