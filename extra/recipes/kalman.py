"""
A Kalman filter and an RTS smoother as scans, after Särkkä and García-Fernández's temporal parallelization of Bayesian smoothers.
As a script, smooths the Nile's annual flow and draws it.
"""
import sys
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

class _Span(NamedTuple):
  """Given the state x before some steps, the state after them is N(A x + b, C), and their observations have information (eta, J) about x."""
  A: Tensor
  b: Tensor
  C: Tensor
  eta: Tensor
  J: Tensor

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

def _join(first:_Span, then:_Span) -> _Span:
  shrink = inverse(Tensor.eye(int(first.A.shape[-1]), dtype=first.A.dtype) + first.C @ then.J)
  forward, back = then.A @ shrink, _t(shrink @ first.A)
  return _Span(forward @ first.A, _apply(forward, first.b + _apply(first.C, then.eta)) + then.b, forward @ first.C @ _t(then.A) + then.C,
               _apply(back, then.eta - _apply(then.J, first.b)) + first.eta, back @ then.J @ first.A + first.J)

def kalman_filter(model:Model, y:Tensor) -> tuple[Tensor, Tensor]:
  """The mean (length, n) and covariance (length, n, n) of each state, given the observations `y` (length, m) up to it."""
  F, Q, H, R, mean, cov = model
  if y.ndim != 2 or y.shape[1] != H.shape[0]: raise ValueError(f"y must have shape (length, {H.shape[0]}), got {y.shape}")
  # the first step has no earlier state: it starts from the prior
  is_first = (Tensor.arange(y.shape[0]) == 0).reshape(-1, 1, 1)
  F, Q, start = is_first.where(0, F), is_first.where(cov, Q), is_first[..., 0].where(mean, 0)
  weight = _t(H) @ is_first.where(inverse(H @ cov @ _t(H) + R), inverse(H @ model.Q @ _t(H) + R))
  gain, surprise = Q @ weight, y - _apply(H, start)
  spans = _Span(F - gain @ H @ F, start + _apply(gain, surprise), Q - gain @ H @ Q, _apply(_t(F) @ weight, surprise), _t(F) @ weight @ H @ F)
  filtered = Tensor.associative_scan(spans, _join)
  return filtered.b, filtered.C

def rts_smoother(model:Model, means:Tensor, covs:Tensor) -> tuple[Tensor, Tensor]:
  """The mean and covariance of each state given all the observations, from the filter's results."""
  def join(later:tuple[Tensor, ...], here:tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    gain, mean, cov = here
    return gain @ later[0], _apply(gain, later[1]) + mean, gain @ later[2] @ _t(gain) + cov
  is_last = (Tensor.arange(means.shape[0]) == means.shape[0] - 1).reshape(-1, 1, 1)
  gain = is_last.where(0, covs @ _t(model.F) @ inverse(model.F @ covs @ _t(model.F) + model.Q))
  _, means, covs = Tensor.associative_scan((gain, means - _apply(gain @ model.F, means), covs - gain @ model.F @ covs), join, reverse=True)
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
