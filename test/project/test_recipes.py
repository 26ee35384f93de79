"""Each recipe against an independent implementation."""
import contextlib, runpy, sys
import numpy as np
import pandas as pd
import pytest
import torch
from tinygrad import Context, Tensor, TinyJit, nn
from extra.recipes import hmm, kalman, linear_attention, mamba, recurrent, returns, rnn, sampling, segmented
from extra.recipes.associativity import check_associative
from test.scan_helpers import add, affine, compare, devices, gates, kernels, leaves, matmul, op_count, rotations, uniform
from test.scan_lowerings import forced
from test.scan_models import largest_buffer, with_gradients

pytestmark = pytest.mark.slow

def close(got, want, tol=1e-4): np.testing.assert_allclose(got.numpy(), want, rtol=tol, atol=tol)

class TestMamba:
  def inputs(self):
    return uniform(2, 19, 6), gates(2, 19, 6) / 3, -uniform(6, 4, low=0), uniform(2, 19, 4), uniform(2, 19, 4, seed=1), uniform(6), uniform(2, 6, 4)

  def test_values_and_gradients(self):
    def loop(_, u, dt, A, B, C, D, h):
      ys = []
      for t in range(u.shape[1]):
        h = torch.exp(dt[:, t, :, None] * A) * h + torch.einsum("bd,bd,bn->bdn", dt[:, t], u[:, t], B[:, t])
        ys.append(torch.einsum("bdn,bn->bd", h, C[:, t]) + D * u[:, t])
      return torch.stack(ys, 1), h
    compare(lambda _, *xs: mamba.selective_scan(*xs), *self.inputs(), reference=loop)

  def test_chunked_equals_whole(self):
    u, dt, A, B, C, D, _ = map(Tensor, self.inputs())
    state, parts = None, []
    for span in slice(0, 7), slice(7, 8), slice(8, 19):
      y, state = mamba.selective_scan(u[:, span], dt[:, span], A, B[:, span], C[:, span], D, state)
      parts.append(y.numpy())
    y, last = mamba.selective_scan(u, dt, A, B, C, D)
    close(y, np.concatenate(parts, 1))
    close(last, state.numpy())

  def test_block_matches_transformers(self):
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer
    torch.manual_seed(0)
    theirs, ours = MambaMixer(MambaConfig(hidden_size=24, state_size=8, num_hidden_layers=1), layer_idx=0).eval(), mamba.MambaBlock(24, state=8)
    for weight in theirs.parameters(): torch.nn.init.normal_(weight, std=.3)
    nn.state.load_state_dict(ours, {name: Tensor(weight.numpy()) for name, weight in theirs.state_dict().items()}, verbose=False)
    compare(lambda _, x: ours(x), uniform(2, 21, 24), reference=lambda _, x: theirs(x.float()))

  @pytest.mark.parametrize("with_state", [False, True])
  @pytest.mark.parametrize("backward", [False, True])
  def test_states_are_never_stored(self, with_state, backward):
    n = 1024  # long enough for the threads' workspace not to count
    xs = [Tensor.empty(s) for s in [(1, n, 256), (1, n, 256), (256, 16), (1, n, 16), (1, n, 16), (256,), (1, 256, 16)][:6 + with_state]]
    y, last = mamba.selective_scan(*xs)
    with Context(NUM_CPU_THREADS=2): calls = kernels(y, last, *(y.gradient(*xs, gradient=Tensor.empty(y.shape)) if backward else ()))
    assert max(b.numel() for call in calls for b in call.src[1:]) <= n * 256 * 16 // 16

