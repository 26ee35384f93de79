"""
Forward-backward and Viterbi for a hidden Markov model, and the loss of a linear-chain CRF.

Everything is a log probability, and -inf marks what cannot happen: start is (states,), transition is (from, to), and emission is
(..., length, states), the likelihood of each observation in each state. `lengths` (...) gives the steps that count in each sequence.
"""
import math
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType, least_upper_dtype, least_upper_float, strong_dtype, sum_acc_dtype

def _wide(dtype:DType) -> DType:
  """What to compute in. Scores are shifted below zero, so integers need a sign."""
  if dtypes.is_float(dtype): return least_upper_dtype(dtype, dtypes.float32)
  return dtypes.int64 if dtype == dtypes.uint64 else least_upper_dtype(dtype, dtypes.int32)

def _peak(x:Tensor, axis:int=-1) -> Tensor:
  """What to subtract from x to bring its maximum to zero."""
  return ((peak := x.max(axis, keepdim=True).detach()).abs() < math.inf).where(peak, 0)

def _paths(a:Tensor, b:Tensor) -> Tensor:
  """The score (..., from, via, to) of each step by `a` and then by `b`."""
  dtype = _wide(least_upper_dtype(a.dtype, b.dtype))
  return a.cast(dtype).unsqueeze(-1) + b.cast(dtype).unsqueeze(-3)

def log_matmul(a:Tensor, b:Tensor) -> Tensor: return _paths(a, b).logsumexp(-2).cast(least_upper_float(least_upper_dtype(a.dtype, b.dtype)))
def max_matmul(a:Tensor, b:Tensor) -> Tensor: return _paths(a, b).max(-2).cast(least_upper_dtype(a.dtype, b.dtype))

class _Chain:
  """Checked and widened inputs, and the `dtype` of results. Past the end of a sequence its emission is zero, whatever the padding holds."""
  def __init__(self, start:Tensor, transition:Tensor, emission:Tensor, lengths:Tensor|None, takes_ints:bool=False):
    if emission.ndim < 2 or start.shape != emission.shape[-1:] or transition.shape != start.shape * 2:
      raise ValueError(f"expected shapes (k,), (k, k) and (..., length, k), got {start.shape}, {transition.shape} and {emission.shape}")
    *batch, length, states = emission.shape
    if lengths is not None and (lengths.shape != tuple(batch) or not dtypes.is_int(lengths.dtype)):
      raise ValueError(f"lengths must be integers of shape {tuple(batch)}, got {lengths.dtype} of shape {lengths.shape}")
    given = strong_dtype(least_upper_dtype(start.dtype, transition.dtype, emission.dtype, dtypes.weakint if takes_ints else dtypes.weakfloat))
    self.dtype, dtype = given if dtypes.is_float(given) else sum_acc_dtype(given), _wide(given)
    # the steps run in order, so each device needs all of them
    if isinstance(devices := emission.device, tuple) and emission.uop.axis == len(batch): emission = emission.to(devices[0]).to(devices)
    self.axis, self.start, self.transition = len(batch), start.cast(dtype).expand(*batch, states), transition.cast(dtype)
    steps, end = Tensor.arange(length).unsqueeze(-1), Tensor(length)
    left = (end if lengths is None else lengths.int().minimum(end)[..., None, None]) - steps
    self.live, self.is_last = (mask.expand(*batch, length, 1) for mask in (left > 0, left == 1))
    self.emission = (emission if lengths is None else self.live.where(emission, 0)).cast(dtype)

  def observe(self, prior:Tensor, emission:Tensor) -> tuple[Tensor, Tensor]:
    """The scores of the states after an observation, less the shift that keeps them small enough for float32. And that shift."""
    scores = prior + (emission - (seen := _peak(emission)))
    return scores - (peak := _peak(scores)), seen + peak

  def moves(self, scores:Tensor) -> Tensor: return scores.unsqueeze(-1) + self.transition

  def total(self, shifts:Tensor) -> Tensor:
    # cumsum makes up for its rounding, and sum does not
    return self.live.where(shifts, 0).cumsum(-2)[..., -1:, 0].sum(-1).cast(self.dtype)

