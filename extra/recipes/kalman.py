"""A Kalman filter, its log likelihood and an RTS smoother. As a script, smooths the Nile's annual flow and draws it."""
import functools, math, sys
from typing import Iterable, NamedTuple
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType, least_upper_dtype, strong_dtype
from tinygrad.uop.ops import sint

Pair = tuple[Tensor, Tensor]

class Model(NamedTuple):
  """x[t] = F x[t-1] + N(0, Q) and y[t] = H x[t] + N(0, R). Before y[0] is seen, x[0] is N(mean, cov)."""
  F: Tensor
  Q: Tensor
  H: Tensor
  R: Tensor
  mean: Tensor
  cov: Tensor

def _t(m:Tensor) -> Tensor: return m.transpose(-1, -2)
def _apply(m:Tensor, v:Tensor) -> Tensor: return (m * v.unsqueeze(-2)).sum(-1)

def _dtype(*xs:Tensor) -> DType:
  """The float dtype that `xs` promote to."""
  return strong_dtype(least_upper_dtype(dtypes.weakfloat, *[x.dtype for x in xs]))

def _widen(*xs:Tensor) -> list[Tensor]: return [x.cast(least_upper_dtype(_dtype(*xs), dtypes.float32)) for x in xs]

def inverse(m:Tensor) -> Tensor:
  """Inverts small matrices by Gauss-Jordan elimination with partial pivoting."""
  if m.ndim < 2 or m.shape[-1] != m.shape[-2]: raise ValueError(f"m must be square, got {m.shape}")
  row = Tensor.arange(n := int(m.shape[-1])).reshape(n, 1)
  (wide,) = _widen(m)
  both = wide.cat(Tensor.eye(n, dtype=wide.dtype).expand(m.shape), dim=-1)
  for k in range(n):
    is_pivot = row == (row >= k).where(both[..., k:k+1].abs(), -1).argmax(-2, keepdim=True)
    pivot = is_pivot.where(both, 0).sum(-2, keepdim=True)
    both, pivot = is_pivot.where(both[..., k:k+1, :], both), pivot / pivot[..., k:k+1]
    both = (row == k).where(pivot, both - both[..., k:k+1] * pivot)
  return both[..., n:].cast(_dtype(m))

class _Term(NamedTuple):
  """
  `weights` times a random vector whose covariance is `cov`. A list of terms stands for their sum, and they are independent.

  Conditioning changes only the weights. Subtracting covariances would lose a small variance beside a diffuse one, or make it negative.
  """
  weights: Tensor
  cov: Tensor

def _rows(terms:list[_Term], start:int, stop:int|None=None) -> list[_Term]: return [_Term(w[..., start:stop, :], cov) for w, cov in terms]
def _sum(xs:Iterable[Tensor]) -> Tensor: return functools.reduce(Tensor.add, xs)

def _covariance(terms:list[_Term]) -> Tensor:
  cov = _sum(w @ cov @ _t(w) for w, cov in terms)
  return (cov + _t(cov)) / 2

def _covariance_with(terms:list[_Term], one:list[_Term]) -> Tensor:
  """The covariance (..., rows, 1) of each row with a single one."""
  return _sum(w @ (cov @ _t(row)) for (w, cov), (row, _) in zip(terms, one))

def _subtract(terms:list[_Term], gain:Tensor, one:list[_Term]) -> list[_Term]:
  return [_Term(w - gain * row, cov) for (w, cov), (row, _) in zip(terms, one)]

def _precision(x:Tensor) -> float:
  """The relative error to expect of a few operations."""
  return 2.**(2 - dtypes.finfo(x.dtype)[1])

def _cancelled(after:Tensor, before:Tensor) -> Tensor:
  """Makes zero what only rounding has left of `before`, so that a state which is known has no variance at all. The gradient stays."""
  return after - (after.abs() < _precision(before) * before.abs()).where(after, 0).detach()

def _rounding(terms:list[_Term]) -> Tensor:
  """For each row, the variance (..., rows, 1) up to which rounding may be all that keeps it from zero."""
  exponent, mantissa = dtypes.finfo(terms[0].cov.dtype)
  size = _sum(_apply(w.square(), cov.diagonal(dim1=-2, dim2=-1).abs()) for w, cov in terms)
  # the constant keeps the reciprocal of a variance finite
  return (size.unsqueeze(-1) * _precision(size) + 2**(mantissa - 2**(exponent - 1))).detach()

