"""No statement of a kernel is lost, or runs early, because another one folds away. Small enough to repeat on each back end."""
from math import nan
from unittest import mock
import numpy as np
import pytest
from tinygrad import Device, Tensor, Variable, dtypes
from tinygrad.device import Buffer
from test.index_helpers import forced as forced_scatter, plans
from test.loop_helpers import compare_scan
from test.loop_schedules import all_schedules, scheduled
from test.scan_helpers import affine, compare, gates, same, segmented, supports, to_numpy, to_tensor, uniform
from test.scan_lowerings import forced, lowerings

@pytest.fixture
def stale_memory():
  """A new buffer is not zero."""
  def allocate(buffer, *args, allocate=Buffer.allocate, **kwargs):
    allocate(buffer, *args, **kwargs)
    # the device's own buffers, such as its signals, have options
    if buffer.device == Device.DEFAULT and buffer.base is buffer and buffer.options is None:
      buffer.allocator._copyin(buffer._buf, memoryview(bytearray(b"U" * buffer.nbytes)))
    return buffer
  with mock.patch.object(Buffer, "allocate", allocate): yield

@pytest.mark.usefixtures("stale_memory")
@pytest.mark.parametrize("plan", plans())
class TestScatter:
  def test_of_zeros(self, plan):
    w, ids = Tensor.full((70, 8), 3.).realize(), Tensor.arange(70).clone().realize()
    with forced_scatter(plan): same((w.sum() + 0. * w[ids].square().sum()).gradient(w)[0], np.ones((70, 8)))

  def test_with_every_index_out_of_range(self, plan):
    x, index = Tensor.full((70,), 3.).realize(), Tensor.full((70,), -1, buffer=False)
    with forced_scatter(plan): same(x.scatter_reduce(0, index, x, "sum"), np.full(70, 3))

@pytest.mark.parametrize("name", all_schedules())
class TestSteps:
  def test_a_carry_that_stands_still(self, name):
    with scheduled(name):
      same(Tensor([1., 2, 3]).scan(lambda h, x: (1. * h, h * x), Tensor([5.]))[0], [5])
      compare_scan(lambda scan, x, h: scan(x, lambda h, x: (1. * h + x, None), h), uniform(3, 4), uniform(4))

  def test_a_maximum_keeps_a_nan_that_comes_first(self, name):
    with scheduled(name): assert np.isnan(Tensor([[nan, 1, 2]] * 2).scan(lambda h, x: (h, (x * h).max()), Tensor.ones(3))[1].tolist()).all()

  def test_a_gradient_that_is_summed_and_carried(self, name):
    def program(scan, x, a, b, u, w): return scan(x, lambda c, _: (((c[1] + u) * 2, (c[0] + w) * 3), None), (a, b))
    with scheduled(name, fits_webgpu=False): compare_scan(program, np.int32([0, 0]), *[uniform(2, seed=i) for i in range(4)])

@pytest.mark.parametrize("name", [name for name in all_schedules() if name != "repeated"])
@pytest.mark.parametrize("size", [3, 16, 70])
def test_a_maximum_in_a_step_keeps_a_nan(name, size):
  x = np.where(np.eye(size + 1, size), nan, uniform(size + 1, size)).astype(np.float32)
  both = np.stack([x, -x])
  with scheduled(name): peaks = to_numpy(to_tensor(both).scan(lambda h, x: (h, (x * h).max(1)), Tensor.ones(size))[1])
  np.testing.assert_array_equal(peaks, both.max(2))

@pytest.mark.parametrize("lowering", [name for name in lowerings() if name in ("loop", "chunked", "simd", "workgroup")])
def test_a_body_that_keeps_its_left_operand(lowering):
  with forced(lowering): compare(lambda scan, x: scan(x, lambda a, b: 1. * a), uniform(21, 3))

def test_gradient_of_a_leaf_that_another_does_not_need():
  compare(lambda scan, a, b: scan((a, b), affine, 1)[0], gates(2, 3), uniform(2, 3))

def test_a_readout_that_needs_no_state_comes_before_one_that_does():
  a, b, g, s = (t.realize() for t in (Tensor.full((8, 3), .5), Tensor.ones(8, 3), Tensor.ones(8), Tensor.ones(8)))
  grads = Tensor.associative_scan((a, b), affine, 1, initial=(g, s))[1].sum().gradient(g, s)
  Tensor.realize(*grads)
  assert [grad.tolist() for grad in grads] == [[0] * 8, [.875] * 8]

