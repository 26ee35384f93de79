"""What shares a SIMD register: the steps of a lane, or lanes that are not neighbours."""
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.scan import kernel
from tinygrad.uop.ops import AxisType, Ops
from test.scan_helpers import add, affine, append_digits, compare, complex_affine, complex_mul, gates, ints, kernels, scan_kernels, mul, programs
from test.scan_helpers import segmented, uniform

pytestmark = pytest.mark.skipif(type(Device.default.renderer) is not ClangRenderer, reason="needs clang")

def source(y): return next(u.arg for u in programs(y)[-1].src[0].src if u.op is Ops.SOURCE)
def is_simd(y): return "ext_vector_type(" in source(y)

def test_a_cache_line_of_lanes_takes_whole_registers():
  code = source(Tensor.empty(2**10, 16).associative_scan(mul))
  assert all(text in code for text in ("ext_vector_type(16)", "min_vector_width(512)", "_Alignas(64)"))

@pytest.mark.parametrize("fn", [add, mul, Tensor.maximum])
def test_only_along_the_contiguous_axis(fn):
  assert takes_the_network(Tensor.empty(99, 1000).associative_scan(fn, 1))
  assert not takes_the_network(Tensor.empty(1000, 999).associative_scan(fn, 0))

@pytest.mark.parametrize("shape,axis", [((2**22,), 0), ((1024, 4096), 1), ((4096, 1024), 0), ((4099, 1021), 0), ((64, 2730, 12), 1)])
@pytest.mark.parametrize("fn", [add, mul])
def test_no_layout_is_left_to_the_compiler(fn, shape, axis): assert is_simd(Tensor.empty(shape).associative_scan(fn, axis))

@pytest.mark.parametrize("rows,want", [(128, True), (127, False)])
def test_a_body_that_selects_takes_the_network_on_many_rows(rows, want):
  assert takes_the_network(Tensor.associative_scan((Tensor.empty(rows, 1024) > 0, *[Tensor.empty(rows, 1024)] * 2), resetting, 1)[2]) == want

def resetting(l, r): return l[0] | r[0], r[0].where(r[1], l[1] * r[1]), r[0].where(r[2], l[2] * r[1] + r[2])

DIVISIONS = {"floor": lambda a, b: a // b, "mod": lambda a, b: a % b}

@pytest.mark.parametrize("name", DIVISIONS)
@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.int64])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_division_that_is_not_selected_does_not_fault(name, dtype, axis):
  divisor, dividend = (np.arange(100 * 64).reshape(100, 64) % 5 - 2).astype(dtype), np.full((100, 64), np.iinfo(dtype).min or 99, dtype)
  counts = (divisor != 0) & (divisor != -1)
  d, n = Tensor(divisor).realize(), Tensor(dividend).realize()
  got = ((d != 0) & (d.int() != -1)).where(DIVISIONS[name](n, d), 0).associative_scan(add, axis)
  np.testing.assert_array_equal(got.numpy(), np.where(counts, DIVISIONS[name](dividend, np.where(counts, divisor, 1)), 0).cumsum(axis, dtype))

@pytest.mark.parametrize("threads,count", [(1, 1), (2, 1), (8, 3)])
def test_a_long_sum_is_one_pass_unless_many_threads_would_idle(threads, count):
  with Context(NUM_CPU_THREADS=threads): assert len(scan_kernels(Tensor.empty(2**25).associative_scan(add))) == count

@pytest.mark.parametrize("n", [8, 9, 15, 64, 71])
@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_around_a_register(n, reverse):
  compare(lambda scan, a, b: scan((a, b), affine, 1, reverse)[1], gates(3, n), uniform(3, n))
  compare(lambda scan, f, x: scan((f, x), segmented, 1, reverse), uniform(3, n) > .5, ints(3, n))

def test_operands_keep_their_order():
  assert Tensor.associative_scan((Tensor([1, 2, 3, 4, 5, 6, 7, 8, 9]), Tensor([10] * 9)), append_digits)[0][-2:].tolist() == [12345678, 123456789]

def test_chunks_of_a_sum_join_exactly():
  x = uniform(2**20 + 3, low=0) * (uniform(2**20 + 3, seed=1) > 0)
  with Context(NUM_CPU_THREADS=8): y = Tensor(x).associative_scan(add).numpy()
  assert ((steps := np.diff(y)) >= 0).all() and (steps[x[1:] == 0] == 0).all()
  np.testing.assert_allclose(y, x.astype(np.float64).cumsum(), rtol=4e-7)

