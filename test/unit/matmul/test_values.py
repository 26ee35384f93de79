"""A CPU's matmul kernel against float64."""
import numpy as np
import pytest
from tinygrad import Context, Tensor, TinyJit, Variable, dtypes
from test.matmul_helpers import in_miniature, matmul_kernels, with_vectors
from test.scan_helpers import compare, devices, same, supports, to_numpy, to_tensor, uniform

pytestmark = with_vectors

def check(program, *arrays, order=0, **sizes):
  with in_miniature(**sizes): compare(lambda _, *xs: program(*xs), *arrays, order=order)

def stored_as(layout, *shape): return (uniform(*shape[::-1]), lambda x: x.T) if layout == "T" else (uniform(*shape), lambda x: x)

@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@pytest.mark.parametrize("rows,depth,columns", [(53, 37, 75), (3, 41, 70), (1, 41, 70), (45, 9, 5)])
def test_any_transposition_and_ragged_size(layout, rows, depth, columns):
  (x, left), (w, right) = stored_as(layout[0], rows, depth), stored_as(layout[1], depth, columns)
  check(lambda x, w: left(x) @ right(w), x, w)

def test_the_panels_of_avx512(): check(lambda x, w: x @ w.T, uniform(29, 37), uniform(75, 37), register_bytes=64)

def test_at_its_own_sizes():
  x, w = uniform(1031, 259), uniform(259, 263)
  assert len(matmul_kernels(to_tensor(x) @ to_tensor(w))) == 1
  np.testing.assert_allclose(to_numpy(to_tensor(x) @ to_tensor(w)), x.astype(np.float64) @ w, atol=5e-5)

PROGRAMS = {
  "a layer": (lambda x, w, b: (x @ w.T + b).tanh() * 2, (3, 11, 20), (18, 20), (18,)),
  "batches that broadcast": (lambda x, w: x @ w, (2, 1, 9, 17), (3, 17, 19)),
  "rows of a slice": (lambda x, w: x[:, 1:, 2:] @ w, (3, 8, 21), (19, 17)),
  "heads": (lambda x, w: (x @ w).reshape(2, 9, 3, 8).transpose(1, 2) * 3, (2, 9, 17), (17, 24)),
  "two of them added": (lambda x, w, u: x @ w + (x @ u).relu() @ w, (13, 17), (17, 18), (17, 17)),
}

@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
  program, *shapes = PROGRAMS[name]
  check(program, *[uniform(*shape, seed=i) for i, shape in enumerate(shapes)], order=1)

@pytest.mark.parametrize("after", [lambda y: y[:, -1], lambda y: y.flatten() + 1, lambda y: y[1, 2:, 3:20]], ids=["last row", "flat", "window"])
def test_views_of_the_result(after): check(lambda x, w: after(x @ w), uniform(2, 9, 17), uniform(17, 24))

@pytest.mark.parametrize("batch", [1, 3])
def test_a_variable_count_of_rows_and_depth(batch):
  x, w = uniform(batch, 40, 17), uniform(17, 19)
  @TinyJit
  def run(x, w, n):
    y = x[:, :n] @ w
    return y.pad_to(y.max_shape).contiguous(), (y[..., None] * x[:, :n, None]).sum((0, 1))
  with in_miniature():
    xs = to_tensor(x).realize(), to_tensor(w).realize()
    assert len(matmul_kernels(*run.fxn(*xs, Variable("n", 0, 40).bind(2)))) == 2
    for n in 7, 40, 1, 23, 0:
      y, outer = run(*xs, Variable("n", 0, 40).bind(n))
      np.testing.assert_allclose(to_numpy(y)[:, :n], x[:, :n] @ w, atol=1e-5)
      np.testing.assert_allclose(to_numpy(outer), np.einsum("bnc,bnd->cd", x[:, :n] @ w, x[:, :n]), atol=1e-4)

def test_variable_columns():
  q, k = uniform(11, 17), uniform(40, 17)
  with in_miniature(): y = to_numpy((to_tensor(q) @ to_tensor(k)[:Variable("n", 1, 40).bind(21)].T).pad_to(11, 40))
  np.testing.assert_allclose(y[:, :21], q @ k[:21].T, atol=1e-5)

@pytest.mark.parametrize("dtype,tol", [(dtypes.half, 2**-11), (dtypes.bfloat16, 2**-8), (dtypes.float64, 1e-13)], ids=str)
@pytest.mark.parametrize("rows,layout", [(13, "T"), (2, "N")])
def test_other_floats_are_rounded_once(dtype, tol, rows, layout):
  if not supports(dtype): pytest.skip(f"needs {dtype}")
  weight, right = stored_as(layout, 37, 43)
  x, w = (to_tensor(a).cast(dtype).realize() for a in (uniform(rows, 37), weight))
  with in_miniature(): got = (x @ right(w)).realize()
  want = to_numpy(x.double()) @ right(to_numpy(w.double()))
  assert got.dtype == dtype
  np.testing.assert_allclose(to_numpy(got.double()), want, rtol=tol, atol=tol / 100)

def test_a_nan_stays_in_its_row():
  x, w = uniform(13, 17), uniform(17, 19)
  x[5, 3] = np.nan
  with in_miniature(): same(to_tensor(x) @ to_tensor(w), x @ w)

@pytest.mark.parametrize("update", [lambda x, w: x @ w, lambda x, w: x + x @ w, lambda x, w: (x @ w).T + x], ids=["alone", "added", "transposed"])
def test_assigned_to_its_operand(update):
  x, w = uniform(19, 19), uniform(19, 19, seed=1)
  with in_miniature(): got = (t := to_tensor(x).realize()).assign(update(t, to_tensor(w))).realize()
  np.testing.assert_allclose(to_numpy(got), update(x, w), atol=1e-5)

def test_its_operand_is_assigned_meanwhile():
  x, w = uniform(19, 19), uniform(19, 19, seed=1)
  with in_miniature():
    before = (t := to_tensor(x).realize()) @ to_tensor(w)
    np.testing.assert_allclose(to_numpy(before + t.assign(t * 2)), x @ w + 2 * x, atol=1e-5)

@pytest.mark.parametrize("axes", [(0, None), (None, 1), (1, 0)])
def test_sharded(axes):
  arrays = uniform(18, 20), uniform(20, 36)
  with in_miniature(): y = to_numpy(Tensor.matmul(*[to_tensor(a).shard(devices(2), axis) for a, axis in zip(arrays, axes)]))
  np.testing.assert_allclose(y, np.matmul(*arrays), atol=1e-5)

def test_the_bits_do_not_depend_on_the_threads():
  x, w = to_tensor(uniform(67, 300)).realize(), to_tensor(uniform(300, 130)).realize()
  def on(threads):
    with Context(NUM_CPU_THREADS=threads): return to_numpy(x @ w)
  np.testing.assert_array_equal(on(1), on(3))
