# A gradient needs the carries in reverse order. So each stretch is run again from its checkpoint, just before it is walked back.
from typing import Any, Sequence
from tinygrad.schedule.kernel.assign import Row
from tinygrad.schedule.kernel.statements import Statement
from tinygrad.schedule.loop.step import Frame, Step, at_position
from tinygrad.uop.loop import Loop
from tinygrad.uop.ops import UOp

class Replay:
  """Holds a row of each replayed carry and of each saved value for every step of a stretch. A carry has one more, for after the last."""
  def __init__(self, frame:Frame, forward:Loop, saved:Sequence[UOp]):
    self.frame, self.assigner, self.forward, self.saved = frame, frame.assigner, forward, saved
    self.params = {c.param for c in forward.carry}
    self.results = {c.result: c for c in forward.carry if c.result not in self.params}
    self.others = [u for u in saved if u not in self.params and u not in self.results]
    self.rows = {u: self.assigner.rows(u, forward.interval + (u in self.params)) for u in (*[c.param for c in forward.carry], *self.others)}
    self.arrays: dict[tuple[UOp, bool], UOp] = {}

  def _row(self, u:UOp, number:UOp, is_next:bool=False) -> Row:
    """A team needs a carry before the step and after it in two arrays."""
    def array() -> UOp: return self.arrays.setdefault((u, is_next), self.frame.array(u))
    return self.assigner.row(self.rows[u], number + int(is_next), u, self.frame.vector_axes.get(u), array)

  def start(self, stretch:UOp) -> list[Statement]:
    firsts = {c: self._row(c.param, UOp.const(0)) for c in self.forward.carry}
    return [s for c,row in firsts.items() for s in self.assigner.copy(row.view, at_position(c.initial, stretch)) + row.save]

  def step(self, number:UOp, position:UOp, inputs:dict[UOp, UOp]) -> list[Statement]:
    number = self.assigner.index(self.forward.interval, number)
    before = {c.param: self._row(c.param, number) for c in self.forward.carry}
    after = {c: self._row(c.param, number, is_next=True) for c in self.forward.carry}
    others = {u: self._row(u, number) for u in self.others}
    step = Step(self.frame, self.forward, position, _views(before) | inputs, offsets={})
    body = step.statements(_views(after), homes=_views(others), keep=lambda output, scope: [])
    return [*[s for row in before.values() for s in row.load], *body, *[s for row in (*after.values(), *others.values()) for s in row.save]]

  def given(self, number:UOp) -> tuple[list[Statement], dict[UOp, UOp]]:
    """The statements to run first, and then an array for each saved value of that step."""
    rows = {u: self._row(self.results[u].param, number, is_next=True) if u in self.results else self._row(u, number) for u in self.saved}
    return [s for row in rows.values() for s in row.load], _views(rows)

def _views(rows:dict[Any, Row]) -> dict[Any, UOp]: return {key: row.view for key,row in rows.items()}
