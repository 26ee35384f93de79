# One kernel for a whole loop. A task takes a tile of lanes through every step.
from typing import NamedTuple
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import round_up
from tinygrad.schedule.fuse.graph import find
from tinygrad.schedule.kernel.assign import Assigner
from tinygrad.schedule.kernel.builder import Builder
from tinygrad.schedule.kernel.machine import LOCAL_ALIGNMENT, Machine
from tinygrad.schedule.kernel.statements import emit
from tinygrad.schedule.kernel.tasks import spilled
from tinygrad.schedule.kernel.team import Team
from tinygrad.schedule.loop.plan import ITEM_ROOM, LoopSchedule
from tinygrad.schedule.loop.step import Frame
from tinygrad.schedule.loop.tile import TaskTile
from tinygrad.schedule.loop.walk import walk
from tinygrad.uop.loop import Loop
from tinygrad.uop.ops import Ops, UOp

class Built(NamedTuple):
  call: UOp
  joined: dict[int, UOp]  # the value of each output that the call leaves as partial results, and not in its destination

def one_kernel(loop:Loop, schedule:LoopSchedule, dests:list[UOp]) -> Built|None:
  """None if it takes more arguments or more local memory than a kernel may, or if a statement does not suit the fragments."""
  machine = Machine(loop.device)
  for fuse in (True, False):
    tile = TaskTile(k:=Builder(machine, fuse), loop, schedule)
    if (call:=_call(k, tile, dests)) is None or not machine.can_call(call): continue
    return Built(call, {i: tile.joined(i, call) for i in tile.partials})
  return None

def _call(k:Builder, tile:TaskTile, dests:list[UOp]) -> UOp|None:
  launch, machine = tile.tiling.launch, k.machine
  assigner = Assigner(k, team:=Team(k, launch.member, tile.schedule.has_room, tile.schedule.fragments), tile.corner)
  steps = walk(Frame(assigner, tile.vector_axes(), walk), tile.loop, [tile.destination(i, dest) for i,dest in enumerate(dests)], tile.writes)
  done = emit(k, [*assigner.in_loop.prologue, *steps], launch.loops, in_team=team.size > 1)
  if not machine.has_grid: done = spilled(k, done, machine.stack_bytes, launch.loops[0])
  elif team.size == 1: done = spilled(k, done, ITEM_ROOM, launch.task)
  elif not _suits(team, done): return None
  return k.call("scan_steps", done.substitute(assigner.bare | dict(zip(tile.corner, tile.tiling.corner)), walk=True))

def _suits(team:Team, done:UOp) -> bool:
  local = {u for u in find(done, {Ops.BUFFER}) if u.addrspace is AddrSpace.LOCAL}
  return local.isdisjoint(team.registers) and sum(round_up(u.nbytes(), LOCAL_ALIGNMENT) for u in local) <= team.k.machine.local_bytes
