"""The recipes on infinite, singular, badly scaled, symbolic and bad input."""
import numpy as np
import pytest
import torch
from tinygrad import Tensor, TinyJit, Variable
from extra.recipes import hmm, kalman, linear_attention, mamba, recurrent, returns, rnn, sampling, segmented
from test.scan_helpers import compare, devices, leaves, rotations, uniform

pytestmark = pytest.mark.slow

INF, NAN = np.inf, np.nan

def close(got, want, tol=1e-5): np.testing.assert_allclose(got.numpy(), want, rtol=tol, atol=tol)
def floats(*arrays): return [Tensor(np.float32(a)) for a in arrays]

def kalman_loop(y, F, Q, H, R, mean, cov):
  """The textbook filter and smoother, in float64 and with pseudo-inverses."""
  def pinv(m): return np.linalg.pinv(m, 1e-13, hermitian=True)
  y, F, Q, H, R, mean, cov = (np.float64(np.float32(a)) for a in (y, F, Q, H, R, mean, cov))
  F, Q = (np.broadcast_to(m, (len(y), *cov.shape)) for m in (F, Q))
  filtered = []
  for t, seen in enumerate(y):
    if t: mean, cov = F[t] @ mean, F[t] @ cov @ F[t].T + Q[t]
    gain = cov @ H.T @ pinv(H @ cov @ H.T + R)
    filtered.append((mean := mean + gain @ (seen - H @ mean), cov := cov - gain @ H @ cov))
  smoothed = filtered[-1:]
  for t in range(len(y) - 1, 0, -1):
    (mean, cov), (later_mean, later_cov) = filtered[t-1], smoothed[0]
    gain = cov @ F[t].T @ pinv(F[t] @ cov @ F[t].T + Q[t])
    # Joseph's form, since a diffuse prior is too much for the plain one even in float64
    kept = np.eye(len(cov)) - gain @ F[t]
    smoothed.insert(0, (mean + gain @ (later_mean - F[t] @ mean), kept @ cov @ kept.T + gain @ (Q[t] + later_cov) @ gain.T))
  return [np.array(x) for results in (filtered, smoothed) for x in zip(*results)]

