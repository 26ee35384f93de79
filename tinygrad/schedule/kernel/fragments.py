# A team keeps arrays of one shape in registers. Its items form a grid over that shape, and each has the same cells of every such array.
from __future__ import annotations
import collections
from typing import NamedTuple, Sequence
from tinygrad.helpers import prod
from tinygrad.schedule.kernel.builder import Index
from tinygrad.schedule.kernel.vector import flat, in_memory_order, length_of
from tinygrad.uop.axis import put
from tinygrad.uop.ops import Ops, UOp

def squeezed(shape:Sequence[int]) -> tuple[int, ...]: return tuple(n for n in shape if n != 1)

class Fragments(NamedTuple):
  """Along each axis, neighbouring items have neighbouring cells."""
  items: tuple[int, ...]
  own: tuple[int, ...]  # the cells of one item

  @staticmethod
  def of(shape:Sequence[int], team:int) -> Fragments|None:
    """As square as can be, which takes the fewest loads of an outer product and the fewest partial results. `team` is a power of two."""
    items, own = (1,) * len(squeezed(shape)), squeezed(shape)
    while prod(items) < team:
      if not (even:=[d for d,n in enumerate(own) if n % 2 == 0]): return None
      axis = max(reversed(even), key=own.__getitem__)
      items, own = put(items, axis, items[axis] * 2), put(own, axis, own[axis] // 2)
    return Fragments(items, own)

  @property
  def shape(self) -> tuple[int, ...]: return tuple(items * own for items,own in zip(self.items, self.own))

  @property
  def cells(self) -> int: return prod(self.own)

  @property
  def partial_cells(self) -> int:
    """The most results that the items leave of a reduce, with a spare cell for each part."""
    return prod(self.items) * (self.cells // min(self.own) + 1)

  def loops_of(self, access:UOp) -> Index|None:
    """The loop along each axis, if the access goes through its array in order."""
    loops = in_memory_order(access.ranges, access)
    is_plain = tuple(map(length_of, loops)) == self.shape and _terms(access.src[1]) == _terms(flat(loops))
    return loops if is_plain else None

def _terms(index:UOp) -> collections.Counter[UOp]: return collections.Counter(index.split_uop(Ops.ADD))
