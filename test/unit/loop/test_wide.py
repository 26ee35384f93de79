"""Steps with large weights: their matmuls move out of the loop, or read a packed copy, or are shared by the threads."""
import contextlib, functools
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, Variable
from tinygrad.schedule import loop
from tinygrad.schedule.kernel import assign
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.loop import share, wide
from test.loop_helpers import compare_scan, gru, loop_kernels, python_while, rnn
from test.matmul_helpers import in_miniature, matmul_kernels, with_vectors
from test.scan_helpers import compare, kernels, same, to_numpy, to_tensor, uniform
from test.scan_models import largest_buffer

empty, scan = Tensor.empty, Tensor.scan

@contextlib.contextmanager
def all_wide(shared=False):
  with (in_miniature(), mock.patch.object(wide, "LARGE_WEIGHT", 64), mock.patch.object(assign, "FEWEST_PRODUCTS", 0),
        mock.patch.object(share, "SHARED_BYTES", 1 if shared else 2**40), mock.patch.object(loop, "in_stages", wraps=share.in_stages) as in_stages):
    yield
  assert in_stages.called == (shared and Machine(Device.DEFAULT).has_vectors)

def two_layers(scan, x, h, w, u):
  def step(h, x): return (h := ((h @ w + x).tanh() @ u).tanh()), (h @ u.T).relu() + x
  return scan(x, step, h, 1, True)

@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("batch", [1, 5])
def test_a_gru(batch, shared):
  with all_wide(shared): compare_scan(functools.partial(gru, axis=1), uniform(batch, 6, 9), uniform(batch, 11), uniform(9, 33), uniform(11, 33) / 3)

@pytest.mark.parametrize("shared", [False, True])
def test_two_layers_and_a_readout_in_reverse(shared):
  with all_wide(shared): compare_scan(two_layers, uniform(3, 5, 17), uniform(3, 17), uniform(17, 17) / 3, uniform(17, 17, seed=1) / 3)

def test_second_order():
  with all_wide(): compare_scan(rnn, uniform(4, 2, 16), uniform(2, 16), uniform(16, 16) / 3, order=2)

def test_with_checkpoints():
  def last(scan, x, h, w): return scan(x, lambda h, x: ((h @ w + x).tanh(), None), h)[0]
  with all_wide(): compare_scan(last, uniform(70, 1, 1), uniform(3, 17), uniform(17, 17) / 3)

def test_in_a_while_loop():
  def program(run): return lambda _, h, w: run(h, lambda h: (h * h).sum(1) > .1, lambda h: (h @ w).tanh(), max_steps=9)
  with all_wide(): compare(program(Tensor.while_loop), uniform(3, 17), uniform(17, 17) / 4, reference=program(python_while))

@pytest.mark.parametrize("shared", [False, True])
def test_a_variable_length(shared):
  x, *others = [to_tensor(a).realize() for a in (uniform(9, 2, 9), uniform(2, 11), uniform(9, 33), uniform(11, 33) / 3)]
  def results(n): return (last := gru(scan, x[:n], *others)[0]), *last.sum().gradient(x, *others)
  with all_wide(shared): got = list(map(to_numpy, results(Variable("n", 1, 9).bind(5))))
  for g, w in zip(got, results(5)): np.testing.assert_allclose(g, to_numpy(w), atol=1e-5)

@pytest.mark.parametrize("width", [33, 100])
def test_a_readout_of_a_length_that_may_be_zero(width):
  x, w = uniform(5, 4, width), uniform(width, width)
  weight = to_tensor(w).realize()
  ys = to_tensor(x)[:Variable("n", 0, 5).bind(2)].scan(lambda h, x: (h + x, (h + x) @ weight), Tensor.zeros(4, width))[1]
  np.testing.assert_allclose(to_numpy(ys.pad_to(5, 4, width))[:2], x[:2].cumsum(0) @ w, atol=1e-4)

def test_a_matmul_of_the_unused_last_carry_passes_no_nan():
  x = uniform(3, 16, 16)
  x[-1] = np.nan
  xs, h = to_tensor(x), to_tensor(uniform(16, 16, seed=1))
  same(xs.scan(lambda h, x: (h @ x, h), h)[1].sum().gradient(h)[0], np.ones((16, 16)) @ (np.eye(16) + x[0] + x[0] @ x[1]).T)

# ***** schedules *****

def wide_gru(batch, steps=32, width=256):
  xs = empty(steps, batch, width), empty(batch, width), empty(width, 3 * width), empty(width, 3 * width)
  return (y := gru(scan, *xs)[1]), *y.gradient(*xs, gradient=empty(y.shape))

@with_vectors
def test_only_the_recurrent_matmuls_stay_in_the_loops():
  """The input's projection and its gradient move out, and so do the gradients of both weights. None is computed twice."""
  with Context(NUM_CPU_THREADS=2): assert (len(loop_kernels(*wide_gru(16))), len(matmul_kernels(*wide_gru(16)))) == (2, 4)

@with_vectors
def test_threads_share_the_step_of_one_lane():
  def counts(threads):
    with Context(NUM_CPU_THREADS=threads): return len(matmul_kernels(wide_gru(1, width=512)[0]))
  assert (counts(1), counts(2)) == (1, 2)

@with_vectors
def test_a_weight_is_packed_once():
  with Context(NUM_CPU_THREADS=1): assert len(kernels(rnn(scan, empty(9, 8, 256), empty(8, 256), empty(256, 256).T)[1])) == 2

@pytest.mark.parametrize("steps,features", [(999, 8), (2**14, 512)], ids=["far larger than its input", "huge"])
def test_a_projection_that_is_not_stored(steps, features):
  last = empty(steps, 8, features).scan(lambda h, x, w=empty(features, 4096): ((h + x @ w).tanh(), None), empty(8, 4096))[0]
  assert largest_buffer(last) <= steps * 8 * 4096 // 8

def test_a_large_state_with_a_small_readout_is_not_stored():
  ys = empty(999, 8, 1).scan(lambda h, x, w=empty(4096, 2): (h / 2 + x, (h * x) @ w), empty(8, 4096))[1]
  assert largest_buffer(ys) < 999 * 8 * 4096 // 16
