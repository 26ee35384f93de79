# A scan made of ordinary ops. It runs any function on any device, and autograd gives its gradient.
from typing import Callable
from tinygrad.uop.axis import cut, delay, head, is_head, put
from tinygrad.uop.ops import UOp

Combine = Callable[[list[UOp], list[UOp]], list[UOp]]

def tree(xs:list[UOp], fn:Combine, axis:int, reverse:bool=False) -> list[UOp]:
  """Scans the pairs to get the odd positions, then fills in the even ones: 2n combines, 2*log2(n) deep."""
  if reverse: return [y.flip(axis) for y in tree([x.flip(axis) for x in xs], fn, axis)]
  if isinstance(n:=xs[0].shape[axis], UOp): return _padded_tree(xs, fn, axis, n)
  if n == 1: return xs

  def every_other(start:int, count:int) -> list[UOp]:
    return [cut(cut(_pairs(x, axis), axis+1, start%2, 1).squeeze(axis+1), axis, start//2, count) for x in xs]
  def combine(left:list[UOp], right:list[UOp]) -> list[UOp]: return [y.contiguous_backward().contiguous() for y in fn(left, right)]

  odd = tree(combine(every_other(0, n//2), every_other(1, n//2)), fn, axis)
  even = combine([cut(y, axis, 0, (n-1)//2) for y in odd], every_other(2, (n-1)//2)) if n > 2 else odd
  return [_weave(*parts, axis) for parts in zip(xs, even, odd)]

def _pairs(x:UOp, axis:int) -> UOp:
  n = int(x.shape[axis])
  return x.pad_to(put(x.shape, axis, n + n%2)).unflatten(axis, ((n+1)//2, 2))

def _weave(x:UOp, even:UOp, odd:UOp, axis:int) -> UOp:
  """Returns x[0], odd[0], even[0], odd[1], even[1] and so on, up to the length of `x`."""
  pairs = _pairs(x, axis)
  even, odd = (y.pad_to(put(y.shape, axis, pairs.shape[axis])).unsqueeze(axis+1) for y in (even, odd))
  woven = is_head(pairs, axis+1).where(is_head(pairs, axis).where(pairs, delay(even, axis)), odd)
  return cut(woven.flatten(axis, axis+1), axis, 0, x.shape[axis]).contiguous()

def _padded_tree(xs:list[UOp], fn:Combine, axis:int, n:UOp) -> list[UOp]:
  """A Variable length is padded to its maximum. One more leaf tells the real elements from the padding."""
  def masked(left:list[UOp], right:list[UOp]) -> list[UOp]:
    *_, real = right
    # in place of padding fn gets the head, since a zero gradient times the derivative at padding could be NaN
    def unpadded(side:list[UOp]) -> list[UOp]:
      return [real.reshape(put((1,)*x.ndim, axis, -1)).where(y, head(x, axis).detach()) for y,x in zip(side, xs)]
    return [*fn(unpadded(left), unpadded(right)), real]
  padded = [x.pad_to(put(x.shape, axis, n.vmax)) for x in (*xs, UOp.const(True).expand((1,)*axis + (n,)))]
  return [cut(y, axis, 0, n) for y in tree(padded, masked, axis)[:len(xs)]]
