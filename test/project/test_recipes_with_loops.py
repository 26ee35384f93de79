"""The dynamic programs, searches and filters, each against an independent implementation."""
import itertools, math
import numpy as np
import pytest
import scipy.signal, scipy.sparse.csgraph
import torch
from rapidfuzz.distance import Levenshtein
from statsmodels.tsa.statespace.structural import UnobservedComponents
from tinygrad import Tensor, dtypes
from extra.recipes import alignment, decoding, distance, filters, particles
from test.scan_helpers import compare, uniform

pytestmark = pytest.mark.slow

def symbols(*shape, low=0, high): return np.random.default_rng(shape).integers(low, high, shape)
def close(got, want, tol=1e-4): np.testing.assert_allclose(got.numpy(), want, rtol=tol, atol=tol)
def spelled(path, blank=0): return [c for c, _ in itertools.groupby(path) if c != blank]

class TestCTC:
  @pytest.mark.parametrize("blank", [0, 3])
  def test_against_torch(self, blank):
    def theirs(_, x, *rest): return torch.nn.functional.ctc_loss(x.log_softmax(2).transpose(0, 1), *rest, blank, "none")
    arrays = uniform(4, 30, 4) * 3, symbols(4, 9, low=1, high=3), np.array([30, 17, 30, 4]), np.array([9, 5, 0, 1])
    compare(lambda _, x, *rest: alignment.ctc_loss(x.log_softmax(2), *rest, blank), *arrays, reference=theirs)

  def test_padding_is_ignored_and_the_impossible_is_infinite(self):
    x = Tensor([[[0., -math.inf], [-math.inf, 0], [math.nan] * 2]] * 3)
    loss = alignment.ctc_loss(x, Tensor([[1, 99], [1, 1], [1, 7]]), Tensor([2, 2, 2]), Tensor([1, 2, 2]))
    close(loss[:2].sum().gradient(x)[0][:2], [[[-1, 0], [0, -1], [0, 0]], [[0, 0]] * 3])
    close(loss, [0, math.inf, math.nan])

  def test_forced_alignment_is_the_best_of_all_paths(self):
    log_probs, targets, lengths, counts = uniform(4, 6, 3), [[1, 1, 2], [2, 1, 2], [1, 1, 1], [1, 1, 1]], [6, 4, 3, 4], [3, 2, 0, 3]
    scores, paths = alignment.forced_align(*map(Tensor, (log_probs, targets, lengths, counts)))
    for x, target, n, count, score, path in zip(log_probs, targets, lengths, counts, scores.tolist(), paths.tolist()):
      fitting = [(x[range(n), p].sum(), list(p)) for p in itertools.product(range(3), repeat=n) if spelled(p) == target[:count]]
      best, want = max(fitting, default=(-math.inf, [-1] * n))
      assert score == pytest.approx(best, abs=1e-5) and path == want + [-1] * (6 - n)

def test_rnnt_is_the_sum_over_all_paths():
  def one(x, target, frames):
    def score(emitting):
      t, u, total = 0, 0, 0
      for move in range(frames + len(target)):
        total, t, u = (total + x[t, u, target[u]], t, u + 1) if move in emitting else (total + x[t, u, 0], t + 1, u)
      return total
    return -torch.stack([score(set(c)) for c in itertools.combinations(range(frames + len(target) - 1), len(target))]).logsumexp(0)
  def theirs(_, x, targets, lengths, counts): return torch.stack([one(x[i], targets[i, :counts[i]], lengths[i]) for i in range(len(x))])
  arrays = uniform(3, 5, 4, 6), symbols(3, 3, low=1, high=6), np.array([5, 2, 4]), np.array([3, 2, 0])
  compare(lambda _, *xs: alignment.rnnt_loss(*xs), *arrays, reference=theirs)

