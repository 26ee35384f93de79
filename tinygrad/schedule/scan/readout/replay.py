# A scan that runs the other way, as a gradient does, needs the states in reverse order. So the state at the end of each stretch is
# stored, and a stretch is run again just before it is walked back.
from tinygrad.schedule.scan.readout import plan
from tinygrad.schedule.scan.readout.checkpoints import entry
from tinygrad.schedule.scan.readout.staging import Stager
from tinygrad.schedule.scan.readout.states import States
from tinygrad.schedule.scan.readout.step import Known, TileStep, StepReader
from tinygrad.schedule.scan.readout.tile import Repeat, Statement, Tile
from tinygrad.schedule.scan.turn import State
from tinygrad.uop.ops import UOp

class Replay:
  """Holds the states of one stretch of `scan`, and of a step on either side of it. It also holds the inputs that are costly to compute."""
  def __init__(self, tile:Tile, scan:UOp, checkpoints:State, reader:StepReader):
    self.tile, self.scan, self.checkpoints, self.length = tile, scan, checkpoints, plan.stretch(scan)
    self.states = States(tile, scan, list(checkpoints), [reader.value(x) for x in scan.src], slots=self.length + 2)
    self.costly = {u: reader.value(u) for u in plan.costly_inputs(scan)}
    self.arrays = {u: tile.array(tile.cells, u.dtype, self.length + 2) for u in self.costly}

  def run(self, stretch:UOp, stager:Stager) -> list[Statement]:
    before = stretch + (1 if self.scan.arg.reverse else -1)
    saved = {i: entry(self.tile, buffer, self.scan.arg.axis, before) for i,buffer in self.checkpoints.items()}
    number, = self.tile.k.loops(self.length + 1)
    step = TileStep.of(self.scan, self.tile, stretch, number, self.length)
    update = self.states.step(step, number)
    stores = update.full + [self.arrays[u].at(number + 1).store(step.place(value)) for u,value in self.costly.items()]
    stores, staged = stager.stage(stores)
    return [*self.states.start(saved, UOp.const(True)), Repeat(number, [*update.small, *staged, *[UOp.group(*stores)] * bool(stores)])]

  def known(self, number:UOp) -> Known:
    """What the scan that runs the other way finds here, at its step `number` of the stretch."""
    slot, onward = self.length - number, -1 if self.scan.arg.reverse else 1
    states = {self.scan.gettuple(i): {d * onward: array.at(slot + d) for d in (-1, 0, 1)} for i,array in self.states.arrays.items()}
    return states | {u: {d * onward: array.at(slot + d) for d in (0, 1)} for u,array in self.arrays.items()}
