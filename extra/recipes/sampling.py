"""Top-p sampling: a sort, a cumsum and a gather."""
from tinygrad import Tensor

def top_p(logits:Tensor, p:float, temperature:float=1., uniform:Tensor|None=None) -> Tensor:
  """
  Draws a token for each row of `logits`, from the fewest most likely ones whose probabilities add up to `p`.
  `uniform` holds a number in [0, 1) for each row, and is random by default.
  """
  if not 0 < p <= 1: raise ValueError(f"p must lie in (0, 1], got {p}")
  if not temperature > 0: raise ValueError(f"temperature must be positive, got {temperature}")
  if uniform is None: uniform = logits[..., 0].float().rand_like()
  if uniform.shape != logits.shape[:-1]: raise ValueError(f"uniform has shape {uniform.shape}, not {logits.shape[:-1]}")
  ranked, tokens = logits.sort(descending=True)
  # cumsum never falls, and never moves at a zero, so a token that is ruled out cannot be drawn
  mass = ((ranked.float() - ranked[..., :1]) / temperature).exp().cumsum(-1)
  last = (mass < p * mass[..., -1:]).sum(-1, keepdim=True)
  drawn = (mass <= uniform.unsqueeze(-1) * mass.gather(-1, last)).sum(-1, keepdim=True)
  return tokens.gather(-1, drawn).squeeze(-1)

if __name__ == "__main__":
  probabilities = [.1, .5, .05, .35]
  tokens = top_p(Tensor(probabilities).log().expand(1000, 4), p=.8)
  print("probabilities:", probabilities)
  print("tokens drawn with p = 0.8:", sorted(set(tokens.data())))
