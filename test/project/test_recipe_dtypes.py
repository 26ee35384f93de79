"""Each recipe computes in float32 or wider, whatever it is given, and rounds its output once."""
import numpy as np
import pytest
from tinygrad import Context, Tensor, dtypes, nn
from extra.recipes import hmm, kalman, linear_attention, mamba, recurrent, returns, rnn, sampling, segmented
from test.scan_helpers import affine, gates, kernels, leaves, uniform
from test.scan_models import largest_buffer, with_gradients

pytestmark = pytest.mark.slow

N = 48

def with_weights(layer):
  """A layer as a function of its input and its weights, and values for those."""
  names = nn.state.get_state_dict(layer)
  def call(x, *weights):
    for name, weight in zip(names, weights):
      owner, _, field = name.rpartition(".")
      setattr(getattr(layer, owner) if owner else layer, field, weight)
    return layer(x)
  return call, [uniform(1, N, 4), *[uniform(*w.shape, seed=i) - 6 * (name == "log_rate") for i, (name, w) in enumerate(names.items())]]

def rnn_inputs(count): return [uniform(*shape, seed=i) for i, shape in enumerate([(1, N, 2), (2*count, 2), (2*count, 2), (2*count,), (2*count,)])]
def slow(*shape): return uniform(*shape, low=-.01, high=0)
def ends(): return Tensor(np.arange(N) % 20 == 19)

QKV = [uniform(1, 1, N, 2, seed=seed) * .7 for seed in range(3)]
MAMBA = [uniform(1, N, 2), -slow(1, N, 2), -gates(2, 3), uniform(1, N, 3), uniform(1, N, 3, seed=1), uniform(2)]
MINGRU = [uniform(1, N, 2) - 5, uniform(1, N, 2, seed=1)]
CHAIN = [uniform(3), uniform(3, 3), uniform(N, 3)]
KALMAN = [uniform(N, 1) + 5, gates(1, 1), -slow(1, 1), gates(1, 1), gates(1, 1), uniform(1), gates(1, 1)]

RECIPES = {
  "selective_scan": (mamba.selective_scan, MAMBA),
  "MambaBlock": with_weights(mamba.MambaBlock(4, state=2, expand=1)),
  "gated_linear_attention": (linear_attention.gated_linear_attention, [*QKV, slow(1, 1, N, 2)]),
  "gated_delta_rule": (linear_attention.gated_delta_rule, [*QKV, slow(1, 1, N, 1), -slow(1, 1, N, 1)]),
  "mlstm": (linear_attention.mlstm, [*QKV, uniform(1, 1, N, 1), slow(1, 1, N, 1)]),
  "mingru": (recurrent.mingru, MINGRU),
  "mingru_log": (recurrent.mingru_log, MINGRU),
  "diagonal_recurrence": (lambda *xs: recurrent.diagonal_recurrence(xs[:2], xs[2:]), [gates(2), uniform(2) / 9, *MINGRU]),
  "MinGRU": with_weights(recurrent.MinGRU(4)),
  "LRU": with_weights(recurrent.LRU(4)),
  "gru": (lambda x, *weights: rnn.gru(x, rnn.Weights(*weights)), rnn_inputs(3)),
  "lstm": (lambda x, *weights: rnn.lstm(x, rnn.Weights(*weights)), rnn_inputs(4)),
  "kalman_filter": (lambda y, *model: kalman.kalman_filter(kalman.Model(*model), y), KALMAN),
  "log_likelihood": (lambda y, *model: kalman.log_likelihood(kalman.Model(*model), y), KALMAN),
  "rts_smoother": (lambda means, covs, *model: kalman.rts_smoother(kalman.Model(*model), means, covs), [KALMAN[0], gates(N, 1, 1), *KALMAN[1:]]),
  "inverse": (kalman.inverse, [uniform(2, 2)]),
  "forward_backward": (hmm.forward_backward, CHAIN),
  "viterbi": (hmm.viterbi, CHAIN),
  "crf_loss": (lambda *xs: hmm.crf_loss(*xs, Tensor(np.arange(N) % 3)), CHAIN),
  "log_matmul": (hmm.log_matmul, [uniform(5, 5), uniform(5, 5, seed=1)]),
  "max_matmul": (hmm.max_matmul, [uniform(5, 5), uniform(5, 5, seed=1)]),
  "discounted_returns": (lambda rewards: returns.discounted_returns(rewards, ends(), .999), [uniform(N)]),
  "gae": (lambda rewards, values: returns.gae(rewards, values, ends(), .999, .99), [uniform(N), uniform(N + 1) + 50]),
  "top_p": (lambda logits, draws: sampling.top_p(logits, .9, .7, draws), [uniform(8, N), uniform(8, low=0)]),
  "segmented_scan": (lambda *xs: segmented.segmented_scan(xs, ends(), affine), [gates(N), uniform(N)]),
  "grouped_scan": (lambda x: segmented.grouped_scan(x, ends().int(), Tensor.add), [uniform(N)]),
  "segment_sum": (lambda x: segmented.segment_sum(x, ends().int(), 2), [gates(N)]),
}