class TestDistances:
  def test_dtw_is_the_shortest_path(self):
    cost, sizes = uniform(3, 7, 20, low=.1), [(7, 20), (3, 11), (1, 1)]
    totals, paths = distance.dtw(x := Tensor(cost), *map(Tensor, zip(*sizes)))
    grads, = totals.sum().gradient(x)
    for c, (n, m), total, path, grad in zip(cost, sizes, totals.tolist(), paths.numpy(), grads.numpy()):
      graph = np.zeros((n, m, n, m))
      for i, j, (down, right) in itertools.product(range(n), range(m), [(0, 1), (1, 0), (1, 1)]):
        if i + down < n and j + right < m: graph[i, j, i + down, j + right] = c[i + down, j + right]
      lengths, previous = scipy.sparse.csgraph.dijkstra(graph.reshape(n * m, -1), indices=0, return_predecessors=True)
      want = [n * m - 1]
      while want[0]: want.insert(0, previous[want[0]])
      assert total == pytest.approx(lengths[-1] + c[0, 0], rel=1e-5)
      assert path.tolist() == [list(divmod(cell, m)) for cell in want] + [[-1, -1]] * (26 - len(want))
      assert np.argwhere(grad).tolist() == path[:len(want)].tolist()

  def test_dtw_with_no_path(self):
    total, path = distance.dtw(Tensor([[[1, math.nan], [1, math.inf]]] * 2), columns=Tensor([2, 0]))
    assert total.tolist() == [math.inf] * 2 and (path.numpy() == -1).all()

  def test_edit_distance(self):
    a, b, n, m = symbols(8, 100, high=3), symbols(8, 90, high=3), [100, 0, 9, 100, 0, 32, 33, 64], [90, 5, 90, 0, 0, 40, 20, 64]
    assert distance.edit_distance(*map(Tensor, (a, b, n, m))).tolist() == [Levenshtein.distance([*a[i, :n[i]]], [*b[i, :m[i]]]) for i in range(8)]

class TestBeamSearch:
  """The model's state is the sum of its tokens, so a beam that got another's state would show."""
  table = uniform(30, 30) * 4

  def search(self, beams, steps, **kwargs):
    def model(state, tokens): return (total := state[0] + tokens,), Tensor(self.table)[total % 30].log_softmax(2)
    return decoding.beam_search(model, (Tensor([0, 7]),), Tensor([1, 2]), beams, steps, **kwargs)

  def by_sorting(self, total, beams, steps, end):
    log_probs, kept = torch.tensor(self.table).double().log_softmax(1).numpy(), [(0, [])]
    for _ in range(steps):
      ended = [beam for beam in kept if beam[1][-1:] == [end]]
      longer = [(s + p, [*ts, t]) for s, ts in kept if ts[-1:] != [end] for t, p in enumerate(log_probs[(total + sum(ts)) % 30])]
      kept = sorted(ended + longer, reverse=True)[:beams]
    return kept

  @pytest.mark.parametrize("beams,end,lengths", [(1, None, [6, 6]), (4, 5, [6, 3]), (35, 11, [1, 4])])
  def test_against_sorted_lists(self, beams, end, lengths):
    got = self.search(beams, 6, end=end, lengths=Tensor(lengths))
    for total, n, tokens, scores, counts in zip([1, 9], lengths, *[x.tolist() for x in got]):
      want = self.by_sorting(total, beams, n, end)
      want += [(-math.inf, [])] * (beams - len(want))
      assert scores == pytest.approx([s for s, _ in want], abs=1e-4) and counts == [len(ts) for _, ts in want]
      assert tokens == [ts + [-1] * (6 - len(ts)) for _, ts in want]

class TestParticles:
  def test_against_a_kalman_filter(self):
    Tensor.manual_seed(0)
    seen, lengths = uniform(2, 30).cumsum(1) * 2, [30, 12]
    def log_likelihood(x, y): return -((x[..., 0] - y[:, None]).square() + math.log(2 * math.pi)) / 2
    got = particles.particle_filter(lambda x: x + x.randn_like(), log_likelihood, Tensor.randn(2, 20_000, 1), Tensor(seen), Tensor(lengths))
    for y, n, total, means in zip(seen, lengths, got.log_likelihood.tolist(), got.means.numpy()):
      (model := UnobservedComponents(y[:n].astype(float), "local level")).ssm.initialize_known([0], [[1]])
      want = model.filter([1, 1])
      assert total == pytest.approx(want.llf_obs.sum(), abs=.2)
      np.testing.assert_allclose(means[:, 0], np.pad(want.filtered_state[0], (0, 30 - n)), atol=.05)

  def test_resampling_is_within_one_of_each_share(self):
    weights = uniform(3, 500, low=0) ** 4 * (uniform(3, 500) > 0)
    for row, picks in zip(weights, particles.systematic_resample(Tensor(weights)).numpy()):
      counts = np.bincount(picks, minlength=500)
      assert np.abs(counts - row / row.sum() * 500).max() < 1.001 and not counts[row == 0].any()

