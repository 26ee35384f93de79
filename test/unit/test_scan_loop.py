"""A pointwise scan and its gradient are loops, which read what their inputs held when the scan was called."""
from math import nan
from unittest import mock
import numpy as np
import pytest
from tinygrad import Device, Tensor, UOp, dtypes
from tinygrad.codegen import to_program_cache
from tinygrad.engine.realize import compile_linear
from tinygrad.uop.ops import Ops
from test.scan_helpers import add, compare, h, loops, long, mul, programs, same

empty = Tensor.empty

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

@pytest.mark.parametrize("n", [100, 10000])
def test_one_loop_each_way(n):
  y = h(a := empty(8, n), b := empty(8, n), axis=1)
  assert len(loops(y, *y.gradient(a, b, gradient=empty(8, n)))) == 2

def test_no_optimizer_touches_the_loop():
  (call,) = loops(h(empty(33, 64), empty(33, 64)))
  def opts(sink): return compile_linear(UOp(Ops.LINEAR, src=(call.replace(src=(sink, *call.src[1:])),))).src[0].src[0].src[0].arg.applied_opts
  with mock.patch("tinygrad.codegen.apply_opts", side_effect=AssertionError("optimized")):
    to_program_cache.clear()
    assert opts(call.src[0]) == ()

def test_kernels_differ_in_name_and_write_their_first_argument():
  calls = programs(empty(64, 600).associative_scan(mul, 0).associative_scan(mul, 1).associative_scan(add, 1))
  assert len({c.src[0].arg.function_name for c in calls}) == len({c.src[0].key for c in calls}) >= 3
  assert all(c.src[0].arg.outs == (0,) for c in calls)

@pytest.mark.parametrize("n", [1000, 2**20])
def test_input_is_overwritten_before_the_result_is_used(n):
  x = Tensor.ones(n, dtype=dtypes.int).contiguous().realize()
  old = x.associative_scan(add)
  x.assign(x * 2)
  same(old + x.max(), np.arange(3, n + 3))

@pytest.mark.parametrize("dtype", [dtypes.int, dtypes.long])
def test_input_that_folds_to_constants(dtype):
  zeros, big = Tensor.ones(600, 1, dtype=dtype).realize() * 0, dtype.max // 1000
  assert zeros.expand(600, 3).max(1).associative_scan(add)[-1].item() == 0
  assert (zeros + big).pad(((0, 9), None)).expand(609, 3).max(1).associative_scan(add)[-1].item() == 600 * big

@pytest.mark.parametrize("length", [0, 1000, 2**19])
@pytest.mark.parametrize("values,want", [([2, 3, nan], [3, 2, 0]), ([2, 3, 1e30, 1e30, 2], [3, 2, 0, 0, 0])])
def test_product_with_no_gradient_adds_none(values, want, length):
  x = long(values, 2, length)
  same(x.associative_scan(mul)[1].gradient(x)[0], want + [0] * length)

def test_second_derivative_at_zero(): compare(lambda scan, x: scan(x, mul), np.float32([2, 0, 3, 0, 4] + [1] * 600), order=2)