LONG = 2**12

def complex_scan(*shape): return Tensor.associative_scan(tuple(Tensor.empty(shape) for _ in range(4)), complex_affine, 1)[2]

def takes_the_network(y):
  with Context(SCACHE=0), mock.patch.object(kernel, "simd_turn", side_effect=kernel.simd_turn) as spy: kernels(y)
  return spy.called

@pytest.mark.parametrize("shape,want", [((1, LONG), True), ((2, LONG), True), ((3, LONG), False), ((2, LONG - 1), False)])
def test_a_heavy_body_needs_few_long_lanes(shape, want): assert is_simd(complex_scan(*shape)) == want

@pytest.mark.parametrize("lanes,threads,count", [(1, 2, 1), (1, 3, 3), (2, 4, 1), (2, 8, 3), (3, 2, 1), (3, 8, 3)])
def test_a_heavy_body_is_one_pass_unless_many_threads_would_idle(lanes, threads, count):
  with Context(NUM_CPU_THREADS=threads): assert len(scan_kernels(complex_scan(lanes, 2**20))) == count

@pytest.mark.parametrize("small_stack", [False, True])
def test_a_heavy_body_needs_stack_probes(small_stack):
  with mock.patch.object(Machine, "small_stack", small_stack): assert takes_the_network(complex_scan(1, LONG)) != small_stack

def test_a_costly_body_stays_off_the_network(): assert not takes_the_network(Tensor.empty(LONG).associative_scan(Tensor.logaddexp))

def modular(l, r, modulus): return l[0] * r[0] % modulus, (l[1] * r[0] + r[1]) % modulus
def polynomial(l, r): return sum(l * k + r for k in range(2, 30))

def test_a_heavy_body_must_vectorize():
  x, modulus = Tensor.empty(LONG, dtype="int32"), Tensor.empty(1, dtype="int32")
  assert is_simd(Tensor.associative_scan((x, x + 1), lambda l, r: modular(l, r, 1009))[1])
  assert not is_simd(Tensor.associative_scan((x, x + 1), lambda l, r: modular(l, r, modulus))[1])
  assert not is_simd(Tensor.empty(LONG).associative_scan(polynomial))

@pytest.mark.parametrize("shape,reverse", [((1, LONG), False), ((2, LONG + 3), True)])
def test_a_heavy_body_against_a_loop(shape, reverse):
  arrays = gates(*shape) * .9, uniform(*shape) * .3, uniform(*shape, seed=2), uniform(*shape, seed=3)
  compare(lambda scan, *xs: scan(xs, complex_affine, 1, reverse)[2:], *arrays)

@pytest.mark.parametrize("angle", [.01, .3, 1, 2.5])
def test_a_constant_rotation_drifts_within_its_bound(angle):
  z = np.full(2**16, np.exp(1j * angle), np.complex64)
  real, imag = Tensor.associative_scan((Tensor(z.real.copy()), Tensor(z.imag.copy())), complex_mul)
  np.testing.assert_allclose(real.numpy() + 1j * imag.numpy(), z.astype(np.complex128).cumprod(), rtol=4e-8 * len(z))

# ***** a costly step is vectorized across lanes that are not neighbours *****

def decaying(scan, g, x, reverse=False): return scan((g, x), lambda l, r: (l[0] + r[0], r[0].exp() * l[1] + r[1]), 1, reverse)[1].tanh()

@pytest.mark.parametrize("shape", [(1, 99, 1), (12, 99, 1), (64, 99, 2), (3, 99, 7)])
def test_the_simd_loop_is_whole_and_touches_no_buffer(shape):
  (call,) = scan_kernels(decaying(Tensor.associative_scan, Tensor.empty(shape), Tensor.empty(shape)))
  nodes = call.src[0].toposort()
  def simd_loops(u): return [r for r in u.ranges if r.arg[-1] is AxisType.SIMD]
  assert {r.vmax + 1 for u in nodes if u.op is Ops.EXP2 for r in simd_loops(u)} == {8 * shape[2]}
  assert not any(simd_loops(u) for u in nodes if u.op is Ops.INDEX and u.src[0].op is Ops.PARAM)

@pytest.mark.parametrize("shape", [(1, 3, 1), (3, 40, 1), (12, 41, 1), (17, 9, 5), (2, 2**13 + 1, 2)])
@pytest.mark.parametrize("reverse", [False, True])
def test_values(shape, reverse): compare(lambda scan, *xs: decaying(scan, *xs, reverse), uniform(*shape, high=0), uniform(*shape, seed=1))
