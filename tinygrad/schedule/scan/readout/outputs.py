# Adds the statements of a readout to a task's program.
import functools
from tinygrad.dtype import AddrSpace
from tinygrad.schedule.scan.builder import combined
from tinygrad.schedule.scan.gpu import only_if
from tinygrad.schedule.scan.readout.cone import Readout, axes_of
from tinygrad.schedule.scan.readout.destinations import Destination
from tinygrad.schedule.scan.readout.program import Program
from tinygrad.schedule.scan.readout.step import TileStep, StepReader
from tinygrad.schedule.scan.readout.tile import Array, Repeat, Statement
from tinygrad.schedule.scan.sums import hand_over
from tinygrad.uop.ops import AxisType, Ops, UOp, identity_element

def add_last_step(program:Program, readout:Readout, dest:Destination, step:TileStep, reader:StepReader) -> None:
  tile, axis = step.tile, step.scan.arg.axis
  store = step.place(dest.address.store(dest.finish(reader.value(readout.node.src[0], readout.at))))
  is_last_chunk = tile.at[axis].eq(0 if step.scan.arg.reverse else tile.tiling.lanes[axis] - 1)
  program.end.append(tile.once(store, tile.owns(range(len(tile.at))) & is_last_chunk))

class Reduction:
  """Accumulates in an array of the cells that are kept. If the vector axis is reduced, its lanes stay apart until they are stored."""
  def __init__(self, readout:Readout, dest:Destination, step:TileStep):
    self.readout, self.dest, self.step, self.tile, self.op = readout, dest, step, step.tile, readout.node.arg[0]
    self.kept = axes_of(*readout.kept) - {step.scan.arg.axis}
    self.cells = self.tile.cells_along(self.kept)
    self.apart = () if self.tile.lane in self.cells else (self.tile.lane,)

  def add_to(self, program:Program, reader:StepReader) -> None:
    node, over_steps = self.readout.node, self.step.scan.arg.axis in self.readout.reduced
    identity, running = UOp.const(identity_element(self.op, node.dtype), node.dtype), self._accumulator()
    counts = self.tile.owns(self.readout.reduced) & (self.step.live if over_steps else True)
    term = self.step.place(reader.value(node.src[0], self.readout.at))
    # every cell adds its term, also where the terms are all the same
    so_far = running.src[0].after(*self.tile.cells).index(running.src[1])
    program.step.append(running.store(self._combine(so_far, counts.simplify().where(term, identity))))
    (program.start if over_steps else program.before_step).append(running.store(identity))
    if not over_steps: program.after_step += self._flush(running, self.step.live)
    elif self.op is Ops.ADD and node.is_floating_point(): self._add_long_sum(program, running)
    else: program.end += self._flush(running, UOp.const(True))

  def _combine(self, a:UOp, b:UOp) -> UOp: return combined(self.op, a, b)

  def _accumulator(self) -> UOp: return self.tile.array(self.cells + self.apart, self.readout.node.dtype).at()

  def _add_long_sum(self, program:Program, running:UOp) -> None:
    offset = self._accumulator()
    program.start.append(offset.store(0))
    program.after_stretch.append(UOp.group(*hand_over(offset, running)))
    program.end += self._flush(offset, UOp.const(True))

  def _flush(self, value:UOp, live:UOp) -> list[Statement]:
    if not self.apart: return [self._store(value, live)]
    if not self.tile.items: return self._fold_in_pairs(value.src[0], self.tile.plan.vector_width, live)
    # the items share their lanes through local memory, and then each folds other cells
    shared = self.tile.array(self.cells + self.apart, value.dtype, space=AddrSpace.LOCAL).at()
    return [shared.store(value), self.tile.spread(self._store(self._fold(shared), live), self.cells)]

  def _store(self, value:UOp, live:UOp) -> UOp:
    store = self.step.place(self.dest.address.store(self.dest.finish(value)))
    return self.tile.once(only_if(live, store), self.tile.owns(self.kept))

  def _fold_in_pairs(self, lanes:UOp, width:int, live:UOp) -> list[Statement]:
    """Joins neighbours, of all cells in one loop, until the `width` lanes of a cell are one. Cell by cell, that would be scalar code."""
    if width % 2:
      first = Array(lanes, self.cells).offset() * width
      return [self._store(functools.reduce(self._combine, [lanes.index(first + i) for i in range(width)]), live)]
    half = self.tile.array((), lanes.dtype, slots=lanes.max_numel() // 2).buffer
    pair, = self.tile.k.loops(half.max_numel(), kind=AxisType.SIMD)
    joined = half.index(pair).store(self._combine(lanes.index(2 * pair), lanes.index(2 * pair + 1)))
    return [Repeat(pair, [joined]), *self._fold_in_pairs(half, width // 2, live)]

  def _fold(self, value:UOp) -> UOp:
    lanes = [value.substitute({self.tile.lane: UOp.const(i)}) for i in range(self.tile.plan.vector_width)]
    return functools.reduce(self._combine, lanes)