def test_a_readout_of_a_variable_length_that_is_broadcast_again():
  starts, x = to_tensor(uniform(20, 2, 4, 2) > .5).realize(), to_tensor(uniform(20, 2, 4, 2, seed=1)).realize()
  def results(n):
    v = Tensor.associative_scan((starts[:n], x[:n]), segmented)[1]
    loss = (v - 3 * v.mean(2, keepdim=True)).sum()
    return loss, loss.gradient(x)[0]
  got, want = results(Variable("n", 1, 20).bind(9)), results(9)
  Tensor.realize(*got)
  for a, b in zip(got, want): np.testing.assert_allclose(to_numpy(a), to_numpy(b), atol=1e-4)

@pytest.mark.skipif(not supports(dtypes.bfloat16), reason="needs bfloat16")
def test_bfloat16_carries_swap_and_take_a_maximum():
  x = Tensor((a := np.float32(np.arange(3 * 8 * 16).reshape(3, 8, 16) % 5)).tolist(), dtype=dtypes.bfloat16).realize()
  last, _ = x.scan(lambda h, x: ((h[1], x.max(1, keepdim=True) * h[0]), None), (x[0], x[1]))
  same(last[1].float(), a[0] * a[0].max(1, keepdims=True) * a[2].max(1, keepdims=True))

def test_a_readout_reads_a_scan_of_constants():
  def program(scan, a, b):
    ramp = (Tensor.full((9, 1), .5, buffer=False) if isinstance(a, Tensor) else a.new_full((9, 1), .5)).cumsum(0)
    return (scan((a, b), affine)[1] * ramp).sum(1)
  compare(program, gates(9, 16), uniform(9, 16), order=0)

@pytest.mark.usefixtures("stale_memory")
def test_the_gradient_of_an_unused_leaf_is_zero():
  def program(scan, a, b, c, w): return scan((a, b * w, c), lambda l, r: (*affine(l[:2], r[:2]), r[0] * l[2] + r[2]), 2)[2]
  compare(program, gates(16, 70, 3), uniform(16, 70, 3), uniform(16, 70, 3, seed=1), uniform(1, 70, 1))

@pytest.mark.usefixtures("stale_memory")
def test_second_derivatives_beside_a_readout_times_zero():
  def program(scan, a, b, c, w):
    _, first, second = scan((a, b, c), lambda l, r: (*affine(l[:2], r[:2]), r[0] * l[2] + r[2]))
    return (second * second).sum(0), (first.flatten() @ w) * 0.
  compare(program, gates(257, 17), uniform(257, 17), uniform(257, 17, seed=1), uniform(257 * 17), order=2)

def test_a_division_in_a_step_that_is_not_selected():
  divisors = np.arange(9 * 16, dtype=np.int32).reshape(9, 16) % 3
  last, _ = Tensor(divisors).scan(lambda h, d: (h + (d != 0).where(12 // d, 0), None), Tensor.zeros(16, dtype=dtypes.int32))
  assert last.tolist() == [54] * 16

def test_the_gradient_of_a_scattered_maximum_finds_it():
  a, b, c = (to_tensor(uniform(5000, seed=seed)).realize() for seed in range(3))
  peaks = Tensor.zeros(500).scatter_reduce(0, (Tensor.arange(5000) % 500).clone(), a * b + c * c + (shift := Tensor.zeros(5000)), "amax", False)
  grad = peaks.sum().gradient(shift)[0]
  peaks.realize()
  assert to_numpy(grad).reshape(10, 500).sum(0).tolist() == [1] * 500

SAME_TERMS = {
  "constant": lambda A, h, w: (h * 0. + 1).sum(2),
  "one for each step": lambda A, h, w: (h * 0. + w).sum(2),
  "over the steps too": lambda A, h, w: (h * 0. + w).sum((1, 2)),
  "over the outer axis": lambda A, h, w: (h * 0. + w[:1]).sum(0),
  "a small leaf": lambda A, h, w: (A + h * 0.).sum(2),
  "a product": lambda A, h, w: (1 + h * 0. + w / 64).prod(2),
}

@pytest.mark.parametrize("name", SAME_TERMS)
def test_a_readout_whose_terms_are_all_the_same(name):
  def program(scan, a, b, w): return SAME_TERMS[name](*scan((a, b), affine, 1), w)
  compare(program, gates(4, 40, 1), uniform(4, 40, 64), uniform(4, 40, 1, seed=1), order=0)

def test_the_gradient_of_a_step_that_divides_integers():
  start = Tensor([1., 2])
  last, _ = Tensor([[1, 2], [2, 4]]).scan(lambda h, i: (h * (i % 3), None), start)
  assert last.sum().gradient(start)[0].tolist() == [2, 2]
