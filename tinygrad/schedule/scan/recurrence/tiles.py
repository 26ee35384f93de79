# The part of a recurrence that one task runs, and where its outputs go.
from dataclasses import replace
from tinygrad.helpers import ceildiv, prod
from tinygrad.schedule.scan.builder import Builder, new_buffer
from tinygrad.schedule.scan.recurrence.plan import RecurrencePlan
from tinygrad.schedule.scan.tiles import spread_tiles
from tinygrad.uop.axis import cut, extend, put
from tinygrad.uop.ops import UOp, ssimplify, to_max_shape
from tinygrad.uop.recurrence import Recurrence
from tinygrad.uop.recurrence_lanes import Axes, Part

class Tiles:
  def __init__(self, k:Builder, whole:Recurrence, plan:RecurrencePlan):
    self.whole, self.plan, self.lanes = whole, plan, plan.lanes
    self.tiling = spread_tiles(k, plan.lanes.sizes, plan.tile, plan.launch)
    # views simplify better on bare ranges than on the arithmetic of a tile
    self.corner = k.loops(*[size - tile + 1 for size,tile in zip(to_max_shape(plan.lanes.sizes), plan.tile)])
    self.counts = [ssimplify(ceildiv(size, tile)) for size,tile in zip(plan.lanes.sizes, plan.tile)]
    self.part = Part(whole, plan.lanes, plan.tile, self.cut)
    outputs = tuple(out._replace(value=self._owned_part(i, out.value)) for i,out in enumerate(self.part.recurrence.outputs))
    self.recurrence = replace(self.part.recurrence, outputs=outputs)
    self.parts: dict[int, UOp] = {}  # for each sum that several tasks add to, a buffer with a row for each

  def cut(self, x:UOp, axes:Axes) -> UOp:
    for axis,corner,tile in zip(axes, self.corner, self.plan.tile):
      if axis is not None and axis >= 0: x = cut(x, axis, corner, tile)
    return x

  def placed(self, u:UOp) -> UOp: return u.substitute(dict(zip(self.corner, self.tiling.corner)), walk=True)

  def vector_axis(self, u:UOp) -> int|None:
    return None if self.plan.vector is None or u not in self.part.axes else self.part.axes[u][self.plan.vector]

  def _number(self, b:int) -> UOp: return (self.corner[b] + (self.plan.tile[b] - 1)) // self.plan.tile[b]

  def _summed(self, output:int) -> dict[int, int]:
    """The batch axes that the output sums over, and where its reduce has them."""
    return {b: axis + self.whole.outputs[output].value.arg[1] for b,axis in enumerate(self.lanes.outputs[output]) if axis is not None and axis < 0}

  def destination(self, output:int, dest:UOp) -> UOp:
    summed = [b for b in self._summed(output) if isinstance(self.counts[b], UOp) or self.counts[b] > 1]
    if summed:
      self.parts[output] = new_buffer(dest, (prod(self.counts[b] for b in summed), *dest.shape), self.whole.device)
      row = UOp.const(0).usum([self._number(b) * prod(self.counts[c] for c in summed if c > b) for b in summed])
      dest = cut(self.parts[output], 0, row, 1).reshape(dest.shape)
    return self.cut(dest, self.lanes.stored_axes(self.whole, output))

  def _owned_part(self, output:int, value:UOp) -> UOp:
    """Leaves out of a sum the lanes that a last tile shares with its neighbour."""
    for b,axis in self._summed(output).items():
      if (tile:=self.plan.tile[b]) == 1 or self.lanes.sizes[b] % tile == 0: continue
      term, shared = value.src[0], self._number(b) * tile - self.corner[b]
      ones = UOp.const(True).expand(put((1,) * term.ndim, axis, tile))
      value = value.replace(src=(cut(extend(ones, axis, tile, front=True), axis, tile - shared, tile).where(term, 0),))
    return value

  def writes(self, output:int) -> UOp:
    """On a GPU, a task does not store what another one does."""
    if not self.plan.launch.once: return UOp.const(True)
    return self.tiling.owned.uprod([corner < 1 for corner,axis in zip(self.corner, self.lanes.outputs[output]) if axis is None])
