# The states of a tile. A leaf that is only broadcast along an axis has no cells along it.
from typing import NamedTuple
from tinygrad.schedule.scan.readout.cone import axes_of
from tinygrad.schedule.scan.readout.step import TileStep
from tinygrad.schedule.scan.readout.tile import Statement, Tile
from tinygrad.schedule.scan.sums import hand_over
from tinygrad.schedule.scan.turn import State, pinned
from tinygrad.uop.ops import UOp, sint

def _sources(scan:UOp, leaf:int, inputs:list[UOp]) -> list[UOp]: return [inputs[i] for i in scan.arg.body.regrouped([leaf])]

def leaf_axes(scan:UOp, leaves:list[int], inputs:list[UOp]) -> dict[int, set[int]]:
  """The axes other than the scan's along which each leaf's result can differ."""
  return {i: axes_of(*_sources(scan, i, inputs)) - {scan.arg.axis} for i in leaves}

class Update(NamedTuple):
  small: list[Statement]  # for the leaves that do not fill the tile, which go first
  full: list[UOp]         # stores
  results: State

class States:
  """A step reads one slot of each leaf and writes the next. With one slot, a leaf that fills the tile is updated in place."""
  def __init__(self, tile:Tile, scan:UOp, leaves:list[int], inputs:list[UOp], slots:int=1):
    self.tile, self.scan, self.inputs, self.axes = tile, scan, inputs, leaf_axes(scan, leaves, inputs)
    # an input that is made of replayed states has their cells
    self.cells = {i: tile.cells_along(axes, *_sources(scan, i, inputs)) for i,axes in self.axes.items()}
    self.slots = {i: slots if cells == tile.cells else max(2, slots) for i,cells in self.cells.items()}
    self.arrays = {i: tile.array(cells, scan.src[i].dtype, self.slots[i]) for i,cells in self.cells.items()}

  def carry(self, slot:sint) -> State: return {i: array.at(slot % self.slots[i]) for i,array in self.arrays.items()}

  def start(self, bases:State, follows:UOp) -> list[Statement]:
    # the head's step is computed and thrown away, and ones are the least likely to trap in it
    return [cell.store(follows.where(bases[i], 1) if bases else 1) for i,cell in self.carry(0).items()]

  def results(self, carried:State) -> State: return carried

  def after_stretch(self, slot:sint) -> list[Statement]: return []

  def step(self, step:TileStep, slot:UOp, holds:bool=False) -> Update:
    """With `holds`, an idle step leaves the states as they are."""
    before, after = self.carry(slot), self.carry(slot + 1)
    values = self._next(step, before, [pinned(self.tile.k, step.place(x)) for x in self.inputs])
    if holds: values = {i: step.live.where(y, before[i]) for i,y in values.items()}
    stores: dict[tuple[UOp, ...], list[UOp]] = {self.tile.cells: []}
    for i,y in values.items(): stores.setdefault(self.cells[i], []).append(after[i].store(y))
    full = stores.pop(self.tile.cells)
    results = {i: y if self.cells[i] == self.tile.cells else after[i] for i,y in values.items()}
    return Update([UOp.group(*group) for group in stores.values()], full, self.results(results))

  def _next(self, step:TileStep, before:State, inputs:list[UOp]) -> State:
    body = self.scan.arg.body
    joined = body([before.get(i, p) for i,p in enumerate(body.carry)], inputs)
    return {i: step.follows.where(joined[i], inputs[i]) for i in before}

class SumStates(States):
  """A float sum, which makes up for its rounding after each stretch."""
  def __init__(self, tile:Tile, scan:UOp, leaves:list[int], inputs:list[UOp]):
    super().__init__(tile, scan, leaves, inputs)
    self.offset = tile.array(self.cells[0], scan.src[0].dtype).at()

  def start(self, bases:State, follows:UOp) -> list[Statement]:
    return [UOp.group(self.carry(0)[0].store(0), self.offset.store(follows.where(bases[0], 0) if bases else 0))]

  def results(self, carried:State) -> State: return {0: self.offset + pinned(self.tile.k, carried[0])}

  def after_stretch(self, slot:sint) -> list[Statement]: return [UOp.group(*hand_over(self.offset, self.carry(slot)[0]))]

  def _next(self, step:TileStep, before:State, inputs:list[UOp]) -> State: return {0: before[0] + step.live.where(inputs[0], 0)}