class TestKalman:
  # the tests share their shapes, and so their kernels
  y = [[1], [2], [3.5], [4]]

  def run(self, y, *matrices):
    model = kalman.Model(*floats(*matrices))
    filtered = kalman.kalman_filter(model, *floats(y))
    Tensor.realize(*(results := (*filtered, *kalman.rts_smoother(model, *filtered))))
    return results

  def check(self, *arrays):
    for got, want in zip(results := self.run(*arrays), kalman_loop(*arrays), strict=True):
      np.testing.assert_allclose(got.numpy(), want, rtol=1e-4, atol=1e-6)
    return results

  @pytest.mark.parametrize("unused", [1, NAN])
  def test_f_by_step_leads_to_its_step(self, unused):
    close(self.run([[1], [2]], [[[unused]], [[2]]], [[[unused]], [[1]]], [[1]], [[1]], [0], [[1]])[2], [[.75], [1.75]])

  def test_matrices_by_step(self):
    noise = uniform(4, 2, 2, seed=1)
    self.check(self.y, uniform(4, 2, 2), noise @ noise.swapaxes(1, 2), [[1, .5]], [[.3]], [0, 1], np.eye(2))

  @pytest.mark.parametrize("prior", [1e3, 1e6, 1e8])
  def test_a_diffuse_prior(self, prior):
    # at 1e8 the loop in float64 is the less exact of the two
    run = self.check if prior < 1e8 else self.run
    covs = run(self.y, [[1, 1], [0, 1]], .01 * np.eye(2), [[1, 0]], [[.01]], [0, 0], prior * np.eye(2))[3]
    assert covs.numpy()[0, 1, 1] == pytest.approx(.0098214, rel=1e-4)

  def test_a_known_state(self):
    assert self.check([[1], [2]], [[1]], [[0]], [[1]], [[1]], [3], [[0]])[2].tolist() == [[3], [3]]

  def test_a_certain_observation_adds_nothing(self):
    arrays = [[3], [3]], [[1]], [[0]], [[1]], [[0]], [3], [[0]]
    assert self.check(*arrays)[2].tolist() == [[3], [3]]
    assert kalman.log_likelihood(kalman.Model(*floats(*arrays[1:])), *floats(arrays[0])).item() == 0

  @pytest.mark.parametrize("F,Q,H,R,cov", [
    pytest.param([[.5, .3], [1, 0]], [[1.3, 0], [0, 0]], [[1, 0]], [[0]], [[2.3, .9], [.9, 2.3]], id="AR(2)"),
    pytest.param([[.5, .3], [1, 0]], [[1.3, 0], [0, 0]], [[1.7, 0]], [[0]], [[0, 0], [0, 1]], id="AR(2) from a known start"),
    pytest.param([[.6, 1], [0, 0]], [[1, .5], [.5, .25]], [[1, 0]], [[0]], np.eye(2), id="ARMA(1,1)"),
    pytest.param([[.9, 1], [0, 1]], [[.3, 0], [0, 0]], [[1, 0]], [[1]], [[1.7, 0], [0, 0]], id="a constant"),
    pytest.param([[.6, -.8], [.8, .6]], np.zeros((2, 2)), [[1, 0]], [[1]], [[1, 3], [3, 9]], id="a line that turns")])
  def test_singular_covariances(self, F, Q, H, R, cov): self.check(self.y, F, Q, H, R, [1 / H[0][0], 2], cov)

  def test_an_exact_observation_leaves_no_variance(self):
    for scale in uniform(8, low=.2, high=3):
      covs = self.check(self.y, [[.5, .3], [1, 0]], [[1.3, 0], [0, 0]], [[scale, 0]], [[0]], [0, 0], [[2.3, .9], [.9, 2.3]])[1]
      assert not covs.numpy()[:, 0].any()

  def test_rounding_does_not_grow_along_a_singular_series(self):
    F, direction = rotations(16, 3), uniform(16, 3, 1)
    _, covs, _, got = self.run(uniform(16, 200, 1), F[:, None], np.zeros((3, 3)), [[1, .5, -1]], [[1]], [0, 0, 0], direction @ direction.mT)
    # without noise, the first state is the last one turned back
    back = np.linalg.matrix_power(np.linalg.inv(np.float64(F)), 199)
    np.testing.assert_allclose(got.numpy()[:, 0], back @ covs.numpy()[:, -1] @ back.mT, atol=1e-4)

  def test_a_nan_in_the_model_is_not_hidden(self):
    assert np.isnan(self.run([[1], [2]], [[1]], [[NAN]], [[1]], [[1]], [0], [[1]])[2].numpy()).all()

  def test_smoother_on_sharded_steps(self):
    arrays = self.y, [[.9]], [[1]], [[1]], [[1]], [0], [[1]]
    means, covs, want, _ = kalman_loop(*arrays)
    model = kalman.Model(*[x.shard(devices(2)) for x in floats(*arrays[1:])])
    close(kalman.rts_smoother(model, *[x.shard(devices(2), 0) for x in floats(means, covs)])[0], want)

class TestMlstm:
  def loop(self, _, q, k, v, log_input, log_forget):
    cell, normalizer, ys = 0, 0, []
    for q_t, k_t, v_t, i, f in zip(*[x.unbind(2) for x in (q, k, v, log_input.exp(), log_forget.exp())]):
      cell, normalizer = f[..., None] * cell + (i * k_t)[..., None] * v_t[..., None, :], f * normalizer + i * k_t
      ys.append((q_t[..., None] * cell).sum(-2) / (q_t * normalizer).sum(-1, keepdim=True).abs().clamp(min=1))
    return torch.stack(ys, 2)

  @pytest.mark.parametrize("log_input,want", [([-INF, -INF, 0], [0, 0, 1]), ([-89, 0, 0], [0, 1, 1])])
  def test_on_ones(self, log_input, want):
    xs = [x.reshape(1, 1, 3, 1) for x in floats(*[[1, 1, 1]] * 3, log_input, [0, 0, 0])]
    grads = (y := linear_attention.mlstm(*xs)).sum().gradient(*xs)
    Tensor.realize(y, *grads)
    close(y.flatten(), want)
    assert all(np.isfinite(g.numpy()).all() for g in grads)

  def test_closed_gates_against_a_loop(self):
    q, k, v = (uniform(6, 1, 40, 2, low=0, seed=seed) for seed in range(3))
    log_input, log_forget = uniform(6, 1, 40, 1), uniform(6, 1, 40, 1, high=0)
    log_input[0, :, :20], log_input[1, :, ::2], log_input[2, :, :30], log_input[3] = -INF, np.finfo(np.float32).min, -89, -INF
    log_forget[:4, :, [0, 9, 10, 25]] = -INF
    # a memory that is too faint for float32 grows back, and a strong one gets no query
    log_input[4, :, :10], log_forget[4, :, :10] = [[-100]] + [[-INF]] * 9, 11
    log_input[5], q[5, :, 3] = 60, 0
    # the gradient to that query would be exp(60), and hide every other error
    def finite_part(run):
      def program(scan, q, *xs): return run(scan, q * (q != 0), *xs)
      return program
    compare(finite_part(lambda _, *xs: linear_attention.mlstm(*xs)), q, k, v, log_input, log_forget, reference=finite_part(self.loop), tol=1e-3)

  def test_no_query_of_a_strong_memory(self):
    xs = [x.reshape(1, 1, 3, 1) for x in floats([0, 1, 0], [1, 1, 1], [1, 1, 1], [200, 0, 0], [0, 0, 0])]
    close(linear_attention.mlstm(*xs).flatten(), [0, 1, 0])

