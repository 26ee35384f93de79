# A long scan with few lanes takes three kernels: reduce each chunk, scan the chunks' totals, then scan each chunk from its base.
from dataclasses import replace
from tinygrad.helpers import ceildiv
from tinygrad.schedule.scan.builder import Builder, Output, new_buffer
from tinygrad.schedule.scan.gpu import only_if, step_of
from tinygrad.schedule.scan.loop import Loop
from tinygrad.schedule.scan.plan import Plan, one_lane_each
from tinygrad.schedule.scan.serial import serial_kernel
from tinygrad.schedule.scan.sums import with_errors
from tinygrad.schedule.scan.tiles import tile_lanes
from tinygrad.uop.axis import put
from tinygrad.uop.ops import UOp, ssimplify

def chunk_bases(scan:UOp, leaves:list[int], plan:Plan, fuse:bool, device:str|tuple[str, ...]) -> tuple[list[UOp], dict[int, UOp]]:
  """The first two calls, and what they give for each of `leaves`: the last result of each chunk."""
  info, shape = scan.arg, scan.src[0].shape
  per_chunk = put(shape, info.axis, ssimplify(ceildiv(shape[info.axis], plan.chunk)))
  totals = [Output(new_buffer(y, per_chunk, device), y) for y in info(*scan.src)]
  reduced = _totals_kernel(Builder(fuse), scan, {i: totals[i].dest for i in info.body.regrouped(leaves)}, plan)

  # the totals are scanned strictly in order, so that each base is the one before it joined with one total
  tiling = tile_lanes(k:=Builder(), per_chunk, info.axis, one_lane_each(plan))
  lane = tuple(i.valid(tiling.owned) for i in tiling.corner)
  in_order = replace(info, reverse=False).node(*[out.after(reduced) for out in totals])
  if plan.block: in_order, leaves = with_errors(in_order), [0, 1]
  joined, bases = serial_kernel(k, in_order, leaves, lane)
  return [reduced, joined], bases

def _totals_kernel(k:Builder, scan:UOp, totals:dict[int, UOp], plan:Plan) -> UOp:
  loop = Loop(k, scan, list(totals), plan, {})
  lane = loop.tiling.each_lane(k, loop.run([]))
  stores = [k.read(lane.at, totals[i])[0].store(y) for i,y in loop.carry.results(lane, loop.carry.load(lane)).items()]
  if plan.once: stores = [only_if(loop.tiling.owned & (step_of(loop.tiling.launch[-1], plan) < 1), store) for store in stores]
  return k.call("scan_totals", UOp.group(*stores).end(*lane.loops))