class TestFilters:
  @pytest.mark.parametrize("b,a", [scipy.signal.butter(3, .3), ([1, 2, 3], [2]), ([1], [2, -1, .5]), ([3], [2])])
  def test_lfilter(self, b, a):
    x, state = uniform(2, 3, 50), uniform(2, 3, max(len(a), len(b)) - 1)
    for got, want in zip(filters.lfilter(*[Tensor(np.float32(v)) for v in (b, a, x, state)]), scipy.signal.lfilter(b, a, x, zi=state)):
      close(got, want)

  def test_sosfilt_with_lengths(self):
    sos, x, state, lengths = scipy.signal.ellip(6, 1, 60, .2, output="sos"), uniform(3, 200), uniform(3, 3, 2), [200, 77, 1]
    y, last = filters.sosfilt(*[Tensor(np.float32(v)) for v in (sos, x, state)], Tensor(lengths))
    for i, n in enumerate(lengths):
      want, zf = scipy.signal.sosfilt(sos, x[i, :n], zi=state[:, i])
      close(y[i], np.pad(want, (0, 200 - n)), 1e-3)
      close(last[:, i], zf, 1e-3)

  def test_gradients(self):
    def theirs(_, b, a, x):
      y = [x[0] * 0]
      for t in range(len(x)): y.append((b[0] * x[t] + (b[1] * x[t - 1] if t else 0) - a[1] * y[-1]) / a[0])
      return torch.stack(y[1:])
    compare(lambda _, *xs: filters.lfilter(*xs)[0], uniform(2), np.float32([2, 1]), uniform(20), reference=theirs)

@pytest.mark.parametrize("run", [
  lambda x: alignment.ctc_loss(x, Tensor([[1, 2]])), lambda x: alignment.forced_align(x, Tensor([[1, 2]]))[0],
  lambda x: alignment.rnnt_loss(x.reshape(1, -1, 2, 4), Tensor([[1]])), lambda x: distance.dtw(x)[0],
  lambda x: filters.lfilter(x[0, 0], x[0, 0, :1], x)[0]], ids=["ctc", "align", "rnnt", "dtw", "lfilter"])
def test_narrow_floats_are_rounded_once(run):
  x = Tensor(uniform(1, 300, 4, low=.5)).half().realize()
  assert (got := run(x)).dtype == dtypes.half and got.tolist() == run(x.float()).half().tolist()

@pytest.mark.parametrize("run,message", [
  (lambda x, i: alignment.ctc_loss(x[0], i), "must have 3 axes"), (lambda x, i: alignment.ctc_loss(x, x[0]), "targets must be integers"),
  (lambda x, i: alignment.ctc_loss(x, i, i), "lengths must be integers"), (lambda x, i: alignment.forced_align(x, i, blank=2), "blank is 2"),
  (lambda x, i: alignment.rnnt_loss(x[..., None], i), "needs one more"), (lambda x, i: distance.dtw(x[0]), "cost must have shape"),
  (lambda x, i: distance.edit_distance(i, i[:1]), "expected shapes"), (lambda x, i: filters.sosfilt(x[0], x), "sos must have shape"),
  (lambda x, i: filters.lfilter(x[0, 0], x[0, 0], x, x), "the state of 1 sections"),
  (lambda x, i: decoding.beam_search(lambda s, t: (s, x), (), i[0], 2, 3, end=5), "end is 5"),
  (lambda x, i: particles.particle_filter(lambda p: p, lambda p, y: p, x, x), "log_likelihood gives shape")])
def test_bad_input(run, message):
  with pytest.raises(ValueError, match=message): run(Tensor.empty(2, 2, 2), Tensor.empty(2, 2, dtype=dtypes.int))