class TestTopP:
  def drawn(self, logits, p=1, temperature=1):
    draws = [0, .1, .2, .3, .6, .7, 1 - 2**-24, 1]
    return sampling.top_p(*floats([logits] * 8), p, temperature, *floats(draws)).tolist()

  @pytest.mark.parametrize("logits,want", [([1, NAN, 2, -INF], [2] * 6 + [0] * 2), ([INF, 1, INF, -INF], [0] * 4 + [2] * 4),
                                           ([-INF, NAN, INF, 3e38], [2] * 8), ([-INF, NAN, -INF, NAN], [-1] * 8), ([-INF] * 4, [-1] * 8)])
  def test_nan_and_infinities(self, logits, want): assert self.drawn(logits) == want

  def test_p_applies_to_infinities(self): assert self.drawn([INF, 1, INF, -INF], p=.4) == [0] * 8

  @pytest.mark.parametrize("temperature,want", [(INF, {0, 2}), (1e-60, {2})])
  def test_extreme_temperatures(self, temperature, want): assert set(self.drawn([1, NAN, 2, -INF], temperature=temperature)) == want

class TestGae:
  @pytest.mark.parametrize("dones", [[0, 0, 0], [0, 1, 0]])
  @pytest.mark.parametrize("final_values", [10, [NAN, 10, INF]])
  def test_a_time_limit(self, dones, final_values):
    final = Tensor(final_values) if isinstance(final_values, list) else final_values
    close(returns.gae(*map(Tensor, ([1, 1, 1], [10, 10, 5, 5], dones)), .9, .8, truncated=Tensor([0, 1, 0]), final_values=final), [0, 0, .5])

  def test_time_limits_against_a_loop(self):
    dones, truncated = uniform(60, 3, seed=1) > .8, uniform(60, 3, seed=2) > .8
    def loop(_, rewards, values, final):
      advantage, found = 0, []
      for t in reversed(range(60)):
        done, cut = torch.tensor(dones[t]), torch.tensor(truncated[t])
        following = torch.where(cut, final[t], ~done * values[t+1])
        found.insert(0, advantage := rewards[t] + .9 * following - values[t] + .9 * .8 * ~(done | cut) * advantage)
      return torch.stack(found)
    def ours(_, rewards, values, final): return returns.gae(rewards, values, Tensor(dones), .9, .8, truncated=Tensor(truncated), final_values=final)
    compare(ours, uniform(60, 3), uniform(61, 3), uniform(60, 3, seed=3), reference=loop)

