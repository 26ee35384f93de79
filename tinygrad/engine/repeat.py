# Two markers in a LINEAR repeat the calls between them. Every pass over it sees those calls once, and the markers as calls on the buffers
# that have to last from one round to the next.
from typing import Callable, Iterator, Sequence
from tinygrad.device import Buffer, MultiBuffer
from tinygrad.uop.ops import Ops, UOp

def repeat(calls:list[UOp], rounds:int, lasting:Sequence[UOp], goes_on:UOp|None=None) -> list[UOp]:
  """It ends sooner if the buffer `goes_on` holds zero after a round, on all its devices."""
  if rounds <= 1 or not calls: return calls * rounds
  start = UOp(Ops.CUSTOM_FUNCTION, src=(UOp.const(rounds),), arg="repeat").call(*lasting)
  end = UOp(Ops.CUSTOM_FUNCTION, arg="again" if goes_on is None else "again if").call(*([] if goes_on is None else [goes_on]), *lasting)
  return [start, *calls, end]

def marker_of(call:UOp) -> str|None:
  return call.src[0].arg if call.src[0].op is Ops.CUSTOM_FUNCTION and call.src[0].arg in ("repeat", "again", "again if") else None

def outermost(calls:Sequence[UOp]) -> list[list[UOp]]:
  """Each call by itself, but for those of a repeat."""
  groups, depth = list[list[UOp]](), 0
  for call in calls:
    if depth == 0: groups.append([])
    groups[-1].append(call)
    if marker:=marker_of(call): depth += 1 if marker == "repeat" else -1
  return groups

def calls_in_order(calls:Sequence[UOp], arguments:Callable[[UOp], list[UOp]]) -> Iterator[UOp]:
  starts: list[tuple[int, int]] = []  # of the repeats that are running, with the rounds that each has left
  place = 0
  while place < len(calls):
    call, place = calls[place], place + 1
    if (marker:=marker_of(call)) == "repeat": starts.append((place, call.src[0].src[0].val))
    elif marker is None: yield call
    else:
      start, left = starts.pop()
      if left == 1 or (marker == "again if" and not _is_set(arguments(call)[0].buffer)): continue
      starts.append((place:=start, left - 1))

def _is_set(flag:Buffer|MultiBuffer) -> bool: return any(any(b.as_memoryview()) for b in (flag.bufs if isinstance(flag, MultiBuffer) else [flag]))
