# What a GPU needs beyond the loop: a grid, a scan across a workgroup, and stores that are never repeated.
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.helpers import ceildiv
from tinygrad.schedule.scan.builder import Builder, Index
from tinygrad.schedule.scan.plan import MAX_GRID
from tinygrad.schedule.scan.turn import State, Step, Turn
from tinygrad.uop.ops import AxisType, UOp, sint, ssimplify, to_max_shape

def grid_launch(k:Builder, groups:sint, workers:int) -> Index:
  """Rows of workgroups, which round `groups` up. Left to itself, a grid fits only a count with the right factors."""
  rows = ceildiv(to_max_shape((groups,))[0], MAX_GRID)
  return k.loops(rows, ssimplify(ceildiv(groups, rows)), kind=AxisType.GLOBAL) + k.loops(workers, kind=AxisType.LOCAL)

def only_if(owned:UOp, store:UOp) -> UOp:
  (buffer, index), value = store.src[0].src, store.src[1]
  return buffer.index(index.valid(owned)).store(value)

def workgroup_turn(turn:Turn, state:State, follows:UOp) -> tuple[list[Step], State]:
  """Each work item takes one step, by Sklansky's network: at each level, the upper half of a span joins the end of its lower half."""
  k = turn.k
  item, level = k.loops(turn.size, kind=AxisType.LOCAL) + k.loops(turn.size.bit_length() - 1)
  shared = {i: k.scratch((turn.size,), turn.scan.src[i].dtype, AddrSpace.LOCAL) for i in state}
  def cells(index:UOp, *after:UOp) -> State: return {i: r.after(*after).index(index) for i,r in shared.items()}

  position = (turn.start + item).maximum(0)
  inputs = turn.read(position, *turn.scan.src)
  filled = UOp.group(*[cell.store(inputs[i]) for i,cell in cells(item, *turn.lane.after).items()])

  # every item reads the end of its span's lower half, which no item writes at this level
  half = UOp.const(1, dtypes.int) << level.cast(dtypes.int)
  partner = (item & -2*half) + half - 1
  joined = turn.join(cells(partner.clamp(0, turn.size-1), filled, level), cells(item, filled, level), turn.start + partner >= 0)
  upper = cells(item.valid((item & half) > 0), filled, level)
  scanned = UOp.group(*[cell.store(joined[i]) for i,cell in upper.items()]).end(level)

  step = Step(position, turn.join(state, cells(item, scanned), follows), owned=turn.start + item >= 0)
  return [step], turn.join(state, cells(UOp.const(turn.size-1), scanned), follows)
