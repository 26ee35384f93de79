# The axis is walked in stretches of equal length, which line up with its start. Steps beyond its end are idle.
from typing import NamedTuple
from tinygrad.schedule.scan.builder import Builder, Index, simplify
from tinygrad.schedule.scan.reader import Reader
from tinygrad.schedule.scan.readout.cone import coordinates
from tinygrad.schedule.scan.readout.tile import Tile
from tinygrad.uop.axis import put
from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.scan import param

# tensors that the kernel holds, and their values at each distance along the axis from the current step
Known = dict[UOp, dict[int, UOp]]

class StepReader(Reader):
  """Reads tensors at the coordinates of `scan`. It does not look behind `readouts`, which have buffers of their own."""
  def __init__(self, k:Builder, scan:UOp, readouts:set[UOp], known:Known, given:dict[UOp, UOp]|None=None):
    super().__init__(k, size=0)  # a costly op is fused at any size, as it is staged
    self.scan, self.here, self.readouts, self.known = scan, coordinates(scan.src[0].shape), readouts, known
    self.given = given or {}  # values of tensors that are only read at one index
    self.held_values: dict[UOp, UOp] = {}  # by their stand-ins, which keep them from being simplified into a second form

  def _at(self, u:UOp, index:Index) -> UOp:
    if u in self.given: return self._stand_in(self.given[u])
    if u in self.known and (distance:=self._distance(index)) in self.known[u]: return self._stand_in(self.known[u][distance])
    return self.k.element(u, index) if u in self.readouts else super()._at(u, index)

  def _stand_in(self, value:UOp) -> UOp:
    self.held_values[stand_in:=param("known", len(self.held_values), value.dtype)] = value
    return stand_in

  def _distance(self, index:Index) -> int|None:
    distances = [(i.simplify().get_idx() - c).simplify() for i,c in zip(index, self.here)]
    if any(d.op is not Ops.CONST for d in distances) or any(d.val for d in put(distances, self.scan.arg.axis, UOp.const(0))): return None
    return distances[self.scan.arg.axis].val

  def but(self, known:Known, given:dict[UOp, UOp]|None=None) -> 'StepReader':
    return StepReader(self.k, self.scan, self.readouts, self.known | known, given)

  def behind(self, u:UOp, index:Index) -> UOp:
    """Computes `u`, though it is one of the readouts."""
    return StepReader(self.k, self.scan, self.readouts - {u}, self.known, self.given).value(u, index)

  def value(self, u:UOp, index:Index|None=None) -> UOp:
    return simplify(self.at(u, self.here if index is None else index)).substitute(self.held_values, walk=True)

class TileStep(NamedTuple):
  scan: UOp
  tile: Tile
  position: UOp  # its index along the axis

  @staticmethod
  def of(scan:UOp, tile:Tile, stretch:UOp, number:UOp, length:int) -> 'TileStep':
    return TileStep(scan, tile, stretch * length + (length - 1 - number if scan.arg.reverse else number))

  @property
  def last_index(self) -> UOp: return UOp.const(-1) + self.scan.src[0].shape[self.scan.arg.axis]

  @property
  def live(self) -> UOp: return self.position <= self.last_index

  @property
  def follows(self) -> UOp: return self.position < self.last_index if self.scan.arg.reverse else self.position > 0

  def place(self, u:UOp) -> UOp:
    """`u`, which is in terms of the scan's coordinates, at this step and at the cells of the tile."""
    at = put(self.tile.at, self.scan.arg.axis, self.position.minimum(self.last_index).maximum(0))
    return u.substitute({c: i for c,i in zip(coordinates(self.scan.src[0].shape), at) if c.op is Ops.RANGE}, walk=True)