def _observe(mean:Tensor, terms:list[_Term], seen:Tensor) -> tuple[Tensor, Tensor, Tensor]:
  """Conditions a normal vector on its first components, one at a time, but for any that is NaN or certain. Also returns their log density."""
  density, prior = mean[..., :1, :].const_like(0), _rows(terms, int(seen.shape[-1]))
  for value in seen.unsqueeze(-1).split(1, -2) if seen.shape[-1] else ():
    one = _rows(terms, 0, 1)
    cross = _covariance_with(terms, one)
    # <= would be true of a NaN, and hide it
    counts = ~(value.isnan() | (cross[..., :1, :] < _rounding(one)))
    variance, error = counts.where(cross[..., :1, :], 1), counts.where(value - mean[..., :1, :], 0)
    gain = counts.where(cross[..., 1:, :] / variance, 0)
    mean, terms = mean[..., 1:, :] + gain * error, _subtract(_rows(terms, 1), gain, one)
    density = density - counts.where((2 * math.pi * variance).log() + error * error / variance, 0) / 2
  terms = [_Term(_cancelled(w, before), cov) for (w, cov), (before, _) in zip(terms, prior)]
  return mean.squeeze(-1), _covariance(terms), density[..., 0, 0]

def _fit(name:str, x:Tensor, *shape:sint) -> Tensor:
  if x.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in zip(x.shape[::-1], shape[::-1])):
    raise ValueError(f"{name} must broadcast to {shape}, got {x.shape}")
  return x.expand(shape)

def _filter(model:Model, y:Tensor) -> tuple[Tensor, Tensor, Tensor]:
  if model.H.ndim != 2: raise ValueError(f"H must have shape (observed, states), got {model.H.shape}")
  if y.ndim < 2 or y.shape[-1] != model.H.shape[0]: raise ValueError(f"y must have shape (..., length, {model.H.shape[0]}), got {y.shape}")
  y, F, Q, H, R, mean, cov = _widen(y, *model)
  batch, steps, (m, n) = y.shape[:-2], y.shape[:-1], map(int, H.shape)
  matrices = _fit("F", F, *steps, n, n), _fit("Q", Q, *steps, n, n), _fit("R", R, *steps, m, m)
  initial = _fit("mean", mean, *batch, n), _fit("cov", cov, *batch, n, n)
  # maps a state to its observation and itself, which have a joint distribution
  both = H.cat(Tensor.eye(n, dtype=H.dtype)).contiguous()

  def step(before:Pair, x:tuple[Tensor, ...]) -> tuple[Pair, tuple[Tensor, Tensor, Tensor]]:
    seen, is_first, F, Q, R = x
    # no move leads to the first state
    move, noise = both @ is_first.where(Tensor.eye(n, dtype=F.dtype), F), _Term(is_first.where(0, both), is_first.where(0, Q))
    terms = [_Term(move, before[1]), noise, _Term(Tensor.eye(m + n, m, dtype=R.dtype), R)]
    mean, cov, density = _observe(move @ before[0].unsqueeze(-1), terms, seen)
    return (mean, cov), (mean, cov, density)
  is_first = (Tensor.arange(steps[-1]) == 0)[:, None, None].expand(*steps, 1, 1)
  # the steps run in order, so each device needs all of them
  if isinstance(devices := y.device, tuple) and y.uop.axis == len(batch): y = y.to(devices[0]).to(devices)
  return Tensor.scan((y, is_first, *matrices), step, initial, len(batch))[1]

def kalman_filter(model:Model, y:Tensor) -> Pair:
  """
  The mean (..., length, n) and covariance (..., length, n, n) of each state, given the observations `y` (..., length, m) up to it.
  A NaN in `y` is a value that was not observed. F, Q and R may have an axis of steps in front: F[t] and Q[t] lead to x[t].
  """
  means, covs, _ = _filter(model, y)
  return means.cast(_dtype(y, *model)), covs.cast(_dtype(y, *model))

def log_likelihood(model:Model, y:Tensor) -> Tensor:
  """The log density (...) of the values in `y` that are not NaN. A value that the model predicts with no variance adds nothing."""
  return _filter(model, y)[2].sum(-1).cast(_dtype(y, *model))

