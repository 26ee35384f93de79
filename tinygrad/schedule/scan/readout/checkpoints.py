# Buffers with one state for each stretch or chunk. A leaf has only the axes that it differs along.
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import argsort, ceildiv
from tinygrad.schedule.scan.builder import new_buffer
from tinygrad.schedule.scan.chunks import chunk_bases
from tinygrad.schedule.scan.gpu import only_if
from tinygrad.schedule.scan.readout import plan
from tinygrad.schedule.scan.readout.states import States
from tinygrad.schedule.scan.readout.tile import Statement, Tile
from tinygrad.schedule.scan.turn import State
from tinygrad.uop.axis import cut, put
from tinygrad.uop.ops import UOp

def _own_shape(states:States, leaf:int, count:int) -> tuple[int, ...]:
  lanes = [n if d in states.axes[leaf] else 1 for d,n in enumerate(states.scan.src[0].max_shape)]
  return put(lanes, states.scan.arg.axis, count)

def new_checkpoints(states:States, contiguous:int) -> State:
  scan = states.scan
  stretches = ceildiv(scan.src[0].max_shape[scan.arg.axis], plan.stretch(scan))
  order = sorted(range(scan.src[0].ndim), key=lambda d: d == contiguous)
  shapes = {i: tuple(_own_shape(states, i, stretches)[d] for d in order) for i in states.axes}
  return {i: new_buffer(scan.src[i], shape, scan.device).permute(argsort(order)) for i,shape in shapes.items()}

def entry(tile:Tile, buffer:UOp, axis:int, number:UOp) -> UOp:
  """The elements for the tile's cells. `number` is clamped."""
  index = [i if n > 1 else UOp.const(0) for i,n in zip(tile.at, buffer.max_shape)]
  return tile.k.read(put(index, axis, number.minimum(buffer.shape[axis] - 1).maximum(0)), buffer)[0]

def save(tile:Tile, buffer:UOp, axis:int, stretch:UOp, value:UOp, contiguous:int) -> list[Statement]:
  cells, along = tile.cells_of(entry(tile, buffer, axis, stretch)), tile.outer[contiguous]
  if not tile.items or contiguous == tile.plan.vector or not {along, tile.lane} <= set(cells): return [_store(tile, buffer, axis, stretch, value)]
  # the items swap their cells through local memory, so that neighbours store to neighbouring places
  shared = tile.array(cells, value.dtype, space=AddrSpace.LOCAL).at()
  return [shared.store(value), tile.spread(_store(tile, buffer, axis, stretch, shared), sorted(cells, key=lambda c: c is along))]

def _store(tile:Tile, buffer:UOp, axis:int, stretch:UOp, value:UOp) -> UOp:
  missing = [d for d,n in enumerate(buffer.max_shape) if n == 1 and d != axis]
  # along those, the first tile stores. within a workgroup, codegen leaves such a store to the first item
  owned = tile.owns(set(range(buffer.ndim)) - set(missing)).uprod([tile.tiling.corner[d] < 1 for d in missing])
  return tile.once(only_if(stretch < buffer.shape[axis], entry(tile, buffer, axis, stretch).store(value)), owned)

def chunk_starts(states:States, chunks_before:UOp) -> tuple[list[UOp], State]:
  """The calls that it takes to get the state that each chunk starts from, and the tile's part of that."""
  scan, tile = states.scan, states.tile
  axis, chunk = scan.arg.axis, tile.plan.launch.chunk
  count = int(tile.tiling.lanes[axis]) - 1  # no chunk starts from the last one
  start, size = (chunk, scan.src[0].shape[axis] - chunk) if scan.arg.reverse else (0, count * chunk)
  earlier = scan.arg.node(*[cut(x, axis, start, size) for x in scan.src])
  calls, bases = chunk_bases(earlier, list(states.axes), plan.chunk_totals(scan, chunk), True, scan.device)
  return calls, {i: entry(tile, bases[i].shrink_to(_own_shape(states, i, count)), axis, chunks_before - 1) for i in states.axes}
