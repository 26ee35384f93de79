# Whether a scan's readouts are fused, and the sizes of the kernel that does it.
from __future__ import annotations
from typing import TYPE_CHECKING, NamedTuple
from tinygrad.helpers import VALIDATE_WITH_CPU, all_int, ceildiv, prod, round_up
from tinygrad.renderer import Renderer
from tinygrad.schedule.scan import plan as plans
from tinygrad.schedule.scan.plan import LINE_LANES, SIMD_LANES, Plan, Saving, even_size
from tinygrad.uop.ops import GroupOp, Ops, UOp
if TYPE_CHECKING: from tinygrad.schedule.scan.readout.problem import Problem

FEWEST_LANES = 8
STRETCH = 16  # steps from one checkpoint to the next

class ReadoutPlan(NamedTuple):
  tile: dict[int, int]  # by axis, where it may be more than 1
  vector: int           # the axis that runs along SIMD registers, or along the items of a workgroup
  vector_width: int     # the lanes of one of those
  launch: Plan

def reads_out(scan:UOp, is_compared:bool) -> bool:
  """Whether it is worth not storing the states."""
  if not scan.arg.body.pointwise or scan.device is None: return False
  shape, axis = scan.src[0].shape, scan.arg.axis
  if not all_int(lanes:=shape[:axis] + shape[axis+1:]): return False
  if prod(lanes) < FEWEST_LANES or scan.src[0].max_shape[axis] <= 2 or plans.pools(scan, Saving.NONE): return False
  ren = plans.renderer(scan.device)
  return not plans.small_stack(ren) and not plans.drifts(scan) and (not is_compared or _rounds_as_if_stored(scan, ren))

def _rounds_as_if_stored(scan:UOp, ren:Renderer) -> bool:
  if not plans.rounds(scan): return True
  if plans.pools(scan, Saving.LARGE_RESULT): return False
  return not any(p.chunk or p.block or p.simd or p.group for p in [plans.choose(scan, ren, costly) for costly in (False, True)])

def stretch(scan:UOp) -> int: return even_size(scan.src[0].max_shape[scan.arg.axis], STRETCH)

def choose(p:Problem, ren:Renderer) -> ReadoutPlan|None:
  vector = vector_axis(p)
  # a readout is whole if its axes are within one tile. otherwise each tile stores a part of it
  wanted = sorted({d for r in p.step_reduces for d in r.axes} - {vector}, key=p.sizes.__getitem__)
  return _gpu_plan(p, vector, wanted, ren) if ren.has_local else _cpu_plan(p, vector, wanted, ren)

def vector_axis(p:Problem) -> int: return max(p.sizes, key=lambda d: _merit(p, d))

def _merit(p:Problem, d:int) -> tuple[int, ...]:
  """Of an axis as the vector axis, the weightiest first."""
  suits_streams = d in p.streams
  fills_a_register = min(p.sizes[d], SIMD_LANES)
  is_contiguous = any(a.contiguous == d for a in p.accesses if p.axis in a.axes)
  folds = sum(d in r.axes for r in p.step_reduces)  # a reduce along any other axis is a plain multiply-add
  return suits_streams, fills_a_register, is_contiguous, -folds, d == p.job.replay_vector, p.sizes[d]