class TestVariableLength:
  @pytest.mark.parametrize("steps,rows", [(lambda n: n, lambda n: n + 1), (lambda n: n + 1, lambda n: n + 2)])
  def test_returns_and_gae(self, steps, rows):
    def run(n, rewards, values, dones):
      rewards, values, dones = rewards[:steps(n)], values[:rows(n)], dones[:steps(n)]
      cut = returns.gae(rewards, values, dones, .9, .8, truncated=rewards > .5, final_values=2 * rewards)
      return (returns.gae(rewards, values, dones, .9, .8) + 3 * cut + 5 * returns.discounted_returns(rewards, dones, .9)).sum()
    jitted, xs = TinyJit(run), [Tensor(a).realize() for a in (uniform(9), uniform(10), uniform(9, seed=1) > .5)]
    got = [jitted(Variable("n", 2, 8).bind(n), *xs).item() for n in (2, 8, 5)]
    assert got[-1] == pytest.approx(run(5, *xs).item(), rel=1e-5)

  def test_the_checks_of_other_recipes(self):
    n = Variable("n", 2, 8).bind(5)
    def short(*shape): return Tensor.empty(10, *shape)[:n + 1]
    # the same length, reached another way
    def cut(*shape): return Tensor.empty(10, *shape)[:n + 2][1:]
    def batched(x, rank): return x.reshape((1,) * rank + x.shape)
    one, chain = Tensor.empty(1, 1), (Tensor.empty(2), Tensor.empty(2, 2))
    model, qkv = kalman.Model(cut(1, 1), one, one, one, one[0], one), [batched(x, 2) for x in (short(2), cut(2), short(3))]
    results = [mamba.selective_scan(batched(short(2), 1), batched(cut(2), 1), chain[1], *[batched(cut(2), 1)] * 2)[0],
               linear_attention.gated_linear_attention(*qkv, batched(short(1), 2))[0], linear_attention.mlstm(*qkv, *[batched(short(1), 2)] * 2),
               linear_attention.gated_delta_rule(*qkv, *[batched(short(1), 2)] * 2)[0], recurrent.mingru(batched(short(2), 1), batched(cut(2), 1)),
               recurrent.diagonal_recurrence([batched(cut(2), 1)] * 2, (batched(short(2), 1), batched(cut(2), 1))),
               kalman.kalman_filter(model, short(1)), kalman.rts_smoother(model, short(1), cut(1, 1)),
               hmm.crf_loss(*chain, short(3, 2), cut(3).int(), cut().int()), sampling.top_p(short(4), .9, uniform=cut())]
    assert all(short().shape[0] in y.shape for y in leaves(results))

  def test_segment_sum(self):
    n = Variable("n", 1, 4).bind(3)
    assert segmented.segment_sum(Tensor([1, 2, 3, 4])[:n], Tensor([1, 0, 1, 9])[:n], 2).tolist() == [2, 4]

def gae(rewards, values, dones, **options): return returns.gae(rewards, values, dones, .9, .8, **options)
def gru(x, state): return rnn.gru(x, rnn.Weights(*[Tensor.empty(shape) for shape in ((6, 2), (6, 2), 6, 6)]), state)
def lstm(x, state): return rnn.lstm(x, rnn.Weights(*[Tensor.empty(shape) for shape in ((8, 2), (8, 2), 8, 8)]), state)
def filtered(y, *model): return kalman.kalman_filter(kalman.Model(*model), y)
def smoothed(means, covs, F): return kalman.rts_smoother(kalman.Model(*[F] * 6), means, covs)
QKV, MODEL = [(1, 2, 5, 3), (1, 2, 5, 3), (1, 2, 5, 4)], [(2, 2), (2, 2), (1, 2), (1, 1), (2,), (2, 2)]

