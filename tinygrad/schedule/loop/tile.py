# The part of a loop that one task runs, and where its outputs go.
from dataclasses import replace
from tinygrad.helpers import ceildiv, prod, unwrap
from tinygrad.schedule.kernel.builder import Builder, new_buffer, reduced, written_by
from tinygrad.schedule.kernel.tasks import spread_tiles
from tinygrad.schedule.loop.plan import LoopSchedule
from tinygrad.uop.axis import cut, extend, put
from tinygrad.uop.lanes import Axes, Part, is_present, is_reduced, reduce_behind
from tinygrad.uop.loop import Loop
from tinygrad.uop.ops import Ops, UOp, identity_element, ssimplify, to_max_shape

class TaskTile:
  def __init__(self, k:Builder, whole:Loop, schedule:LoopSchedule):
    self.whole, self.schedule, self.lanes, self.machine = whole, schedule, schedule.lanes, k.machine
    self.tiling = spread_tiles(k, self.lanes.sizes, schedule.tile, schedule.workers)
    # views simplify better on bare ranges than on the arithmetic of a tile
    self.corner = k.loops(*[size - tile + 1 for size,tile in zip(to_max_shape(self.lanes.sizes), schedule.tile)])
    self.counts = [ssimplify(ceildiv(size, tile)) for size,tile in zip(self.lanes.sizes, schedule.tile)]
    part = Part(whole, self.lanes, schedule.tile, self.cut)
    self.axes = dict(part.axes)
    self.loop = replace(part.loop, outputs=tuple(out._replace(value=self._owned_part(i, out.value)) for i,out in enumerate(part.loop.outputs)))
    self.partials: dict[int, UOp] = {}  # for each output that is split, a buffer with a row for each tile

  def cut(self, x:UOp, axes:Axes) -> UOp:
    for axis,corner,tile in zip(axes, self.corner, self.schedule.tile):
      if is_present(axis): x = cut(x, axis, corner, tile)
    return x

  def vector_axes(self) -> dict[UOp, int]:
    if (b:=self.schedule.vector) is None: return {}
    return {u: axis for u,axes in self.axes.items() if is_present(axis:=axes[b])}

  def _number(self, b:int) -> UOp: return (self.corner[b] + (self.schedule.tile[b] - 1)) // self.schedule.tile[b]

  def destination(self, output:int, dest:UOp) -> UOp:
    if split:=self.schedule.split_axes(output):
      self.partials[output] = new_buffer(dest, (prod(self.counts[b] for b in split), *dest.shape), self.whole.device)
      row = UOp.const(0).usum([self._number(b) * prod(self.counts[c] for c in split if c > b) for b in split])
      dest = cut(self.partials[output], 0, row, 1).reshape(dest.shape)
    return self.cut(dest, self.lanes.stored_axes(self.whole, output))

  def joined(self, output:int, call:UOp) -> UOp:
    return reduced(unwrap(reduce_behind(self.whole.outputs[output].value)).arg[0], written_by(self.partials[output], call), (0,))

  def _own_lanes(self, b:int, axis:int, ndim:int) -> UOp:
    """Along `axis`, false at the lanes that a last tile shares with its neighbour."""
    if (tile:=self.schedule.tile[b]) == 1 or self.lanes.sizes[b] % tile == 0: return UOp.const(True)
    ones, shared = UOp.const(True).expand(put((1,) * ndim, axis, tile)), self._number(b) * tile - self.corner[b]
    return cut(extend(ones, axis, tile, front=True), axis, tile - shared, tile)

  def _owned_part(self, output:int, value:UOp) -> UOp:
    if not (split:=self.schedule.split_axes(output)): return value
    reduce = unwrap(reduce_behind(value))
    term, (op, count) = reduce.src[0], reduce.arg
    for b in split:
      own = self._own_lanes(b, unwrap(self.lanes.outputs[output][b]) + count, term.ndim)
      if own.op is not Ops.CONST: term = own.where(term, identity_element(op, term.dtype))
    self.axes[owned:=reduce.replace(src=(term,))] = self.axes[reduce]
    return value.substitute({reduce: owned}, walk=True)

  def writes(self, output:int) -> UOp|None:
    """A GPU stores no element twice, as WGSL adds up the stores of narrow types."""
    if not self.machine.is_gpu: return None
    axes, ndim = self.lanes.outputs[output], self.whole.outputs[output].value.ndim
    own = [self.corner[b] < 1 if axis is None else self._own_lanes(b, axis, ndim) for b,axis in enumerate(axes) if not is_reduced(axis)]
    return self.tiling.owned.uprod(own)
