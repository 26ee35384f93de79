# What a statement would compute again in some of its loops is computed ahead of it, into an array that the loops then read in order.
import functools
from tinygrad.dtype import dtypes
from tinygrad.schedule.scan.readout.tile import Statement, Tile
from tinygrad.uop.ops import GroupOp, Ops, UOp

class Stager:
  def __init__(self, tile:Tile):
    self.tile = tile
    self.prologue: list[Statement] = []  # for what is the same at every step
    self.invariants: dict[UOp, UOp] = {}

  def stage(self, stores:list[UOp]) -> tuple[list[UOp], list[Statement]]:
    """The new stores, and the statements that have to run before them."""
    ahead: dict[tuple[UOp, ...], list[UOp]] = {}

    @functools.cache
    def staged(u:UOp) -> UOp:
      if u.op is Ops.STORE: return u.replace(src=(u.src[0], staged(u.src[1])))
      if self._is_worth_staging(u):
        if self._is_invariant(u): return self._invariant(u)
        # a GPU's work items would each repeat the staging
        if (cells:=self.tile.cells_of(u)) != self.tile.cells and not self.tile.items:
          ahead.setdefault(cells, []).append((cell:=self.tile.array(cells, u.dtype).at()).store(u))
          return cell
      return u.replace(src=tuple(map(staged, u.src))) if u.op in GroupOp.Elementwise|{Ops.INDEX, Ops.AFTER} else u

    stores = list(map(staged, stores))
    return stores, [UOp.group(*group) for group in ahead.values()]

  def _is_worth_staging(self, u:UOp) -> bool:
    if u.op not in GroupOp.Elementwise|{Ops.INDEX} or u.dtype in dtypes.weaks or (u.op is Ops.INDEX and u.src[0] in self.tile.buffers): return False
    return any(s.op is Ops.INDEX for s in u.backward_slice_with_self)

  def _is_invariant(self, u:UOp) -> bool:
    if any(s in self.tile.buffers for s in u.backward_slice): return False
    return all(r in self.tile.cells or r in self.tile.tiling.launch for r in u.ranges)

  def _invariant(self, u:UOp) -> UOp:
    if u not in self.invariants:
      self.invariants[u] = self.tile.array(self.tile.cells_of(u), u.dtype).at()
      self.prologue.append(self.invariants[u].store(u))
    return self.invariants[u]
