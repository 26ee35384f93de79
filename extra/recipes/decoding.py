"""Beam search, as one scan."""
import math
from typing import Callable, NamedTuple
from tinygrad import Tensor, dtypes
from tinygrad.dtype import least_upper_dtype, least_upper_float

State = tuple[Tensor, ...]

class Beams(NamedTuple):
  """The best comes first. A beam that no sequence fills has a score of -inf."""
  tokens: Tensor   # (batch, beams, steps), and -1 past the length
  scores: Tensor   # (batch, beams)
  lengths: Tensor  # (batch, beams), with the end token

def _of_parents(x:Tensor, parents:Tensor) -> Tensor: return x.gather(1, parents.reshape(parents.shape + (1,) * (x.ndim - 2)).expand(x.shape))

def beam_search(model:Callable[[State, Tensor], tuple[State, Tensor]], state:State, start:Tensor, beams:int, steps:int,
                end:int|None=None, lengths:Tensor|None=None) -> Beams:
  """
  `model(state, tokens)` gets the last token (batch, beams) of each beam. It returns the next state, and the log probabilities
  (batch, beams, vocabulary) of the next token. `state` is a tuple of tensors (batch, ...), which the model gets as (batch, beams, ...).
  `start` (batch,) is the first token that it sees. A beam stops after the token `end`, or after `lengths` (batch,) tokens.
  """
  if start.ndim != 1 or not dtypes.is_int(start.dtype): raise ValueError(f"start must be integers (batch,), got {start.dtype} of shape {start.shape}")
  if beams < 1 or steps < 0: raise ValueError(f"beams must be at least 1 and steps at least 0, got {beams} and {steps}")
  if not isinstance(state, tuple) or any(x.shape[:1] != start.shape for x in state):
    raise ValueError(f"state must be a tuple of tensors with a first axis of {start.shape[0]}, got {state}")
  if lengths is not None and (lengths.shape != start.shape or not dtypes.is_int(lengths.dtype)):
    raise ValueError(f"lengths must be integers of shape {start.shape}, got {lengths.dtype} of shape {lengths.shape}")
  tokens, state = start.int()[:, None].expand(-1, beams), tuple(x[:, None].expand(x.shape[0], beams, *x.shape[1:]) for x in state)
  dtype = least_upper_float((first := model(state, tokens)[1]).dtype)
  if first.ndim != 3 or first.shape[:2] != tokens.shape: raise ValueError(f"model gives shape {first.shape} for tokens of shape {tokens.shape}")
  if end is not None and not 0 <= end < first.shape[2]: raise ValueError(f"end is {end}, but the vocabulary has {first.shape[2]} tokens")

  def step(carry:tuple[State, Tensor, Tensor, Tensor], is_live:Tensor) -> tuple[tuple[State, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
    state, tokens, scores, has_ended = carry
    state, log_probs = model(state, tokens)
    # a beam that has stopped goes on in one way, at no cost
    stopped, vocabulary = has_ended | ~is_live, int(log_probs.shape[2])
    log_probs = stopped.unsqueeze(2).where((Tensor.arange(vocabulary) == 0).where(0, -math.inf), log_probs)
    scores, picks = (scores.unsqueeze(2) + log_probs).flatten(1).topk(beams)
    parents, tokens = picks // vocabulary, picks % vocabulary
    stopped = _of_parents(stopped, parents) | (scores == -math.inf)
    carry = tuple(_of_parents(x, parents) for x in state), tokens, scores, stopped if end is None else stopped | (tokens == end)
    return carry, (parents, stopped.where(-1, tokens))

  def back(beam:Tensor, x:tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]: return x[0].gather(1, beam), x[1].gather(1, beam)

  own = Tensor.arange(beams).expand(tokens.shape)
  live = (Tensor.arange(steps) < (steps if lengths is None else lengths[:, None])).expand(start.shape[0], steps).unsqueeze(2)
  scores = (own == 0).where(0, -math.inf).cast(least_upper_dtype(dtype, dtypes.float32))
  (_, _, scores, _), choices = live.scan(step, (state, tokens, scores, own < 0), axis=1, redraw=True)
  found = Tensor.scan(choices, back, own, axis=1, reverse=True)[1].transpose(1, 2)
  found = (scores == -math.inf).unsqueeze(2).where(-1, found)
  return Beams(found, scores.cast(dtype), (found >= 0).sum(2))

if __name__ == "__main__":
  # the likelier first token leads to an unlikely second one
  bigrams = Tensor([[0, .6, .4, 0], [0, .35, .35, .3], [0, 0, .1, .9], [0, 0, 0, 1]]).log()
  best = beam_search(lambda state, tokens: (state, bigrams[tokens]), (), Tensor([0]), beams=2, steps=4, end=3)
  print("tokens", best.tokens[0].tolist(), "with probabilities", best.scores[0].exp().numpy().round(3))