def stored(array, dtype): return Tensor(array).cast(dtype).realize()
def empty(arrays, dtype): return [Tensor.empty(a.shape, dtype=dtype) for a in arrays]
def float_dtypes(ys): return {y.dtype for y in leaves(ys) if y.is_floating_point()}

def assert_rounded_once(run, arrays, dtype):
  narrow = [stored(a, dtype) for a in arrays]
  got, want = leaves(run(*narrow)), leaves(run(*[x.float().realize() for x in narrow]))
  assert float_dtypes(got) <= {dtype}
  Tensor.realize(*got, *want)
  exponent, mantissa = dtypes.finfo(dtype)
  for g, w in zip(got, want, strict=True):
    # half a unit in the last place, of a subnormal too, and a little for float32's own errors
    least = 2.**(1 - 2**(exponent - 1) - mantissa) + 2e-6 * np.abs(w.numpy()).max()
    np.testing.assert_allclose(g.numpy(), w.numpy(), rtol=2**-(mantissa + 1), atol=least)

@pytest.mark.parametrize("dtype", [dtypes.bfloat16, dtypes.half], ids=["bfloat16", "half"])
@pytest.mark.parametrize("name", RECIPES)
def test_against_float32(name, dtype): assert_rounded_once(*RECIPES[name], dtype)

def test_gradients_against_float32():
  run, arrays = RECIPES["gru"]
  assert_rounded_once(lambda *xs: run(*xs)[0].float().sum().gradient(*xs), arrays, dtypes.bfloat16)

@pytest.mark.parametrize("name", RECIPES)
def test_float64_stays(name):
  run, arrays = RECIPES[name]
  assert float_dtypes(run(*empty(arrays, dtypes.float64))) <= {dtypes.float64}

# the fn of a segmented scan decides for itself
@pytest.mark.parametrize("name", [name for name in RECIPES if name != "segmented_scan"])
def test_any_input_may_be_the_widest(name):
  run, arrays = RECIPES[name]
  for i, wide in enumerate(empty(arrays, dtypes.float64)):
    xs = empty(arrays, dtypes.bfloat16)
    assert float_dtypes(run(*xs[:i], wide, *xs[i+1:])) <= {dtypes.bfloat16, dtypes.float64}

def test_float64_tells_close_logits_apart():
  assert sampling.top_p(Tensor(np.array([1e9, 1e9 + 20, 0])), 1, uniform=Tensor(np.array(.9))).item() == 1