def _fill(tile:dict[int, int], sizes:dict[int, int], axes:list[int], budget:int) -> dict[int, int]:
  """Gives each of `axes` in turn what is left of `budget`."""
  for d in axes: tile = tile | {d: even_size(sizes[d], budget // prod(tile.values()))}
  return tile

# ***** on a CPU *****

TILE_BYTES = 2**14          # of states, which is half of an L1 cache
REPLAY_BYTES = 320 * 2**10  # of a replayed stretch, which should stay in an L2 cache
STRIDED_ROWS = 8            # more would overflow a cache set
WIDEST_ODD_VECTOR = 32

def _cpu_plan(p:Problem, vector:int, wanted:list[int], ren:Renderer) -> ReadoutPlan:
  threads = plans.thread_count(p.scan.src[0].max_numel(), ren)
  budget = _cpu_cells(p, threads)
  tile = _fill({}, p.sizes, wanted, budget // min(LINE_LANES, p.sizes[vector]))
  tile[vector] = _whole_registers(p.sizes[vector], budget // prod(tile.values()))
  tile = _fill(tile, p.sizes, [d for d in p.sizes if d not in tile and d > p.axis], budget)
  return ReadoutPlan(tile, vector, _vector_width(tile[vector]), Plan(workers=threads))

def _cpu_cells(p:Problem, threads:int) -> int:
  if any(d not in p.sizes for d in p.streams): return STRIDED_ROWS
  most = TILE_BYTES // p.lane_bytes[p.scan]
  if (replayed:=p.job.replays) is not None:
    most = min(most, REPLAY_BYTES // (STRETCH + 2) // (p.lane_bytes[replayed] + sum(u.element_size() for u in costly_inputs(replayed))))
  lanes = prod(p.sizes.values())
  return max(LINE_LANES, lanes // round_up(ceildiv(lanes, max(1, most)), threads))

def costly_inputs(scan:UOp) -> list[UOp]:
  """Those that a replay holds, so that the other scan need not compute them again."""
  fused = UOp.sink(*scan.src).toposort(lambda u: u.op is Ops.SINK or (u.op in GroupOp.Elementwise and u.shape == scan.src[0].shape))
  return [u for u in fused if u.op in plans.COSTLY]

def _whole_registers(n:int, most:int) -> int:
  for width in LINE_LANES, SIMD_LANES:
    if (size:=round_up(even_size(n, most), width)) <= min(n, round_up(most, SIMD_LANES)): return size
  return n if n <= WIDEST_ODD_VECTOR else round_up(ceildiv(n, 2), SIMD_LANES)

def _vector_width(size:int) -> int: return next((width for width in (LINE_LANES, SIMD_LANES) if size % width == 0), size)

# ***** on a GPU *****

GROUP = 64
ITEM_CELLS = 64            # states in the registers of one work item
REPLAYING_ITEM_CELLS = 16
LEAST_CHUNK = 64           # the totals of shorter chunks would take too much memory

def _gpu_plan(p:Problem, vector:int, wanted:list[int], ren:Renderer) -> ReadoutPlan|None:
  # a kernel that is validated can have no workgroup, and neighbouring items must not stride
  if VALIDATE_WITH_CPU or any(d != vector for d in p.streams): return None
  width, cells = min(p.sizes[vector], GROUP), ITEM_CELLS
  if p.job.replays is not None: cells = REPLAYING_ITEM_CELLS
  # a reduce along the vector axis passes through local memory
  shared = sum(r.itemsize for r in p.reduces if vector in r.axes)
  # and so do checkpoints that are transposed
  if p.job.saves and p.job.replay_vector != vector:
    shared += sum(x.element_size() for x in p.scan.src)
    wanted = wanted + [d for d in p.sizes if d == p.job.replay_vector and d not in wanted]
  padding = plans.LOCAL_ALIGNMENT * (len(p.reduces) + len(p.scan.src))
  if shared: cells = min(cells, (plans.local_bytes(ren) - padding) // (shared * width))
  if cells == 0: return None
  tile = _fill({}, p.sizes, wanted, cells)
  items, length = prod(p.sizes.values()) // prod(tile.values()), p.scan.src[0].max_shape[p.axis]
  chunk = round_up(max(LEAST_CHUNK, length * items // plans.FULL_LANES), stretch(p.scan))
  return ReadoutPlan(tile | {vector: width}, vector, width, Plan(chunk if p.may_chunk and 2 * chunk <= length else 0, grid=True, once=True))

def chunk_totals(scan:UOp, chunk:int) -> Plan:
  return Plan(chunk, block=stretch(scan) if plans.is_sum(scan) else 0, workers=plans.GROUP_OF_LANES, grid=True, once=True)