class TestLinearAttention:
  @pytest.mark.parametrize("gate", [(2, 3, 21, 8), (2, 3, 21, 1), (3, 1, 1)], ids=["gated", "Mamba-2", "RetNet"])
  def test_against_a_loop(self, gate):
    def loop(_, q, k, v, log_gate, S):
      ys = []
      for t in range(q.shape[2]):
        S = log_gate.exp().expand(k.shape)[:, :, t, :, None] * S + k[:, :, t, :, None] * v[:, :, t, None]
        ys.append((q[:, :, t, :, None] * S).sum(-2))
      return torch.stack(ys, 2), S
    inputs = uniform(2, 3, 21, 8), uniform(2, 3, 21, 8, seed=1), uniform(2, 3, 21, 5), uniform(*gate, high=0), uniform(2, 3, 8, 5)
    compare(lambda _, *xs: linear_attention.gated_linear_attention(*xs), *inputs, reference=loop)

  def test_states_are_never_stored(self):
    xs = [Tensor.empty(2, 4, 512, 32) for _ in "qkvg"] + [Tensor.empty(2, 4, 32, 32)]
    assert largest_buffer(*with_gradients(linear_attention.gated_linear_attention(*xs), xs)) <= 2 * 4 * 512 * 32 * 32 // 16

  @pytest.mark.parametrize("resumed", [False, True])
  def test_gated_delta_rule(self, resumed):
    def loop(_, q, k, v, log_gate, beta, S=torch.zeros(2, 3, 8, 5).double()):
      ys = []
      for q_t, k_t, v_t, gate, rate in zip(*[x.unsqueeze(3).unbind(2) for x in (q, k, v, log_gate.exp(), beta)]):
        S = gate * (torch.eye(8) - rate * k_t.mT @ k_t) @ S + rate * k_t.mT @ v_t
        ys.append(q_t @ S)
      return torch.cat(ys, 2), S
    inputs = uniform(2, 3, 21, 8), uniform(2, 3, 21, 8, seed=1) / 3, uniform(2, 3, 21, 5), uniform(2, 3, 21, 1, high=0), uniform(2, 3, 21, 1, low=0)
    compare(lambda _, *xs: linear_attention.gated_delta_rule(*xs), *inputs, *[uniform(2, 3, 8, 5)] * resumed, reference=loop)

  def test_mlstm_stores_no_states(self):
    xs = [Tensor.empty(2, 4, 512, size) for size in (32, 32, 32, 1, 1)]
    assert largest_buffer(*with_gradients(linear_attention.mlstm(*xs), xs)) <= 2 * 4 * 512 * 32 * 32 // 16

  def test_mlstm_stays_in_range(self):
    def loop(_, q, k, v, log_input, log_forget):
      cell, normalizer, ys = 0, 0, []
      for q_t, k_t, v_t, i, f in zip(*[x.unbind(2) for x in (q, k, v, log_input.exp(), log_forget.exp())]):
        cell, normalizer = f[..., None] * cell + (i * k_t)[..., None] * v_t[..., None, :], f * normalizer + i * k_t
        ys.append((q_t[..., None] * cell).sum(-2) / (q_t * normalizer).sum(-1, keepdim=True).abs().clamp(min=1))
      return torch.stack(ys, 2)
    keys = [uniform(1, 2, 21, 8, low=0, seed=seed) for seed in (0, 1)]
    gates = uniform(1, 2, 21, 1, low=95, high=100), uniform(1, 2, 21, 1, high=0)  # exp(95) is no float32
    compare(lambda _, *xs: linear_attention.mlstm(*xs), *keys, uniform(1, 2, 21, 5), *gates, reference=loop, tol=1e-3)