def forward_backward(start:Tensor, transition:Tensor, emission:Tensor, lengths:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """
  The log likelihood (...) of each sequence, and the probability (..., length, states) of each state at each step.
  That is 0 past the end of a sequence, and NaN throughout one that cannot happen.
  """
  chain = _Chain(start, transition, emission, lengths)

  def forward(prior:Tensor, x:tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
    emission, is_last = x
    scores, shift = chain.observe(prior, emission)
    prior = chain.moves(scores).logsumexp(-2)
    return prior, (scores, prior, shift + is_last.where(is_last.where(scores, 0).logsumexp(-1).unsqueeze(-1), 0))
  _, (scores, priors, shifts) = Tensor.scan((chain.emission, chain.is_last), forward, chain.start, chain.axis)

  def backward(later:Tensor, x:tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    scores, prior, is_last, live = x
    # the probability of each state given the next one. being at most 1, it needs no logs
    came_from = (chain.moves(scores) - (prior > -math.inf).where(prior, 0).unsqueeze(-2)).exp()
    weights = is_last.where(scores.exp(), (came_from * later.unsqueeze(-2)).sum(-1))
    return weights, live.where(weights / live.where(weights.sum(-1, keepdim=True), 1), 0)
  _, posterior = Tensor.scan((scores, priors, chain.is_last, chain.live), backward, chain.start.const_like(0), chain.axis, reverse=True)
  return chain.total(shifts), posterior.cast(chain.dtype)

def viterbi(start:Tensor, transition:Tensor, emission:Tensor, lengths:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """The log probability (...) of the likeliest path, and that path (..., length). It is -1 past the end of its sequence."""
  chain = _Chain(start, transition, emission, lengths, takes_ints=True)

  def forward(prior:Tensor, x:tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    emission, is_last = x
    scores, shift = chain.observe(prior, emission)
    # for each next state, the best one to come from
    best = is_last.where(scores.argmax(-1, keepdim=True), chain.moves(scores).argmax(-2))
    return chain.moves(scores).max(-2), (best, shift + is_last.where(scores.max(-1, keepdim=True), 0))
  _, (best, shifts) = Tensor.scan((chain.emission, chain.is_last), forward, chain.start, chain.axis)

  def backward(later:Tensor, x:tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    best, live = x
    state = best.gather(-1, later)
    return state, live.where(state, -1).squeeze(-1)
  _, path = Tensor.scan((best, chain.live), backward, chain.start[..., :1].const_like(0).int(), chain.axis, reverse=True)
  return chain.total(shifts), path

def crf_loss(start:Tensor, transition:Tensor, emission:Tensor, tags:Tensor, lengths:Tensor|None=None) -> Tensor:
  """The negative log probability (...) of the `tags` (..., length). The scores need not be normalized. A tag out of range gives NaN."""
  chain = _Chain(start, transition, emission, lengths)
  if tags.shape != emission.shape[:-1] or not dtypes.is_int(tags.dtype):
    raise ValueError(f"tags must be integers of shape {emission.shape[:-1]}, got {tags.dtype} of shape {tags.shape}")
  states = Tensor.arange(start.shape[0])

  def step(carry:tuple[Tensor, ...], x:tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], None]:
    (prior, tagged_prior, loss), (emission, tag, is_last, live) = carry, x
    scores, shift = chain.observe(prior, emission)
    is_tag = tag == states
    tagged = is_tag.where(tagged_prior + emission, 0).sum(-1, keepdim=True)
    term = shift - tagged + is_last.where(is_last.where(scores, 0).logsumexp(-1).unsqueeze(-1), 0)
    loss = loss + live.where(term + ((tag < 0) | (tag >= len(states))).where(math.nan, 0), 0)
    return (chain.moves(scores).logsumexp(-2), is_tag.unsqueeze(-1).where(chain.transition, 0).sum(-2), loss), None
  initial = chain.start, chain.start, chain.start[..., :1].const_like(0)
  (_, _, loss), _ = Tensor.scan((chain.emission, tags.unsqueeze(-1), chain.is_last, chain.live), step, initial, chain.axis)
  return loss.squeeze(-1).cast(chain.dtype)

if __name__ == "__main__":
  rolls = [1, 4, 2, 3, 5, 1, 2, 4, 6, 6, 6, 3, 6, 6, 6, 6, 2, 1, 5, 3, 4, 2, 1, 3]
  casino = Tensor([1., 0]).log(), Tensor([[.9, .1], [.1, .9]]).log(), Tensor([[1 / 6, .5 if roll == 6 else .1] for roll in rolls]).log()
  print("rolls    ", *rolls)
  print("die      ", *["FL"[state] for state in viterbi(*casino)[1].numpy()], " (fair or loaded)")
  print("P(loaded)", *[int(p * 10) for p in forward_backward(*casino)[1][:, 1].numpy()], " (tenths)")
