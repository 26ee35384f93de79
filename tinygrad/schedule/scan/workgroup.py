# A turn that a team of work items takes together. Each item scans a run of steps by itself, and only the totals meet in local memory.
import functools
from typing import NamedTuple
from tinygrad.dtype import AddrSpace
from tinygrad.schedule.kernel.tasks import Launch
from tinygrad.schedule.scan.plan import ScanSchedule, is_sum
from tinygrad.schedule.scan.turn import State, Taken, Turn
from tinygrad.uop.ops import UOp

RADIX = 4  # totals that are joined after each barrier

class _Base(NamedTuple):
  """What some steps before an item's run come to."""
  state: State
  exists: UOp

def workgroup_turn(launch:Launch, schedule:ScanSchedule, turn:Turn, state:State, follows:UOp) -> tuple[list[Taken], State]:
  runs = _Runs(launch, schedule, turn)
  if is_sum(turn.scan):
    # the select on the first step also keeps a compiler from fusing that term's multiply with a base
    steps = runs.scan(_Base(state, launch.member < 1))
    bases, total = runs.join(steps[-1].state)
  else:
    steps = runs.scan(_Base(state, UOp.const(False)))
    bases, total = runs.join(steps[-1].state)
    bases, total = [functools.reduce(runs.merged, [*bases, _Base(state, follows)])], turn.join(state, total, follows)
  # a sum takes its bases one by one, as its totals did. so each run ends on exactly the value that the next one starts from
  for base in bases: steps = [step._replace(state=turn.join(base.state, step.state, base.exists)) for step in steps]
  return steps, total

class _Runs:
  def __init__(self, launch:Launch, schedule:ScanSchedule, turn:Turn):
    self.item, self.member, self.turn = launch.loops[-1], launch.member, turn
    self.stride, self.run_length, self.size = schedule.group, schedule.run, schedule.turn // schedule.run

  def _start(self, member:UOp) -> UOp: return self.turn.start + member * self.run_length

  def scan(self, base:_Base) -> list[Taken]:
    """Steps before the head are taken on other data, and are never joined."""
    (state, follows), turn, start, steps = base, self.turn, self._start(self.member), []
    is_whole = isinstance(length:=turn.scan.src[0].shape[turn.scan.arg.axis], int) and length % self.run_length == 0
    for j in range(self.run_length):
      # a whole run is moved as one, which keeps its loads and stores in vectors
      position = (start // self.run_length).maximum(0) * self.run_length + j if is_whole else (start + j).maximum(0)
      inputs = {i: turn.k.in_register(x) for i,x in enumerate(turn.read(position, *turn.scan.src))}
      state = turn.join(state, inputs, start + j > 0 if j else follows)
      steps.append(Taken(position, state, owned=(start if is_whole else start + j) >= 0))
    return steps

  def join(self, total:State) -> tuple[list[_Base], State]:
    """Joins ever longer spans of items. Returns this item's base within each, and the total of the turn."""
    bases, span = [], 1
    while span < self.size:
      totals = self._totals(total, span, count:=min(RADIX, self.size // span))
      first, own = self.member // (span * count) * count, self.member // span % count
      base = total = totals[0]
      for n in range(1, count):
        base = {i: (own < n).where(base[i], total[i]) for i in total}
        total = self.turn.join(total, totals[n], self._start((first + n) * span) > 0)
      bases.append(_Base(base, (own > 0) & (self._start((first + own) * span) > 0)))
      span *= count
    return bases, total

  def _totals(self, total:State, span:int, count:int) -> list[State]:
    """Those of `count` neighbouring spans, of which this item's is one."""
    own, lane = self.item // self.stride // span, self.item % self.stride
    arrays = {i: self.turn.k.scratch(((int(self.item.vmax) + 1) // span,), x.dtype, AddrSpace.LOCAL) for i,x in total.items()}
    place = (own * self.stride + lane).valid((self.member % span).eq(0))
    filled = UOp.group(*[array.after(*self.turn.lane.after).index(place).store(total[i]) for i,array in arrays.items()])
    return [{i: array.after(filled).index((own // count * count + n) * self.stride + lane) for i,array in arrays.items()} for n in range(count)]

  def merged(self, near:_Base, far:_Base) -> _Base:
    both = self.turn.join(far.state, near.state, far.exists)
    return _Base({i: near.exists.where(y, far.state[i]) for i,y in both.items()}, near.exists | far.exists)