class TestRecurrent:
  @pytest.mark.parametrize("form", [recurrent.mingru, recurrent.mingru_log])
  @pytest.mark.parametrize("state", ["none", "zero", "given"])
  def test_mingru(self, form, state):
    def loop(_, gate, candidate, h=None):
      h, hs = 0 if h is None else h, []
      for z, c in zip(gate.sigmoid().unbind(1), candidate.unbind(1)): hs.append(h := (1 - z) * h + z * torch.where(c >= 0, c + .5, c.sigmoid()))
      return torch.stack(hs, 1)
    zero = [Tensor.zeros(2, 5)] if state == "zero" else []
    given = [gates(2, 5)] if state == "given" else []
    compare(lambda _, *xs: form(*xs, *zero), uniform(2, 33, 5) * 6, uniform(2, 33, 5, seed=1) * 3, *given, reference=loop)

  def test_diagonal_recurrence(self):
    def loop(_, *parts):
      (decay, x, h), hs = (torch.complex(*parts[i:i+2]) for i in (0, 2, 4)), []
      for step in x.unbind(1): hs.append(h := decay * h + step)
      return torch.stack(hs, 1).real, torch.stack(hs, 1).imag
    arrays = [uniform(*shape, seed=seed) * .7 for shape in ((5,), (2, 33, 5), (2, 5)) for seed in (0, 1)]
    compare(lambda _, *xs: recurrent.diagonal_recurrence(xs[:2], xs[2:4], xs[4:]), *arrays, reference=loop)

  @pytest.mark.parametrize("layer", [recurrent.MinGRU, recurrent.LRU])
  def test_learns_to_recall(self, layer):
    Tensor.manual_seed(0)
    assert recurrent.train_recall(layer) == 1

@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("ours,theirs,states", [(rnn.gru, torch.nn.GRU, 1), (rnn.lstm, torch.nn.LSTM, 2)])
def test_rnn(ours, theirs, states, resumed):
  layer = theirs(5, 8, batch_first=True).double()
  names, shapes = zip(*[(name, weight.shape) for name, weight in layer.named_parameters()])
  def pack(state): return None if not state else state[0] if states == 1 else tuple(state)
  def reference(_, x, *rest):
    ys, last = torch.func.functional_call(layer, dict(zip(names, rest)), (x, pack([h[None] for h in rest[4:]])))
    return ys, [h[0] for h in leaves(last)]
  arrays = [uniform(*shape, seed=i) / 2 for i, shape in enumerate([(3, 9, 5), *shapes, *[(3, 8)] * states * resumed])]
  compare(lambda _, x, *rest: ours(x, rnn.Weights(*rest[:4]), pack(rest[4:])), *arrays, reference=reference)

def test_rnn_names_the_shapes_it_needs():
  with pytest.raises(ValueError, match=r"must have shapes \[\(24, 5\)"):
    rnn.gru(Tensor.empty(1, 2, 5), rnn.Weights(*[Tensor.empty(shape) for shape in ((32, 5), (32, 8), 32, 32)]))

