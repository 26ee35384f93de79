"""
The CTC and RNN-T losses, and forced alignment.

`targets` is (batch, tokens). `lengths` and `target_lengths` are (batch,), and what lies beyond them is ignored. -inf marks what cannot happen.
"""
import math
from typing import Callable
from tinygrad import Tensor, dtypes
from tinygrad.dtype import least_upper_dtype, least_upper_float
from tinygrad.helpers import round_up

def _wide(x:Tensor) -> Tensor: return x.cast(least_upper_dtype(x.dtype, dtypes.float32))

def _lengths(name:str, given:Tensor|None, x:Tensor) -> Tensor:
  """At most the length of axis 1 of `x`."""
  whole = Tensor(x.shape[1]).int().expand(x.shape[0])
  if given is None: return whole
  if given.shape == whole.shape and dtypes.is_int(given.dtype): return given.int().clip(0, whole)
  raise ValueError(f"{name} must be integers of shape {whole.shape}, got {given.dtype} of shape {given.shape}")

def _check(log_probs:Tensor, rank:int, targets:Tensor, blank:int) -> None:
  if log_probs.ndim != rank: raise ValueError(f"log_probs must have {rank} axes, got shape {log_probs.shape}")
  if targets.ndim != 2 or targets.shape[0] != log_probs.shape[0] or not dtypes.is_int(targets.dtype):
    raise ValueError(f"targets must be integers of shape ({log_probs.shape[0]}, tokens), got {targets.dtype} of shape {targets.shape}")
  if not 0 <= blank < log_probs.shape[-1]: raise ValueError(f"blank is {blank}, but there are {log_probs.shape[-1]} classes")

def _if_tokens(loss:Tensor, targets:Tensor, counts:Tensor, classes:int, blank:int) -> Tensor:
  """NaN for a sequence with a target that is the blank, or no class."""
  is_bad = ((targets < 0) | (targets.int() >= classes) | (targets.int() == blank)) & (Tensor.arange(targets.shape[1]) < counts[:, None])
  return is_bad.any(1).where(math.nan, loss)

def _log_sum(a:Tensor, b:Tensor) -> Tensor:
  """With one exp, where logaddexp takes two."""
  high, low = (a < b).where(b, a), (a < b).where(a, b)
  return high + (1 + (high > -math.inf).where(low - high, 0).exp()).log()

def _before(x:Tensor, fill:float) -> Tensor: return x.pad((1, 0), value=fill)[:, :-1]