@pytest.mark.parametrize("run,shapes,match", [
  (mamba.selective_scan, [(1, 5, 2), (1, 5, 2), (3, 2), (1, 5, 3), (1, 5, 3)], r"A must be \(width, n\), got \(3, 2\), but u has width = 2"),
  (mamba.selective_scan, [(5, 2), (5, 2), (2, 3), (5, 3), (5, 3)], "must have 3 axes"),
  (mamba.selective_scan, [(1, 0, 2), (1, 0, 2), (2, 3), (1, 0, 3), (1, 0, 3)], "at least one step"),
  (lambda x: mamba.MambaBlock(4)(x), [(5, 4)], r"x must have shape \(batch, length, 4\)"),
  (linear_attention.gated_linear_attention, [*QKV, (1, 2, 5)], "log_gate must be .* but k has keys = 3"),
  (linear_attention.gated_linear_attention, [*QKV, (2, 1, 1), (1, 2, 4, 3)], "state must be .* but v has values = 4"),
  (linear_attention.gated_delta_rule, [*QKV, (1, 2, 5, 1), (1, 2, 5)], "log_gate and beta must have shape"),
  (linear_attention.mlstm, [*QKV, (1, 2, 5, 3), (1, 2, 5, 1)], r"log_input must have shape \(1, 2, 5, 1\)"),
  (recurrent.mingru, [(1, 5, 2), (1, 4, 2)], r"candidate must broadcast to \(1, 5, 2\)"),
  (recurrent.mingru_log, [(1, 5, 2), (1, 5, 2), (1, 3)], r"state must broadcast to \(1, 2\)"),
  (lambda decay, x: recurrent.diagonal_recurrence((decay, decay), (x, x)), [(3,), (1, 5, 2)], "decay must broadcast"),
  (gru, [(3, 5, 2), (1, 3, 2)], r"state must have shape \(batch, hidden\) = \(3, 2\)"),
  (lstm, [(2, 5, 2), (2, 2)], r"pair \(h, cell\)"),
  (filtered, [(5, 1), (4, 2, 2), *MODEL[1:]], r"F must broadcast to \(5, 2, 2\), got \(4, 2, 2\)"),
  (filtered, [(5, 1), *MODEL[:2], (2,), *MODEL[3:]], "H must have shape"),
  (filtered, [(5, 1), *MODEL[:4], (3,), (2, 2)], "mean must broadcast"),
  (smoothed, [(5, 2), (4, 2, 2), (2, 2)], "means and covs must have shapes"),
  (smoothed, [(5, 2), (5, 2, 2), (4, 2, 2)], "F must broadcast"),
  (kalman.inverse, [(2, 3)], "must be square"),
  (gae, [(3,), (3,), (3,)], r"values must have \(4\), got \(3\)"),
  (gae, [(3, 2), (4, 2), (3, 1)], r"dones must have \(3, 2\)"),
  (gae, [(), (2,), ()], "axis of steps"),
  (lambda *xs: gae(*xs, truncated=xs[2]), [(3,), (4,), (3,)], "given together"),
  (lambda *xs: gae(*xs, final_values=1.), [(3,), (4,), (3,)], "given together"),
  (lambda *xs: gae(*xs, truncated=xs[1], final_values=1.), [(3,), (4,), (3,)], "truncated must have"),
  (lambda *xs: gae(*xs, truncated=xs[2], final_values=xs[1]), [(3,), (4,), (3,)], "final_values must have"),
  (lambda logits: sampling.top_p(logits, .9), [(2, 0)], "at least one token")])
def test_bad_input(run, shapes, match):
  with pytest.raises(ValueError, match=match): run(*[Tensor.empty(shape) for shape in shapes])

def test_a_batch_shares_its_covariances_in_the_smoother():
  model = kalman.Model(*floats([[1, 1], [0, 1]], np.eye(2), [[1, 0]], [[1]], [0, 0], np.eye(2)))
  means, covs = kalman.kalman_filter(model, Tensor(uniform(3, 5, 1)))
  shared, each = kalman.rts_smoother(model, means, covs[:1]), kalman.rts_smoother(model, means, covs)
  close(shared[0], each[0].numpy())
  close(shared[1], each[1].numpy()[:1])

def test_linear_attention_takes_groups_of_queries_and_of_heads():
  def run(q, k, v): return linear_attention.gated_linear_attention(*floats(q, k, v, [-.1]))[0]
  q, k, v = (uniform(2, 1, 2, 5, 3, seed=seed) for seed in range(3))
  close(run(q, k[0], v[0]), np.stack([run(group, k[0], v[0]).numpy() for group in q]))
  close(run(*[np.moveaxis(x, 0, 3) for x in (q, k, v)]), np.stack([run(*group).numpy() for group in zip(q, k, v)], 3))

def test_the_smoother_takes_a_number_for_q():
  model = kalman.Model(*floats([[1]], [[.5]], [[1]], [[1]], [0], [[1]]))
  filtered = kalman.kalman_filter(model, Tensor(uniform(5, 1)))
  close(kalman.rts_smoother(model._replace(Q=.5), *filtered)[0], kalman.rts_smoother(model, *filtered)[0].numpy())

def test_one_sequence_drives_a_batch_of_states():
  weights = rnn.Weights(*floats(*[uniform(*shape) for shape in ((6, 2), (6, 2), (6,), (6,))]))
  x, states = floats(uniform(1, 4, 2), uniform(3, 2))
  close(rnn.gru(x, weights, states)[0], rnn.gru(x.expand(3, 4, 2), weights, states)[0].numpy())

def test_the_return_of_a_lone_reward(): close(returns.discounted_returns(Tensor(2.), Tensor(False), .5, 6.), 5)