class TestKalman:
  def smoothed(self, y, *matrices):
    from statsmodels.tsa.statespace.kalman_smoother import KalmanSmoother
    F, Q, H, R, mean, cov = (np.array(m, np.float64) for m in matrices)
    theirs = KalmanSmoother(len(H), len(F), transition=F, state_cov=Q, selection=np.eye(len(F)), design=H, obs_cov=R, tolerance=0)
    theirs.bind(np.ascontiguousarray(y))
    theirs.initialize_known(mean, cov)
    found = theirs.smooth()
    by_step = found.filtered_state, found.filtered_state_cov, found.smoothed_state, found.smoothed_state_cov
    return *[np.moveaxis(x, -1, 0) for x in by_step], found.llf

  def check(self, y, *matrices, dtype=np.float64, tol=1e-8):
    model = kalman.Model(*[Tensor(np.array(m, dtype)) for m in matrices])
    filtered = kalman.kalman_filter(model, seen := Tensor(y.astype(dtype)))
    got = (*filtered, *kalman.rts_smoother(model, *filtered), kalman.log_likelihood(model, seen))
    Tensor.realize(*got)
    for lane in np.ndindex(y.shape[:-2]):
      for g, w in zip(got, self.smoothed(y[lane], *matrices), strict=True): close(g[lane], w, tol)

  def nile(self):
    from statsmodels.datasets import nile
    return nile.load().data[["volume"]].to_numpy(), [[1]], [[1469.1]], [[1]], [[15099]], [1000], [[1e6]]
  def test_nile(self): self.check(*self.nile(), dtype=np.float32, tol=1e-4)
  def test_on_the_tree(self):
    y, *matrices = self.nile()
    with forced("tree"): self.check(y[:3], *matrices)

  def tracker(self):
    F, Q = np.kron([[1, .1], [0, 1]], np.eye(2)), np.kron([[1e-3 / 3, 5e-3], [5e-3, .1]], np.eye(2))
    return [np.float64(m) for m in (F, Q, np.eye(2, 4), [[.25, .1], [.1, .5]], [0, 0, 1, -1], np.eye(4))]
  def test_tracker(self): self.check(uniform(200, 2).astype(np.float64).cumsum(0), *self.tracker())

  def with_gaps(self, *shape): return np.where(uniform(*shape, seed=1) > .4, np.nan, uniform(*shape).astype(np.float64).cumsum(-2))
  def test_batches_with_missing_values(self): self.check(self.with_gaps(2, 3, 20, 2), *self.tracker())

  def test_matrices_by_step_and_sharded_steps(self):
    F, Q, R, y = (Tensor(x).reshape(4, *[1] * rank) for x, rank in (([9., 2, 1, 3], 2), ([9., 1, 0, 2], 2), ([1., 3, 2, 1], 2), ([2., 8, 0, 1], 1)))
    means, mean, cov = [], 0, 1
    for t, (f, q, r, seen) in enumerate(zip(*[x.flatten().tolist() for x in (F, Q, R, y)])):
      if t: mean, cov = f * mean, f * cov * f + q
      mean, cov = mean + cov / (cov + r) * (seen - mean), cov * r / (cov + r)
      means.append([mean])
    model = kalman.Model(*[x.shard(devices(2)) for x in (F, Q, Tensor([[1.]]), R, Tensor([0.]), Tensor([[1.]]))])
    close(kalman.kalman_filter(model, y.shard(devices(2), 0))[0], means)

  def test_a_missing_value(self):
    model = kalman.Model(*[Tensor([[1]])] * 4, Tensor([0]), Tensor([[1]]))
    close(kalman.kalman_filter(model, Tensor([[2], [np.nan], [6]]))[0], [[1], [1], [32 / 7]])

  def test_gradient_of_the_log_likelihood(self):
    arrays = [self.with_gaps(20, 2), *self.tracker()]
    y, *model = tensors = [Tensor(a) for a in arrays]
    grads = kalman.log_likelihood(kalman.Model(*model), y).gradient(*tensors)
    Tensor.realize(*grads)
    for i, grad in enumerate(grads):
      change = uniform(*arrays[i].shape).astype(np.float64) * 1e-6
      if i in (2, 4, 6): change += change.T  # a covariance
      higher, lower = (self.smoothed(*arrays[:i], arrays[i] + sign * change, *arrays[i+1:])[-1] for sign in (1, -1))
      np.testing.assert_allclose((grad.numpy() * change).sum(), (higher - lower) / 2, rtol=1e-5)

  def test_inverse_pivots(self): close(kalman.inverse(Tensor(m := np.float32([[0, 1, 2], [1e-9, 0, 3], [4, 5, 0]]))), np.linalg.inv(m))

