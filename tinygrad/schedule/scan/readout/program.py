# The order of a task's statements. The axis is walked in stretches of equal length.
from dataclasses import dataclass, field
from tinygrad.schedule.scan.readout.tile import Repeat, Statement
from tinygrad.uop.ops import UOp

@dataclass
class Program:
  start: list[Statement] = field(default_factory=list)
  before_stretch: list[Statement] = field(default_factory=list)
  before_step: list[Statement] = field(default_factory=list)
  step: list[UOp] = field(default_factory=list)  # stores, which share one pass over the tile
  after_step: list[Statement] = field(default_factory=list)
  after_stretch: list[Statement] = field(default_factory=list)
  end: list[Statement] = field(default_factory=list)

  def statements(self, stretches:UOp, steps:UOp) -> list[Statement]:
    step = [*self.before_step, UOp.group(*self.step), *self.after_step] if self.step else self.before_step
    stretch = [*self.before_stretch, Repeat(steps, step), *self.after_stretch]
    return [*self.start, Repeat(stretches, stretch), *self.end]
