# The first few of a sort, on a CPU. A task walks a lane with the best so far in order, and skips each block that holds no better key.
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.schedule.index.tasks import call_kernel, share_tasks
from tinygrad.schedule.kernel.builder import Builder, new_buffer, written_by
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.statements import Assign, For, If, Statement, emit
from tinygrad.schedule.kernel.vector import Vectorizer
from tinygrad.uop.ops import AxisType, Ops, UOp

BLOCK = 32

def select(machine:Machine, node:UOp) -> UOp:
  axis, count = node.arg.axis, node.arg.count
  scores = (node.src[0] ^ (2**node.arg.bits - 1)).transpose(axis, -1)
  *lanes, length = scores.max_shape
  out = new_buffer(node, (*lanes, count), machine.device)

  def body(k:Builder, scores:UOp) -> UOp:
    # a thread that has run out of tasks repeats one, and writes the same values
    launch, lane, _ = share_tasks(k, tuple(lanes), machine.threads(scores.max_numel()))
    best, held, peak = _Ranking(k, count, scores), k.scratch((BLOCK,), scores.dtype), k.scratch((1,), scores.dtype).index(0)
    block, loaded, tried, place = k.loops(ceildiv(length, BLOCK), BLOCK, BLOCK, count)
    over, = k.loops(BLOCK, kind=AxisType.REDUCE)
    start = (block * BLOCK).minimum(length - BLOCK)  # the last block overlaps its neighbour
    score, position = held.index(tried), start + tried
    one_by_one = For((tried,), [If(best.takes(score, position) & (position >= block * BLOCK), best.insert(score, position))])
    walk = For((block,), [*_fitted(k, Assign(held.index(loaded), k.read((*lane, start + loaded), scores)[0], (loaded,))),
                          *_fitted(k, Assign(peak, held.index(over).reduce(over, arg=Ops.MAX))), If(best.takes(peak, start), [one_by_one])])
    return emit(k, [*best.clear(), walk, Assign(k.read((*lane, place), out)[0], best.positions.index(place + 1), (place,))], launch)
  return written_by(out, call_kernel(machine, "select", body, scores)).transpose(axis, -1)

def _fitted(k:Builder, s:Assign) -> list[Statement]: return Vectorizer(k).fit(s) if k.machine.has_vectors else [s]

class _Ranking:
  """The best scores so far, from place 1. Place 0 holds one that none beats."""
  def __init__(self, k:Builder, count:int, like:UOp):
    self.k, self.count = k, count
    self.scores, self.positions = k.scratch((count + 1,), like.dtype), k.scratch((count + 1,), dtypes.int32)

  def clear(self) -> list[Statement]:
    places = self.k.loops(self.count + 1, self.count + 1)
    return [Assign(x.index(place), UOp.const(x.dtype.max, x.dtype), (place,)) for x,place in zip((self.scores, self.positions), places)]

  def takes(self, score:UOp, position:UOp) -> UOp: return (self.scores.index(self.count) < score) | (position < self.count)

  def insert(self, score:UOp, position:UOp) -> list[Statement]:
    """Those that it beats move down a place. The earlier one wins a tie."""
    def stays(place:UOp) -> UOp: return (self.scores.index(place) >= score) & (place <= position)
    moves, copies = list[Statement](), list[Statement]()
    for array,new in (self.scores, score), (self.positions, position.cast(dtypes.int32)):
      spare, (i, j) = self.k.scratch((self.count,), array.dtype), self.k.loops(self.count, self.count)
      moves += _fitted(self.k, Assign(spare.index(i), stays(i + 1).where(array.index(i + 1), stays(i).where(new, array.index(i))), (i,)))
      copies += _fitted(self.k, Assign(array.index(j + 1), spare.index(j), (j,)))
    return moves + copies