class TestHmm:
  @pytest.fixture(autouse=True)
  def _model(self):
    from hmmlearn.hmm import CategoricalHMM
    self.theirs = model = CategoricalHMM(3, n_features=4)
    model.startprob_, model.transmat_ = np.array([1., 0, 0]), np.array([[.7, .3, 0], [0, .6, .4], [.2, 0, .8]])
    model.emissionprob_ = np.array([[.6, .3, .1, 0], [.1, .2, .3, .4], [0, .15, .65, .2]])
    self.seen = model.sample(150, random_state=0)[0]
    with np.errstate(divide="ignore"):
      self.ours = [Tensor(np.log(p).astype(np.float32)) for p in (model.startprob_, model.transmat_, model.emissionprob_.T[self.seen[:, 0]])]

  def test_forward_backward(self):
    likelihood, posterior = hmm.forward_backward(*self.ours)
    of_likelihood, of_posterior = likelihood.gradient(*self.ours), posterior.square().sum().gradient(*self.ours)
    Tensor.realize(likelihood, posterior, *of_likelihood, *of_posterior)
    want_likelihood, want_posterior = self.theirs.score_samples(self.seen)
    close(likelihood, want_likelihood)
    close(posterior, want_posterior)
    # the gradient of the likelihood holds the expected counts
    close(of_likelihood[2], want_posterior, 1e-3)
    close(of_likelihood[1].sum(1), want_posterior[:-1].sum(0), 1e-3)
    assert all(np.isfinite(g.numpy()).all() for g in (*of_likelihood, *of_posterior))

  def test_viterbi(self):
    (score, path), (want_score, want_path) = hmm.viterbi(*self.ours), self.theirs.decode(self.seen)
    close(score, want_score)
    assert path.tolist() == want_path.tolist()

  def test_batches_with_lengths(self):
    lengths = np.array([[25, 1, 7], [0, 24, 25]], np.int32)
    emission = np.where(np.arange(25)[:, None] < lengths[..., None, None], self.ours[2].numpy()[:25], np.float32("nan"))
    arguments = *self.ours[:2], Tensor(emission), Tensor(lengths)
    likelihood, posterior = hmm.forward_backward(*arguments)
    assert all(np.isfinite(g.numpy()).all() for g in (likelihood.sum() + posterior.square().sum()).gradient(*arguments[:3]))
    score, path = hmm.viterbi(*arguments)
    Tensor.realize(likelihood, posterior, score, path)
    for lane, n in np.ndenumerate(lengths):
      want = (*self.theirs.score_samples(self.seen[:n]), *self.theirs.decode(self.seen[:n])) if n else (0, np.zeros((0, 3)), 0, [])
      close(likelihood[lane], want[0])
      close(posterior[lane], np.pad(want[1], ((0, 25 - n), (0, 0))))
      close(score[lane], want[2])
      assert path[lane].tolist() == [*want[3], *[-1] * (25 - n)]

  def test_float32_serves_a_long_chain(self):
    from hmmlearn import _hmmc
    start, transition, emission = np.full(4, .25), np.full((4, 4), .01) + .96 * np.eye(4), uniform(100_000, 4) - 50
    want, forward = _hmmc.forward_log(start, transition, emission.astype(np.float64))
    both = forward + _hmmc.backward_log(start, transition, emission.astype(np.float64))
    likelihood, posterior = hmm.forward_backward(*[Tensor(np.float32(x)) for x in (np.log(start), np.log(transition), emission)])
    assert abs(likelihood.item() / want - 1) < 1e-6 and np.abs(posterior.numpy() - torch.tensor(both).softmax(1).numpy()).max() < 1e-4

  def test_a_state_that_was_far_behind_can_win(self):
    emission = Tensor([[0., -200], [-np.inf, 0]])
    close(hmm.forward_backward(Tensor([0., 0]), Tensor.eye(2).log(), emission)[1], [[0, 1], [0, 1]])

  def test_no_steps_and_no_way(self):
    assert [t.tolist() for fn in (hmm.forward_backward, hmm.viterbi) for t in fn(*self.ours[:2], self.ours[2][:0])] == [0, [], 0, []]
    likelihood, posterior = hmm.forward_backward(Tensor([0., 0]), Tensor.eye(2).log(), Tensor.eye(2).log())
    assert likelihood.item() == -np.inf and np.isnan(posterior.numpy()).all()

  def test_associative_forms(self):
    steps = (Tensor.arange(150) == 0).reshape(-1, 1, 1).where(*self.ours[:2]) + self.ours[2].unsqueeze(1)
    close(steps.associative_scan(hmm.log_matmul)[-1, 0].logsumexp(), self.theirs.score(self.seen))
    close(steps.associative_scan(hmm.max_matmul)[-1, 0].max(), self.theirs.decode(self.seen)[0])

  def test_crf_loss(self):
    def by_all_paths(_, start, transition, emission, tags, lengths):
      def score(lane, path): return start[path[0]] + transition[path[:-1], path[1:]].sum() + emission[lane, range(len(path)), path].sum()
      def total(lane, n): return torch.stack([score(lane, list(path)) for path in np.ndindex(*[3] * n)]).logsumexp(0)
      return torch.stack([total(lane, n) - score(lane, tags[lane, :n].tolist()) for lane, n in enumerate(lengths.tolist())])
    tags, lengths = np.int32([[0, 2, 2, 1], [1, 0, -100, -100], [2, 0, 0, 0]]), np.int32([4, 2, 1])
    compare(lambda _, *xs: hmm.crf_loss(*xs), uniform(3), uniform(3, 3), uniform(3, 4, 3), tags, lengths, reference=by_all_paths)
    assert np.isnan(hmm.crf_loss(*map(Tensor, (uniform(3), uniform(3, 3), uniform(3, 4, 3), tags))).numpy()).tolist() == [False, True, False]

  def test_integers(self):
    score, path = hmm.viterbi(Tensor([0, 0]), Tensor([[0, 0], [0, 0]]), Tensor([[[2**23 + 1, 0]] * 300]), Tensor([101], dtype="uint8"))
    assert (score.tolist(), path.tolist()) == ([101 * (2**23 + 1)], [[0] * 101 + [-1] * 199])

  def test_sharded_steps(self):
    start, transition, emission = self.ours
    score, _ = hmm.viterbi(start.shard(devices(2)), transition.shard(devices(2)), emission.shard(devices(2), 0))
    close(score, self.theirs.decode(self.seen)[0])

  def test_bad_lengths(self):
    with pytest.raises(ValueError, match=r"lengths must be integers of shape \(\)"): hmm.forward_backward(*self.ours, Tensor([3, 4]))

  def test_one_observation(self):
    close(hmm.forward_backward(*self.ours[:2], self.ours[2][:1])[1], [[1, 0, 0]])
    assert hmm.viterbi(*self.ours[:2], self.ours[2][:1])[1].tolist() == [0]