class _Trellis:
  """The states of CTC. State 2i is the blank before token i, and state 2i+1 is that token. Blanks fill the tokens up to whole vectors."""
  def __init__(self, log_probs:Tensor, targets:Tensor, lengths:Tensor|None, target_lengths:Tensor|None, blank:int):
    _check(log_probs, 3, targets, blank)
    self.log_probs, self.blank, self.counts = _wide(log_probs), blank, _lengths("target_lengths", target_lengths, targets)
    self.places = Tensor.arange(places := round_up(int(targets.shape[1]) + 1, 8))
    self.tokens = (self.places < self.counts[:, None]).where(targets.int().pad_to(None, places), blank)
    self.live = (Tensor.arange(log_probs.shape[1]) < _lengths("lengths", lengths, log_probs)[:, None]).unsqueeze(2)

  def run(self, join:Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The scores (batch, 2) of the last blank and the last token. And for each frame and state, how many states back the best path was."""
    may_skip = self.tokens != _before(self.tokens, self.blank)

    def step(carry:tuple[Tensor, Tensor], x:tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, Tensor], Tensor]:
      (blanks, tokens), (frame, is_live) = carry, x
      frame, previous = is_live.where(frame, 0), _before(tokens, -math.inf)
      into_blank = join(blanks, previous)
      onward = may_skip.where(into_blank, blanks)
      moves = (blanks < previous).int().stack((tokens < onward).where(1 + (may_skip & (blanks < previous)), 0), dim=2)
      after = into_blank + frame[:, self.blank, None], join(tokens, onward) + frame.gather(1, self.tokens)
      return (is_live.where(after[0], blanks), is_live.where(after[1], tokens)), moves.cast(dtypes.int8)
    start = (self.places == 0).where(0, -math.inf).cast(self.log_probs.dtype).expand(self.tokens.shape)
    (blanks, tokens), moves = Tensor.scan((self.log_probs, self.live), step, (start, start.const_like(-math.inf)), axis=1)
    is_last = (self.places == self.counts[:, None]).unsqueeze(1)
    return is_last.where(blanks.stack(_before(tokens, -math.inf), dim=1), 0).sum(2), moves.flatten(2)

def ctc_loss(log_probs:Tensor, targets:Tensor, lengths:Tensor|None=None, target_lengths:Tensor|None=None, blank:int=0) -> Tensor:
  """The negative log probability (batch,) of the targets, from `log_probs` (batch, frames, classes). It is inf if they do not fit the frames."""
  trellis = _Trellis(log_probs, targets, lengths, target_lengths, blank)
  ends, _ = trellis.run(_log_sum)
  return _if_tokens(-ends.logsumexp(1), targets, trellis.counts, int(log_probs.shape[2]), blank).cast(least_upper_float(log_probs.dtype))

def forced_align(log_probs:Tensor, targets:Tensor, lengths:Tensor|None=None, target_lengths:Tensor|None=None, blank:int=0) -> tuple[Tensor, Tensor]:
  """
  The log probability (batch,) of the likeliest CTC path that spells the targets, and its class (batch, frames) at each frame.
  The path is -1 past the end of its sequence, and throughout if there is none.
  """
  trellis = _Trellis(log_probs, targets, lengths, target_lengths, blank)
  ends, moves = trellis.run(Tensor.maximum)

  def back(state:Tensor, x:tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]: return state - x[1].where(x[0].gather(1, state), 0), state
  last = 2 * trellis.counts[:, None] - (ends[:, 1:] > ends[:, :1])
  _, states = Tensor.scan((moves, trellis.live), back, last, axis=1, reverse=True)
  score = _if_tokens(ends.max(1), targets, trellis.counts, int(log_probs.shape[2]), blank)
  classes = (states[..., 0] % 2 == 1).where(trellis.tokens.gather(1, states[..., 0] // 2), blank)
  path = (trellis.live[..., 0] & (score > -math.inf)[:, None]).where(classes, -1)
  return score.cast(least_upper_float(log_probs.dtype)), path

def rnnt_loss(log_probs:Tensor, targets:Tensor, lengths:Tensor|None=None, target_lengths:Tensor|None=None, blank:int=0) -> Tensor:
  """The negative log probability (batch,) of the targets, from a transducer's `log_probs` (batch, frames, tokens + 1, classes)."""
  _check(log_probs, 4, targets, blank)
  batch, frames, places, classes = log_probs.shape
  if places != targets.shape[1] + 1: raise ValueError(f"log_probs has {places} places for {targets.shape[1]} tokens, and needs one more than those")
  counts, place = _lengths("target_lengths", target_lengths, targets), Tensor.arange(places)
  used = _lengths("lengths", lengths, log_probs)[:, None]
  live = (Tensor.arange(frames) < used).unsqueeze(2)
  tokens = targets.int().pad((0, 1))[:, None, :, None].expand(batch, frames, places, 1)
  emits = _diagonals((live & (place < counts[:, None, None])).where(_wide(log_probs).gather(3, tokens)[..., 0], -math.inf))
  waits = _diagonals((live & (place <= counts[:, None, None])).where(_wide(log_probs)[..., blank], -math.inf))

  def step(scores:Tensor, x:tuple[Tensor, ...]) -> tuple[Tensor, None]:
    emit, wait, is_live = x
    return is_live.where(_log_sum(scores + wait, _before(scores + emit, -math.inf)), scores), None
  start = (place == 0).where(0, -math.inf).cast(emits.dtype).expand(batch, places)
  last, _ = Tensor.scan((emits, waits, (Tensor.arange(emits.shape[1]) < used + counts[:, None]).unsqueeze(2)), step, start, axis=1)
  total = last.gather(1, counts[:, None])[:, 0]
  return _if_tokens(-(total == -math.inf).where(-math.inf, total), targets, counts, int(classes), blank).cast(least_upper_float(log_probs.dtype))

def _diagonals(x:Tensor) -> Tensor:
  """Row d holds x[:, d - u, u], or -inf where there is none. The cells of a diagonal do not wait for each other."""
  batch, frames, places = x.shape
  # rows that are read one cell too short slide against each other
  rows = x.transpose(1, 2).pad((places - 1, places), value=-math.inf)
  slid = rows.flatten(1)[:, places - 1:-1].reshape(batch, places, rows.shape[2] - 1)
  return slid[..., :frames + places - 1].transpose(1, 2).contiguous()

if __name__ == "__main__":
  letters, heard = "-act", "-cc-a-att-"
  log_probs = Tensor([[[3. * (letter == sound) for letter in letters] for sound in heard]]).log_softmax()
  cat = Tensor([[letters.index(letter) for letter in "cat"]])
  print("heard  ", heard)
  print("aligned", "".join(letters[i] for i in forced_align(log_probs, cat)[1][0].numpy()), f" CTC loss {ctc_loss(log_probs, cat).item():.2f}")
