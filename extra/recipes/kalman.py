"""A Kalman filter, its log likelihood and an RTS smoother. As a script, smooths the Nile's annual flow and draws it."""
import math, sys
from typing import NamedTuple
from tinygrad import Tensor, dtypes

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

def inverse(m:Tensor) -> Tensor:
  """Inverts small matrices by Gauss-Jordan elimination with partial pivoting."""
  row = Tensor.arange(n := int(m.shape[-1])).reshape(n, 1)
  both = m.cat(Tensor.eye(n, dtype=m.dtype).expand(m.shape), dim=-1)
  for k in range(n):
    is_pivot = row == (row >= k).where(both[..., k:k+1].abs(), -1).argmax(-2, keepdim=True)
    pivot = is_pivot.where(both, 0).sum(-2, keepdim=True)
    both, pivot = is_pivot.where(both[..., k:k+1, :], both), pivot / pivot[..., k:k+1]
    both = (row == k).where(pivot, both - both[..., k:k+1] * pivot)
  return both[..., n:]

def _observe(mean:Tensor, cov:Tensor, seen:Tensor) -> tuple[Tensor, Tensor, Tensor]:
  """Conditions a normal distribution on its first components, one at a time, but for any that is NaN. Also returns their log density."""
  count, is_seen = int(seen.shape[-1]), ~seen.isnan()
  seen, density = is_seen.where(seen, 0), mean[..., :1].const_like(0)
  for i in range(count):
    counts, row = is_seen[..., i:i+1], cov[..., i, :]
    variance, error = counts.where(row[..., i:i+1], 1), counts.where(seen[..., i:i+1] - mean[..., i:i+1], 0)
    gain = counts.where(row / variance, 0)
    mean, cov = mean + gain * error, cov - gain.unsqueeze(-1) * row.unsqueeze(-2)
    density = density - counts.where((2 * math.pi * variance).log() + error * error / variance, 0) / 2
  return mean[..., count:], cov[..., count:, count:], density.squeeze(-1)

def _filter(model:Model, y:Tensor) -> tuple[Tensor, Tensor, Tensor]:
  if y.ndim < 2 or y.shape[-1] != model.H.shape[0]: raise ValueError(f"y must have shape (..., length, {model.H.shape[0]}), got {y.shape}")
  dtype = sum((part.sum() for part in model), y.sum() + 0.).dtype
  F, Q, H, R, mean, cov = (part.cast(dtype) for part in model)
  batch, (seen_size, size) = y.shape[:-2], map(int, H.shape)
  # the steps run in order, so each device needs all of them
  if isinstance(devices := y.device, tuple) and y.uop.axis == len(batch): y = y.to(devices[0]).to(devices)
  # maps a state to its observation and itself, which have a joint distribution
  both = H.cat(Tensor.eye(size, dtype=dtype)).contiguous()
  noise = (R + Tensor.zeros(seen_size, seen_size, dtype=dtype, buffer=False)).pad((0, size, 0, size)).contiguous()
  # a step ends with the move to the next one
  matrices = {"noise": noise} | {name: m.roll(-1, -3) if m.ndim > 2 else m for name, m in (("F", F), ("Q", Q))}
  by_step = {name: m.expand(*y.shape[:-1], *m.shape[-2:]) for name, m in matrices.items() if m.ndim > 2}

  def step(prior:tuple[Tensor, Tensor], x:tuple[Tensor, dict[str, Tensor]]) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
    seen, now = x[0], matrices | x[1]
    mean, cov, density = _observe(_apply(both, prior[0]), both @ prior[1] @ _t(both) + now["noise"], seen)
    cov = (cov + _t(cov)) / 2
    return (_apply(now["F"], mean), now["F"] @ cov @ _t(now["F"]) + now["Q"]), (mean, cov, density)
  return Tensor.scan((y.cast(dtype), by_step), step, (mean.expand(*batch, size), cov.expand(*batch, size, size)), len(batch))[1]

def kalman_filter(model:Model, y:Tensor) -> tuple[Tensor, Tensor]:
  """
  The mean (..., length, n) and covariance (..., length, n, n) of each state, given the observations `y` (..., length, m) up to it.
  A NaN in `y` is a value that was not observed. F, Q and R may have an axis of steps in front.
  """
  return _filter(model, y)[:2]

def log_likelihood(model:Model, y:Tensor) -> Tensor:
  """The log density (...) of the values in `y` that are not NaN."""
  return _filter(model, y)[2].sum(-1)

def rts_smoother(model:Model, means:Tensor, covs:Tensor) -> tuple[Tensor, Tensor]:
  """The mean and covariance of each state given all the observations, from the filter's results."""
  def join(later:tuple[Tensor, ...], here:tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    gain, mean, cov = here
    return gain @ later[0], _apply(gain, later[1]) + mean, gain @ later[2] @ _t(gain) + cov
  is_last = (Tensor.arange(means.shape[-2]) == means.shape[-2] - 1).reshape(-1, 1, 1)
  gain = is_last.where(0, covs @ _t(model.F) @ inverse(model.F @ covs @ _t(model.F) + model.Q))
  leaves = gain, means - _apply(gain @ model.F, means), covs - gain @ model.F @ covs
  _, means, covs = Tensor.associative_scan(leaves, join, axis=means.ndim - 2, reverse=True)
  return means, covs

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
