# What a GPU needs beyond the loop: a grid, a scan across a workgroup, and stores that are never repeated.
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.helpers import ceildiv, round_up
from tinygrad.schedule.scan.builder import Builder
from tinygrad.schedule.scan.lanes import Launch
from tinygrad.schedule.scan.plan import MAX_GRID, Plan
from tinygrad.schedule.scan.turn import State, Step, Turn, partner
from tinygrad.uop.ops import AxisType, UOp, sint, ssimplify, to_max_shape

def grid_launch(k:Builder, groups:sint, tasks:int, plan:Plan) -> Launch:
  """Rows of workgroups, which round `groups` up. Left to itself, a grid fits only a count with the right factors."""
  rows = ceildiv(to_max_shape((groups,))[0], MAX_GRID)
  row, column = k.loops(rows, columns:=ssimplify(ceildiv(groups, rows)), kind=AxisType.GLOBAL)
  # with `plan.group`, the items are in the order of memory: lanes before the axis, steps, lanes after it
  steps, after = (plan.turn, plan.group) if plan.group else (1, 1)
  item, = k.loops(round_up(tasks, after) * steps, kind=AxisType.LOCAL)
  return Launch((row, column, item), (row * columns + column) * round_up(tasks, after) + item // (steps * after) * after + item % after)

def step_of(item:UOp, plan:Plan) -> UOp: return item // plan.group % plan.turn if plan.group else UOp.const(0)

def only_if(owned:UOp, store:UOp) -> UOp:
  (buffer, index), value = store.src[0].src, store.src[1]
  return buffer.index(index.valid(owned)).store(value)

def workgroup_turn(item:UOp, plan:Plan, turn:Turn, state:State, follows:UOp) -> tuple[list[Step], State]:
  """Each work item takes one step, by Sklansky's network."""
  own, (level,) = step_of(item, plan), turn.k.loops(turn.size.bit_length() - 1)
  shared = {i: turn.k.scratch((int(item.vmax) + 1,), turn.scan.src[i].dtype, AddrSpace.LOCAL) for i in state}
  def place(step:UOp) -> UOp: return (item + (step - own) * plan.group).clamp(0, item.vmax)
  def cells(index:UOp, *after:UOp) -> State: return {i: r.after(*after).index(index) for i,r in shared.items()}

  position = (turn.start + own).maximum(0)
  inputs = turn.read(position, *turn.scan.src)
  filled = UOp.group(*[cell.store(inputs[i]) for i,cell in cells(item, *turn.lane.after).items()])

  # every item reads the end of its span's lower half, which no item writes at this level
  half = UOp.const(1, dtypes.int) << level.cast(dtypes.int)
  other = partner(own, half)
  joined = turn.join(cells(place(other), filled, level), cells(item, filled, level), turn.start + other >= 0)
  upper = cells(item.valid((own & half) > 0), filled, level)
  scanned = UOp.group(*[cell.store(joined[i]) for i,cell in upper.items()]).end(level)

  step = Step(position, turn.join(state, cells(item, scanned), follows), owned=turn.start + own >= 0)
  return [step], turn.join(state, cells(place(UOp.const(turn.size-1)), scanned), follows)