@pytest.mark.parametrize("lowering", ["auto", "chunked", "tree"])
def test_returns_and_gae_reset_at_episode_ends(lowering):
  rewards, values, dones = uniform(13, 2), uniform(14, 2), np.zeros((13, 2), bool)
  dones[[3, 8], 0], dones[12, 1], rewards[6, 0], values[4, 0] = True, True, np.inf, -np.inf
  want_returns, want_gae = np.zeros((13, 2)), np.zeros((13, 2))
  for env in range(2):
    total, advantage = 5, 0
    for t in reversed(range(13)):
      total, advantage, following = (0, 0, 0) if dones[t, env] else (total, advantage, values[t+1, env])
      want_returns[t, env] = total = rewards[t, env] + .9 * total
      want_gae[t, env] = advantage = rewards[t, env] + .9 * following - values[t, env] + .9 * .8 * advantage
  assert np.isfinite(want_gae[:4]).all() and np.isinf(want_returns[4, 0])
  with contextlib.nullcontext() if lowering == "auto" else forced(lowering):
    close(returns.discounted_returns(Tensor(rewards), Tensor(dones), .9, 5), want_returns)
    close(returns.gae(Tensor(rewards), Tensor(values), Tensor(dones), .9, .8), want_gae)

class TestSegmented:
  @pytest.mark.parametrize("fn,arrays", [(matmul, [rotations(11, 2)]), (affine, [gates(11), uniform(11)])])
  def test_wraps_any_fn(self, fn, arrays):
    def pack(xs): return xs if len(xs) > 1 else xs[0]
    def reference(scan, *xs):
      parts = [scan(pack(part), fn) for part in zip(*[x.split([4, 1, 6]) for x in xs])]
      return [torch.cat(leaf) for leaf in zip(*parts)] if len(xs) > 1 else torch.cat(parts)
    compare(lambda _, *xs: segmented.segmented_scan(pack(xs), Tensor(np.isin(np.arange(11), [4, 5])), fn), *arrays, reference=reference)

  @pytest.mark.parametrize("shape", [(1,), (1000,), (100, 3), (20_000,), (5000, 3)])
  @pytest.mark.parametrize("arrange", [np.sort, np.array], ids=["sorted", "unsorted"])
  def test_segment_sum(self, shape, arrange):
    ids = arrange(np.random.default_rng(0).integers(1, 70, shape[0]))
    def reference(_, x, ids): return x.new_zeros(80, *shape[1:]).scatter_add(0, ids.reshape(-1, *[1] * (x.ndim - 1)).expand(shape), x)
    compare(lambda _, x, ids: segmented.segment_sum(x, ids, 80), uniform(*shape), ids, reference=reference)

  def test_segment_sum_under_jit(self):
    step = TinyJit(lambda x, ids: segmented.segment_sum(x, ids, 3, check=False))
    for i in [0, 1, 2, 0]: assert step(Tensor([1, 2]), Tensor([i, i])).tolist() == [3 * (j == i) for j in range(3)]

  def test_segment_sum_is_linear(self):
    def ops(n): return op_count(segmented.segment_sum(Tensor.empty(n), Tensor.empty(n, dtype="int32"), n // 4, check=False))
    assert ops(10 * 2**21) < 12 * ops(2**21)

  @pytest.mark.parametrize("ids", [[0, -1], [-1, 0], [3, 0]])
  def test_bad_ids(self, ids):
    with pytest.raises(ValueError, match="must lie in"): segmented.segment_sum(Tensor([1, 2]), Tensor(ids), 3)

  @pytest.mark.parametrize("n,groups", [(0, 1), (1, 1), (40, 1), (40, 5), (16_384, 100)])
  def test_grouped_scan_as_in_pandas(self, n, groups):
    frame = pd.DataFrame({"group": np.random.default_rng(0).integers(-2, groups - 2, n), "x": uniform(n)})
    x, by_group = Tensor(frame.x.to_numpy()), frame.groupby("group").x
    got = segmented.grouped_scan({"sum": x, "max": x}, Tensor(frame.group.to_numpy()),
                                 lambda a, b: {"sum": a["sum"] + b["sum"], "max": a["max"].maximum(b["max"])})
    close(got["sum"], by_group.cumsum())
    close(got["max"], by_group.cummax())

  def test_grouped_scan_gradients(self):
    groups = np.random.default_rng(0).integers(0, 3, 600)
    def reference(scan, a, b):
      parts = [scan((a[groups == g], b[groups == g]), affine)[1] for g in range(3)]
      return torch.cat(parts)[groups.argsort(kind="stable").argsort()]
    compare(lambda _, *xs: segmented.grouped_scan(xs, Tensor(groups), affine)[1], gates(600, 2), uniform(600, 2), reference=reference)

  def test_groups_of_another_length(self):
    with pytest.raises(ValueError, match=r"\(2,\), but a leaf has \(3,\)"): segmented.grouped_scan(Tensor([1, 2, 3]), Tensor([0, 1]), add)

class TestTopP:
  @pytest.mark.parametrize("tokens,p,temperature", [(7, .6, 1), (7, 1, 2), (5000, .9, .7), (5000, 1e-6, 1)])
  def test_against_torch(self, tokens, p, temperature):
    logits, draws = uniform(16, tokens) * 8, uniform(16, low=0)
    probs, order = (torch.tensor(logits).double() / temperature).softmax(-1).sort(descending=True)
    cdf = probs.masked_fill(probs.cumsum(-1) - probs >= p, 0).cumsum(-1)
    want = order.gather(-1, torch.searchsorted(cdf / cdf[:, -1:], torch.tensor(draws).double()[:, None], right=True))
    assert sampling.top_p(Tensor(logits), p, temperature, Tensor(draws)).tolist() == want[:, 0].tolist()

  @pytest.mark.parametrize("draw,token", [(0, 1), (1 - 2**-24, 3)])
  def test_a_masked_token_is_never_drawn(self, draw, token):
    logits = Tensor([-np.inf, 1, -np.inf, 0] + [-np.inf] * 2000)
    assert sampling.top_p(logits, 1, uniform=Tensor(draw, dtype="float")).item() == token

  def test_jit_draws_afresh(self):
    Tensor.manual_seed(0)
    draw, logits = TinyJit(lambda x: sampling.top_p(x, .9).realize()), Tensor(uniform(2000))
    assert len({draw(logits).item() for _ in range(6)}) == 6

  @pytest.mark.parametrize("bad,match", [({"p": 0}, "p must"), ({"p": 1.1}, "p must"), ({"p": .9, "temperature": 0}, "temperature"),
                                         ({"p": .9, "uniform": Tensor([.5])}, "uniform has shape")])
  def test_bad_input(self, bad, match):
    with pytest.raises(ValueError, match=match): sampling.top_p(Tensor([1., 2]), **bad)

class TestAssociativity:
  def test_associative_fns_pass(self):
    for xs, fn in (Tensor(uniform(99)), add), (Tensor(rotations(9, 3)), matmul), ((Tensor(gates(9)), Tensor(uniform(9))), affine):
      assert check_associative(xs, fn) is None
  def test_names_the_leaf_and_both_values(self):
    with pytest.raises(ValueError, match=r"result\['h'\], .* is 4.25 but .* is 4.5"):
      check_associative({"h": Tensor([1., 2, 3])}, lambda l, r: {"h": .5 * l["h"] + r["h"]})
  def test_ints_are_exact(self):
    with pytest.raises(ValueError, match="not associative"): check_associative(Tensor([10**6, 1, 1]), lambda a, b: a - b)
  def test_names_the_first_position(self):
    with pytest.raises(ValueError, match=r"at \(1, 2\) of result, .* is -5 but .* is 5"):
      check_associative(Tensor([[0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 5, 7]]), lambda a, b: a - b, axis=1)
  def test_nan_and_infinity_match_only_themselves(self):
    assert check_associative(Tensor([1, np.inf, 2, 3, np.nan, 4]), add) is None
    for last in np.inf, -np.inf:
      with pytest.raises(ValueError, match="not associative"): check_associative(Tensor([1, 2, last]), lambda a, b: a - b)
  def test_rtol(self):
    xs = Tensor([1000., 1, 1])
    assert check_associative(xs, lambda a, b: a - b, rtol=2e-3) is None
    with pytest.raises(ValueError, match="not associative"): check_associative(xs, lambda a, b: a - b, rtol=5e-4)

@pytest.mark.parametrize("name,expected", [("linear_attention", "the results agree"), ("rnn", "the results agree"),
                                           ("mamba", "gradient of A_log"), ("kalman", "wrote nile.png"), ("hmm", "F L L"),
                                           ("returns", "[1.75, 1.5, 1.0, inf, inf, 5.0]"), ("associativity", "not associative"),
                                           ("recurrent", "LRU: accuracy 1.000"), ("sampling", "[1, 3]"), ("segmented", "[10, 0, 5]"),
                                           ("alignment", "aligned -cc---att-"), ("distance", "3 edits"), ("decoding", "[[2, 3, -1, -1]"),
                                           ("particles", "of the filter 0."), ("filters", "[0.5, 0.75, 0.875,")])
def test_runs_as_a_script(name, expected, tmp_path, monkeypatch, capsys, pytestconfig):
  monkeypatch.chdir(tmp_path)
  monkeypatch.setattr(sys, "argv", [name])
  runpy.run_path(str(pytestconfig.rootpath / "extra" / "recipes" / f"{name}.py"), run_name="__main__")
  assert expected in capsys.readouterr().out
  assert (tmp_path / "nile.png").exists() == (name == "kalman")