@pytest.mark.parametrize("gate_dtype", [dtypes.bfloat16, dtypes.float32], ids=["bfloat16", "float32"])
def test_a_gate_just_below_one(gate_dtype):
  ones, log_gate = stored(np.ones((1, 1, 4096, 1), np.float32), dtypes.bfloat16), stored(np.full((1, 1, 4096, 1), -2**-10, np.float32), gate_dtype)
  def total(factor): return (1 - factor**4096) / (1 - factor)
  gate = np.exp(-2**-10)
  for (y, state), want in [(linear_attention.gated_linear_attention(ones, ones, ones, log_gate), total(gate)),
                           (linear_attention.gated_delta_rule(ones, ones, ones, log_gate, -log_gate), total(gate * (1 - 2**-10)) / 1024),
                           (mamba.selective_scan(ones[0], -log_gate[0], -ones[0, 0, :1], ones[0], ones[0]), total(gate) / 1024)]:
    assert y.numpy().flat[-1] == pytest.approx(want, rel=2**-8)

# how to run from a state and get the next one, and the shape of a state
RESUMED = {
  "selective_scan": (lambda state, *xs: mamba.selective_scan(*xs, state)[1], (1, 2, 3)),
  "gated_linear_attention": (lambda state, *xs: linear_attention.gated_linear_attention(*xs, state)[1], (1, 1, 2, 2)),
  "gated_delta_rule": (lambda state, *xs: linear_attention.gated_delta_rule(*xs, state)[1], (1, 1, 2, 2)),
  "mingru": (lambda state, *xs: recurrent.mingru(*xs, state), (1, 2)),
  "mingru_log": (lambda state, *xs: recurrent.mingru_log(*xs, state), (1, 2)),
  "diagonal_recurrence": (lambda state, *xs: recurrent.diagonal_recurrence(xs[:2], xs[2:], (state, state))[1], (1, 2)),
  "gru": (lambda state, x, *weights: rnn.gru(x, rnn.Weights(*weights), state)[1], (1, 2)),
  "lstm": (lambda state, x, *weights: rnn.lstm(x, rnn.Weights(*weights), (state.cast(x.dtype), state))[1][1], (1, 2)),
}

@pytest.mark.parametrize("name", RESUMED)
def test_a_float32_state_comes_back_as_float32(name):
  run, shape = RESUMED[name]
  assert run(Tensor.empty(shape), *empty(RECIPES[name][1], dtypes.bfloat16)).dtype == dtypes.float32

@pytest.mark.parametrize("name", ["selective_scan", "gated_delta_rule", "lstm"])
def test_a_float32_state_is_never_rounded(name):
  run, shape = RESUMED[name]
  state, xs = stored(gates(*shape), dtypes.bfloat16).float().realize(), [stored(a, dtypes.bfloat16) for a in RECIPES[name][1]]
  got, want = run(state, *xs), run(state, *[x.float().realize() for x in xs])
  np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-5, atol=1e-6)

@pytest.mark.parametrize("name", ["selective_scan", "gated_linear_attention"])
def test_narrow_states_are_never_stored(name):
  n = 2048  # long enough for the threads' workspace not to count
  attention = [(1, 2, n, 32)] * 3 + [(1, 2, n, 1)]
  shapes = [(1, n, 64), (1, n, 64), (64, 32), (1, n, 32), (1, n, 32)] if name == "selective_scan" else attention
  xs = [Tensor.empty(shape, dtype=dtypes.bfloat16) for shape in shapes]
  with Context(NUM_CPU_THREADS=2): assert largest_buffer(*with_gradients(RECIPES[name][0](*xs), xs)) <= n * 64 * 32 // 16

@pytest.mark.parametrize("name,most", [("selective_scan", 3), ("gated_linear_attention", 4), ("gated_delta_rule", 1), ("mingru", 1), ("gru", 1),
                                       ("lstm", 1), ("gae", 1), ("kalman_filter", 3), ("rts_smoother", 2), ("forward_backward", 3)])
def test_casts_add_no_kernels(name, most):
  run, arrays = RECIPES[name]
  assert len(kernels(*leaves(run(*empty(arrays, dtypes.float32))))) <= most

def test_viterbi_on_narrow_unsigned_scores():
  score, path = hmm.viterbi(*[Tensor(x, dtype="uint8") for x in ([0, 0], [[200, 0], [0, 200]], [[100, 90], [0, 100], [0, 100]])])
  assert (score.dtype, score.item(), path.tolist()) == (dtypes.uint32, 690, [1, 1, 1])
