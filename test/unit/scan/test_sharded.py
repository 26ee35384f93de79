"""A scan along a sharded axis exchanges only the totals of the shards."""
from math import nan
import pytest
from tinygrad import Tensor
from test.scan_helpers import PROGRAMS, compare, devices, mul, rotations, same

def sharded(count, axis): return lambda t: t.shard(devices(count), axis)

@pytest.mark.parametrize("name", ["affine", "matmul"])
@pytest.mark.parametrize("count,axis", [(2, 0), (4, 0), (2, 1), (4, 1)])
def test_values_and_gradients(name, count, axis): compare(PROGRAMS[name], rotations(8 if axis == 0 else 3, 4, 2), place=sharded(count, axis))

def test_reading_the_result_keeps_its_gradient():
  y = (x := sharded(2, 0)(Tensor.ones(4)).realize()).associative_scan(mul)
  same(y, [1, 1, 1, 1])
  same(y.sum().gradient(x)[0], [4, 3, 2, 1])

@pytest.mark.parametrize("at", [2, 5])
def test_product_with_no_gradient_adds_none(at):
  x = sharded(2, 0)(Tensor([nan if i == at else 2. for i in range(8)])).realize()
  y = x.associative_scan(mul)
  same(y.gradient(x, gradient=sharded(2, 0)(Tensor([0., 1] + [0] * 6)))[0], [2, 2] + [0] * 6)
