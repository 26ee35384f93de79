"""
Forward-backward and Viterbi for a hidden Markov model, which also serve a linear-chain CRF.

Everything is a log probability, and -inf marks what cannot happen: start is (states,), transition is (from, to), and emission is
(length, states), the likelihood of each observation in each state.
"""
import math
from tinygrad import Tensor

def _logsumexp(x:Tensor, axis:int) -> Tensor:
  # Tensor.logsumexp is NaN where every term is -inf. the inner where keeps the gradient there at zero
  peak = (peak := x.max(axis, keepdim=True).detach()).isfinite().where(peak, 0)
  total = (x - peak).exp().sum(axis)
  return (total == 0).where(-math.inf, (total == 0).where(1, total).log() + peak.squeeze(axis))

def log_matmul(a:Tensor, b:Tensor) -> Tensor: return _logsumexp(a.unsqueeze(-1) + b.unsqueeze(-3), -2)
def max_matmul(a:Tensor, b:Tensor) -> Tensor: return (a.unsqueeze(-1) + b.unsqueeze(-3)).max(-2)

def _steps(start:Tensor, transition:Tensor, emission:Tensor) -> Tensor:
  """steps[t, i, j] scores moving from i to j and seeing observation t there. Every row of the first holds the start."""
  if emission.ndim != 2 or start.shape != emission.shape[1:] or transition.shape != start.shape * 2:
    raise ValueError(f"expected shapes (k,), (k, k) and (length, k), got {start.shape}, {transition.shape} and {emission.shape}")
  return (Tensor.arange(emission.shape[0]) == 0).reshape(-1, 1, 1).where(start, transition) + emission.unsqueeze(1)

def forward_backward(start:Tensor, transition:Tensor, emission:Tensor) -> tuple[Tensor, Tensor]:
  """The log likelihood of the observations, and the probability (length, states) of each state at each step."""
  steps = _steps(start, transition, emission)
  alpha = steps.associative_scan(log_matmul)[:, 0]
  # beta[t] needs steps[t+1] @ steps[t+2] @ ..., but in a reverse scan the left operand holds the later steps, so the operands are swapped.
  # starting from all zeros sums over the last state, and leaves beta in every column
  beta = steps.associative_scan(lambda later, here: log_matmul(here, later), reverse=True, initial=0, exclusive=True)[..., 0]
  return _logsumexp(alpha[-1], 0), (alpha + beta).softmax(-1)

def viterbi(start:Tensor, transition:Tensor, emission:Tensor) -> tuple[Tensor, Tensor]:
  """The log probability of the likeliest path, and that path (length,)."""
  best, states = _steps(start, transition, emission).associative_scan(max_matmul)[:, 0], Tensor.arange(start.shape[0])
  # back[t] maps the state at t+1 to the best state at t, and the last maps any state to the best end. backtracking composes these maps
  back = (best[:-1].unsqueeze(-1) + transition).argmax(1).cat(best[-1].argmax().expand(1, start.shape[0]))
  def compose(later:Tensor, here:Tensor) -> Tensor: return (later.unsqueeze(-1) == states).where(here.unsqueeze(-2), 0).sum(-1)
  return best[-1].max(), back.associative_scan(compose, reverse=True)[:, 0]

if __name__ == "__main__":
  rolls = [1, 4, 2, 3, 5, 1, 2, 4, 6, 6, 6, 3, 6, 6, 6, 6, 2, 1, 5, 3, 4, 2, 1, 3]
  casino = Tensor([1., 0]).log(), Tensor([[.9, .1], [.1, .9]]).log(), Tensor([[1 / 6, .5 if roll == 6 else .1] for roll in rolls]).log()
  print("rolls    ", *rolls)
  print("die      ", *["FL"[state] for state in viterbi(*casino)[1].numpy()], " (fair or loaded)")
  print("P(loaded)", *[int(p * 10) for p in forward_backward(*casino)[1][:, 1].numpy()], " (tenths)")
