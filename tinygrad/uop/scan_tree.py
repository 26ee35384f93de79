# A scan made of ordinary ops. It runs any function on any device, and autograd gives its gradient.
from typing import Callable
from tinygrad.uop.axis import cut, delay, extend, head, is_head, put
from tinygrad.uop.ops import UOp

Combine = Callable[[list[UOp], list[UOp]], list[UOp]]

PLACEHOLDER = "scan operand"

def placeholders(xs:list[UOp], axis:int, length:int) -> list[UOp]:
  return [UOp.param(next(UOp.unique_num), x.dtype, put(x.shape, axis, length), x.device, name=PLACEHOLDER) for x in xs]

def refuse_placeholder(param:UOp) -> None:
  if param.arg.name == PLACEHOLDER: raise IndexError("a scan's fn is traced, so it must not realize its operands or read their values")

def check_combine(xs:list[UOp], fn:Combine, axis:int) -> None:
  """A bad `fn` fails here, whatever the length. One that shortens its batch passes at 1, and one that squeezes it passes at 2."""
  for length in (2, 1): fn(placeholders(xs, axis, length), placeholders(xs, axis, length))

def scan(xs:list[UOp], fn:Combine, axis:int, reverse:bool, initial:list[UOp]|None, exclusive:bool, inclusive:Callable|None=None) -> list[UOp]:
  """Leaves an inclusive scan of at least two elements to `inclusive`, or to the tree."""
  check_combine(xs, fn, axis)
  n = xs[0].shape[axis]
  if n == 0: return [fresh(x) for x in xs]
  if initial is not None: xs = _start_from(initial, xs, fn, axis, reverse, exclusive)
  return [fresh(x) for x in xs] if n == 1 else (inclusive or tree)(xs, fn, axis, reverse)

def _start_from(initial:list[UOp], xs:list[UOp], fn:Combine, axis:int, reverse:bool, exclusive:bool) -> list[UOp]:
  """The input whose plain scan is the scan of `xs` from `initial`."""
  heads = initial if exclusive else fn(initial, [head(x, axis, reverse) for x in xs])
  rests = [delay(x, axis, reverse) for x in xs] if exclusive else xs
  # a head is padded and not broadcast, or its gradient would be a sum over the whole axis
  return [is_head(x, axis, reverse).where(extend(h, axis, x.shape[axis]-1, reverse), x) for h,x in zip(heads, rests)]

def tree(xs:list[UOp], fn:Combine, axis:int, reverse:bool=False) -> list[UOp]:
  if reverse: return [y.flip(axis) for y in tree([x.flip(axis) for x in xs], fn, axis)]
  if isinstance(n:=xs[0].shape[axis], UOp): return _padded_tree(xs, fn, axis, n)
  # the result reads only what was stored on the way, so it is safe from a later assign to the input
  return _level(xs, [scratch(fresh(head(x, axis))) for x in xs], fn, axis)

def fresh(x:UOp) -> UOp:
  """A node of its own, which shares neither a buffer nor a gradient with `x`."""
  return UOp.const(True).where(x, x)

def scratch(x:UOp) -> UOp:
  """Stores `x`. The tag keeps realize from putting the buffer in the place of `x`, which would cut the gradient."""
  return x.contiguous(tag=())

def _level(xs:list[UOp], heads:list[UOp], fn:Combine, axis:int) -> list[UOp]:
  """Scans the pairs to get the odd positions, then fills in the even ones: 2n combines in all, 2*log2(n) deep."""
  if (n:=int(xs[0].shape[axis])) == 1: return heads
  def every_other(start:int, count:int) -> list[UOp]:
    pairs = [x.pad_to(put(x.shape, axis, n + n%2)).unflatten(axis, ((n+1)//2, 2)) for x in xs]
    return [cut(cut(p, axis+1, start%2, 1).squeeze(axis+1), axis, start//2, count) for p in pairs]
  def combine(left:list[UOp], right:list[UOp]) -> list[UOp]: return [scratch(y.contiguous_backward()) for y in fn(left, right)]

  joined = combine(every_other(0, n//2), every_other(1, n//2))
  odd = [scratch(y) for y in _level(joined, [head(y, axis) for y in joined], fn, axis)]
  even = combine([cut(y, axis, 0, (n-1)//2) for y in odd], every_other(2, (n-1)//2)) if n > 2 else odd
  return [_weave(*parts, axis, n) for parts in zip(heads, even, odd)]

def _weave(first:UOp, even:UOp, odd:UOp, axis:int, n:int) -> UOp:
  """Returns `n` of first, odd[0], even[0], odd[1], even[1] and so on."""
  first, even, odd = (y.pad_to(put(y.shape, axis, (n+1)//2)).unsqueeze(axis+1) for y in (first, even, odd))
  evens = is_head(even, axis).where(first, delay(even, axis))
  pairs = is_head(odd.expand(put(odd.shape, axis+1, 2)), axis+1).where(evens, odd)
  return cut(pairs.flatten(axis, axis+1), axis, 0, n)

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
