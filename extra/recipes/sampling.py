"""Top-p sampling: a sort, a cumsum and a gather."""
import math
from tinygrad import Tensor, dtypes
from tinygrad.dtype import least_upper_dtype

def _weights(ranked:Tensor, temperature:float) -> Tensor:
  """Probabilities up to a factor, from logits in falling order."""
  top = ranked[..., :1]
  # the comparisons stand in for inf - inf, and for an infinity over an extreme temperature
  return (ranked == top).where(1, (ranked - top == -math.inf).where(0, ((ranked - top) / temperature).exp()))

def top_p(logits:Tensor, p:float, temperature:float=1., uniform:Tensor|None=None) -> Tensor:
  """
  Draws a token for each row of `logits`, from the fewest most likely ones whose probabilities add up to `p`.
  `uniform` holds a number in [0, 1) for each row, and is random by default.

  A logit of -inf or NaN rules its token out, and a row with no other gives -1. Tokens at +inf share all of the probability.
  """
  if not 0 < p <= 1: raise ValueError(f"p must lie in (0, 1], got {p}")
  if not temperature > 0: raise ValueError(f"temperature must be positive, got {temperature}")
  if logits.ndim == 0 or logits.shape[-1] == 0: raise ValueError(f"logits must have a last axis with at least one token, got {logits.shape}")
  if uniform is None: uniform = logits[..., 0].float().rand_like()
  if uniform.shape != logits.shape[:-1]: raise ValueError(f"uniform has shape {uniform.shape}, not {logits.shape[:-1]}")
  logits = logits.cast(least_upper_dtype(logits.dtype, dtypes.float32))
  ranked, tokens = logits.isnan().where(-math.inf, logits).sort(descending=True)
  # cumsum never falls, and never moves at a zero, so a token that is ruled out cannot be drawn
  mass = _weights(ranked, temperature).cumsum(-1)
  last = (mass < p * mass[..., -1:]).sum(-1, keepdim=True)
  drawn = (mass <= uniform.unsqueeze(-1) * mass.gather(-1, last)).sum(-1, keepdim=True)
  # a narrow uniform may have been rounded up to 1
  token = tokens.gather(-1, drawn.minimum(last))
  return (ranked[..., :1] == -math.inf).where(-1, token).squeeze(-1)

if __name__ == "__main__":
  probabilities = [.1, .5, .05, .35]
  tokens = top_p(Tensor(probabilities).log().expand(1000, 4), p=.8)
  print("probabilities:", probabilities)
  print("tokens drawn with p = 0.8:", sorted(set(tokens.data())))
