"""A pointwise scan is a kernel of its own, with the ops before and after it fused in."""
from math import nan
from unittest import mock
import numpy as np
import pytest
from tinygrad import Device, Tensor, UOp, Variable, dtypes
from tinygrad.codegen import to_program_cache
from tinygrad.engine.realize import compile_linear
from tinygrad.uop.ops import Ops
from test.scan_helpers import add, affine, compare, devices, gates, h, kernels, long, scan_kernels, mul, programs, same, uniform

empty = Tensor.empty

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

@pytest.mark.parametrize("n", [100, 10000])
def test_one_loop_each_way(n):
  y = h(a := empty(8, n), b := empty(8, n), axis=1)
  assert len(scan_kernels(y, *y.gradient(a, b, gradient=empty(8, n)))) == 2

def test_no_optimizer_touches_the_loop():
  (call,) = scan_kernels(h(empty(33, 64), empty(33, 64)))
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

# ***** what feeds a scan is computed inside its kernel *****

scan, empty = Tensor.associative_scan, Tensor.empty

def up_to_the_loop(y):
  calls = kernels(y)
  return calls[:1 + next(i for i, k in enumerate(calls) if k.src[0].arg.name.startswith("scan"))]

def test_mamba_leaves_are_never_stored():
  u, dt, A, B = empty(1, 256, 1024), empty(1, 256, 1024), empty(1024, 16), empty(1, 256, 16)
  (call,) = up_to_the_loop(h((dt[..., None] * A).exp(), (dt * u)[..., None] * B[:, :, None], axis=1))
  assert sorted(b.numel() for b in call.src[1:]) == sorted([u.numel() * 16] + [t.numel() for t in (u, dt, A, B)])

def test_costly_producer_is_not_repeated_across_a_broadcast():
  assert len(up_to_the_loop(h(empty(1000, 1).exp().expand(1000, 2**14), empty(1000, 2**14)))) == 2

def test_chain_of_shifts_does_not_blow_up():
  x = empty(2**14, 600)
  for i in range(12): x = x + x.roll(2**i % 600, 1)
  assert max(len(k.src[0].toposort()) for k in kernels(x.associative_scan(add, 1)) if k.src[0].arg.name.startswith("scan")) < 5000

def test_one_leaf_from_before_an_assign_and_one_from_after():
  x = Tensor.ones(1000).contiguous().realize()
  old = Tensor(x.uop)
  same(h(old, x.assign(x * 2).max().expand(1000)), np.arange(2, 2002, 2))

def test_input_of_a_scan_is_also_used_after_an_assign():
  x = Tensor.ones(600, 2).contiguous().realize()
  old = x + 1
  y = (old * x.assign(x * 5).max()).associative_scan(add)
  same(y[-1] + old[:2].sum(0), [6004, 6004])

# ***** the elementwise ops and the store that follow a scan run inside its kernel *****

@pytest.mark.parametrize("shape,axis", [((2**14, 4099), 1), ((4099, 2**14), 0), ((2, 2048, 2**13), 1)])
@pytest.mark.parametrize("kwargs", [{}, {"reverse": True}, {"initial": (1, 2)}, {"initial": (1, 2), "exclusive": True}])
def test_one_with_enough_lanes(shape, axis, kwargs): assert len(kernels(h(empty(shape), empty(shape), axis=axis, **kwargs))) == 1

def test_elementwise_ops_after_a_scan_take_no_kernel(): assert len(kernels(h(empty(99, 64), empty(99, 64)).relu() * empty(99, 64))) == 1

@pytest.mark.parametrize("n", [2, 1000, 2**19 + 1, 2**24, 2**31 + 5])
def test_at_most_three_at_any_length(n):
  assert len(kernels(h(empty(n), empty(n), initial=(1, empty(()))))) <= 3
  assert len(kernels(empty(n).associative_scan(add))) <= 3

@pytest.mark.parametrize("shape,most", [((1000, 2**14), 1), ((2**22,), 3)])
def test_backward_is_a_loop_kernel_too(shape, most):
  y = h(a := empty(shape), b := empty(shape))
  assert len(kernels(y, *y.gradient(a, b, gradient=empty(shape)))) == 2 * most

# ***** a pointwise function is one loop, whatever it broadcasts or captures *****

scan, empty = Tensor.associative_scan, Tensor.empty

def test_broadcast_where_cast_and_captured_take_one():
  w = empty(2**14)
  def fn(l, r): return l[0] | r[0], r[0][:, None].where(r[1], l[1] + r[1] + w * r[0][:, None].float())
  calls = kernels(scan((empty(1000, dtype=dtypes.bool), empty(1000, 2**14)), fn)[1])
  assert calls[0].src[0].arg.name.startswith("scan") and len(calls) <= 2

def test_variable_length():
  n = Variable("n", 1, 99).bind(5)
  assert len(scan_kernels(h(empty(99)[:n], empty(99)[:n]))) == 1

def test_sharded_on_another_axis():
  compare(lambda scan, a, b: scan((a, b), affine), gates(9, 1), uniform(9, 4), place=lambda t: t.shard(devices(2), 1 if t.shape[1] == 4 else None))
