"""Dynamic time warping and edit distance. Lengths are (batch,), and what lies beyond them is ignored."""
import math
from typing import NamedTuple
from tinygrad import Tensor, dtypes
from tinygrad.dtype import least_upper_dtype, least_upper_float
from tinygrad.helpers import ceildiv

_UP, _LEFT = 1, 2  # the bits of a move
_WORD = 32

def _lengths(name:str, given:Tensor|None, x:Tensor, axis:int) -> Tensor:
  """As (batch, 1), and at most the length of that axis of `x`."""
  whole = Tensor(x.shape[axis]).int().expand(x.shape[0])
  if given is None: return whole[:, None]
  if given.shape == whole.shape and dtypes.is_int(given.dtype): return given.int().clip(0, whole)[:, None]
  raise ValueError(f"{name} must be integers of shape {whole.shape}, got {given.dtype} of shape {given.shape}")

def dtw(cost:Tensor, rows:Tensor|None=None, columns:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """
  The least total (batch,) of `cost` (batch, n, m) along a path from corner to corner, and that path (batch, n + m - 1, 2), padded with -1.
  `rows` and `columns` are the lengths. A cost of inf or NaN bars its cell. With no path, the total is inf and the path is empty.
  """
  if cost.ndim != 3 or 0 in cost.shape[1:]: raise ValueError(f"cost must have shape (batch, n, m), with n and m at least 1, got {cost.shape}")
  rows, columns = _lengths("rows", rows, cost, 1), _lengths("columns", columns, cost, 2)
  wide = cost.cast(least_upper_dtype(cost.dtype, dtypes.float32))

  def cell(left:Tensor, x:tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    from_above, own = x
    return (total := (left < from_above).where(left, from_above) + own), total

  def row(carry:tuple[Tensor, Tensor], x:tuple[Tensor, Tensor]) -> tuple[tuple[Tensor, Tensor], Tensor]:
    (corner, above), (own, is_live) = carry, x
    diagonal, barred = corner.cat(above[:, :-1], dim=1), corner.const_like(math.inf)
    from_above = (above < diagonal).where(above, diagonal)
    _, totals = Tensor.scan((from_above, own.isnan().where(math.inf, own)), cell, barred[:, 0], axis=1)
    move = (barred.cat(totals[:, :-1], dim=1) < from_above).where(_LEFT, (above < diagonal).where(_UP, _UP | _LEFT))
    return (barred, is_live.where(totals, above)), move.cast(dtypes.int8)
  start = wide[:, 0, :1].const_like(0), wide[:, 0].const_like(math.inf)
  (_, last), moves = Tensor.scan((wide, (Tensor.arange(cost.shape[1]) < rows).unsqueeze(2)), row, start, axis=1)
  total = (columns > 0).where(last.gather(1, columns - 1), math.inf)
  return total[:, 0].cast(least_upper_float(cost.dtype)), _path(moves, (total < math.inf).where(rows.cat(columns, dim=1) - 1, -1))

def _path(moves:Tensor, end:Tensor) -> Tensor:
  batch, n, m = map(int, moves.shape)
  def back(at:Tensor, _:Tensor) -> tuple[Tensor, Tensor]:
    move = moves.flatten(1).gather(1, at[:, :1] * m + at[:, 1:]).int()
    return (at.max(1, keepdim=True) > 0).where(at - (move & _UP).cat(move // _LEFT, dim=1), -1), at
  places = Tensor.arange(n + m - 1)
  _, backwards = places.expand(batch, -1).scan(back, end, axis=1)
  # an index out of range reads zero
  source = (backwards[..., 0] >= 0).sum(1, keepdim=True) - 1 - places
  return (backwards + 1).gather(1, source.unsqueeze(2).expand(backwards.shape)) - 1

class _Deltas(NamedTuple):
  """Neighbouring cells of the table of distances differ by at most 1. Each pair of them has a bit in both of these, as in Myers (1999)."""
  rises: Tensor
  falls: Tensor

def edit_distance(a:Tensor, b:Tensor, a_lengths:Tensor|None=None, b_lengths:Tensor|None=None) -> Tensor:
  """The fewest insertions, deletions and substitutions (batch,) that turn each row of `a` (batch, n) into that of `b` (batch, m)."""
  if a.ndim != 2 or b.ndim != 2 or a.shape[0] != b.shape[0]:
    raise ValueError(f"expected shapes (batch, n) and (batch, m), got {a.shape} and {b.shape}")
  rows, columns = _lengths("a_lengths", a_lengths, a, 1), _lengths("b_lengths", b_lengths, b, 1)
  if (n := int(a.shape[1])) == 0: return columns[:, 0]
  words = ceildiv(n, _WORD)
  def by_word(x:Tensor) -> Tensor: return x.pad_to(None, words * _WORD).reshape(-1, words, _WORD).transpose(1, 2).contiguous()
  symbols, bit = by_word(a), Tensor([1 << i for i in range(_WORD)], a.device, dtypes.uint32)[:, None]

  def column(deltas:_Deltas, x:tuple[Tensor, Tensor]) -> tuple[_Deltas, None]:
    symbol, is_live = x
    matches = (symbols == symbol[:, None, None]).where(bit, 0).sum(1)
    first_row = _Deltas(matches[:, 0].const_like(1), matches[:, 0].const_like(0))
    _, after = Tensor.scan((deltas, matches), _next_word, first_row, axis=1)
    return _Deltas(is_live.where(after.rises, deltas.rises), is_live.where(after.falls, deltas.falls)), None
  flat = symbols[:, 0].const_like(0, dtypes.uint32)
  last, _ = Tensor.scan((b, (Tensor.arange(b.shape[1]) < columns).unsqueeze(2)), column, _Deltas(~flat, flat), axis=1)
  deltas = (last.rises[:, None] & bit != 0).int() - (last.falls[:, None] & bit != 0).int()
  return columns[:, 0] + by_word(Tensor.arange(n) < rows).where(deltas, 0).sum((1, 2))

def _next_word(across:_Deltas, x:tuple[_Deltas, Tensor]) -> tuple[_Deltas, _Deltas]:
  """`across` is the delta from the column before to this one, in the row above the word."""
  down, matches = x
  seeds = matches | across.falls
  level = (((seeds & down.rises) + down.rises) ^ down.rises) | seeds | down.falls  # cells that equal the one up and to the left
  own = _Deltas(down.falls | ~(level | down.rises), down.rises & level)
  above = _Deltas(own.rises << 1 | across.rises, own.falls << 1 | across.falls)
  return _Deltas(own.rises >> _WORD - 1, own.falls >> _WORD - 1), _Deltas(above.falls | ~(level | above.rises), above.rises & level)

if __name__ == "__main__":
  print("kitten to sitting:", edit_distance(Tensor([list(b"kitten")]), Tensor([list(b"sitting")])).item(), "edits")
  total, path = dtw((Tensor([0, 1, 3, 1])[None, :, None] - Tensor([0, 0, 1, 3, 3, 1])).abs())
  print("warped at a cost of", total.item(), "along", [tuple(map(int, at)) for at in path[0].numpy() if at[0] >= 0])