def _look_back(cov:Tensor, F:Tensor, Q:Tensor) -> Pair:
  """The gain from the next state to this one, and the covariance that this one has once the next is known."""
  n = int(cov.shape[-1])
  eye, index = Tensor.eye(n, dtype=cov.dtype).expand(cov.shape), Tensor.arange(2 * n).unsqueeze(-1)
  # gains magnify the rounding of later steps, so a variance that is tiny beside Q counts as zero too
  least = 16 * _rounding([_Term(eye, Q)])

  def condition(weights:Pair, _:Tensor) -> tuple[Pair, None]:
    terms = [_Term(weights[0], cov), _Term(weights[1], Q)]
    # rounding errors add up to negative variances too. leaving those out would magnify the errors at every step
    widths = _sum(((w @ c) * w).sum(-1, keepdim=True) for w, c in _rows(terms, 0, n)).abs()
    # the widest component goes first. one with no variance left tells nothing new, as in a pseudo-inverse
    widths = (widths < _rounding(_rows(terms, 0, n)) + least).where(0, widths)
    is_next = (widths != 0).any(-2, keepdim=True) & (index == widths.argmax(-2, keepdim=True))
    one = [_Term(is_next.where(w, 0).sum(-2, keepdim=True), c) for w, c in terms]
    cross = _covariance_with(terms, one)
    variance = is_next.where(cross, 0).sum(-2, keepdim=True)
    on_state, on_noise = (is_next.where(0, w) for w, _ in _subtract(terms, cross / (variance == 0).where(1, variance), one))
    return (on_state, on_noise), None
  # the rows are the next state and then this one. the loop is over the components, and takes all steps at once
  (on_state, on_noise), _ = Tensor.arange(n).scan(condition, (F.cat(eye, dim=-2), eye.cat(eye.const_like(0), dim=-2)))
  return -on_noise[..., n:, :], _covariance(_rows([_Term(on_state, cov), _Term(on_noise, Q)], n))

def _look_back_scalar(cov:Tensor, F:Tensor, Q:Tensor) -> Pair:
  """The same for a state of one number, where it fuses into the scan."""
  is_known = (variance := F * cov * F + Q) < _rounding([_Term(F, cov)])
  variance = is_known.where(1, variance)
  return is_known.where(0, cov * F / variance), is_known.where(cov, cov * (Q / variance))

def _leaving(name:str, matrix:Tensor, covs:Tensor) -> Tensor:
  """The F or Q that leads out of each step. Those of the last are zero, and give a state that tells nothing."""
  matrix, length = _fit(name, matrix, *covs.shape), covs.shape[-3]
  return (Tensor.arange(length) == Tensor(length) - 1)[:, None, None].where(0, matrix.roll(-1, -3))

def rts_smoother(model:Model, means:Tensor, covs:Tensor) -> Pair:
  """The mean and covariance of each state given all the observations, from the filter's results. A batch may share its `covs`."""
  def join(later:tuple[Tensor, ...], here:tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    gain, mean, cov = here
    return gain @ later[0], _apply(gain, later[1]) + mean, gain @ later[2] @ _t(gain) + cov
  if means.ndim < 2 or covs.ndim != means.ndim + 1 or covs.shape[-3:] != (*means.shape[-2:], means.shape[-1]):
    raise ValueError(f"means and covs must have shapes (..., length, n) and (..., length, n, n), got {means.shape} and {covs.shape}")
  Q = model.Q if isinstance(model.Q, Tensor) else covs.const_like(model.Q)
  mean_dtype, cov_dtype = _dtype(means, covs, model.F, Q), _dtype(covs, model.F, Q)
  means, covs, F, Q = _widen(means, covs, model.F, Q)
  F, Q = _leaving("F", F, covs), _leaving("Q", Q, covs)
  gain, rest = (_look_back_scalar if means.shape[-1] == 1 else _look_back)(covs, F, Q)
  leaves = gain, means - _apply(gain, _apply(F, means)), rest
  _, means, covs = Tensor.associative_scan(leaves, join, axis=means.ndim - 2, reverse=True)
  return means.cast(mean_dtype), covs.cast(cov_dtype)

def _plot_nile(path:str) -> None:
  from matplotlib.figure import Figure
  from statsmodels.datasets import nile
  data = nile.load().data
  model = Model(*[Tensor(v, dtype=dtypes.float) for v in ([[1]], [[1469.1]], [[1]], [[15099]], [1000], [[1e6]])])
  filtered = kalman_filter(model, Tensor(data["volume"].tolist()).reshape(-1, 1))
  mean, variance = (t.flatten().numpy() for t in rts_smoother(model, *filtered))
  axes = (figure := Figure(figsize=(8, 4), layout="tight")).subplots()
  axes.plot(data["year"], data["volume"], ".", color="gray", label="observed")
  axes.plot(data["year"], filtered[0].numpy(), label="filtered")
  axes.plot(data["year"], mean, label="smoothed")
  axes.fill_between(data["year"], mean - 2 * variance**.5, mean + 2 * variance**.5, color="C1", alpha=.2, label="2 standard deviations")
  axes.set(title="The Nile at Aswan (Cobb 1978, via statsmodels)", xlabel="year", ylabel="flow, $10^8\\,m^3$")
  axes.legend()
  figure.savefig(path)
  print(f"wrote {path}")

if __name__ == "__main__": _plot_nile(sys.argv[1] if len(sys.argv) > 1 else "nile.png")
