# How a recurrence's lanes are shared out, and the sizes of its vector code. None of it changes a result, beyond the rounding of a reduce.
import functools, operator
from typing import NamedTuple
from tinygrad.helpers import VALIDATE_WITH_CPU, ceildiv, prod, round_up
from tinygrad.renderer import Renderer
from tinygrad.schedule.scan.plan import COSTLY, GROUP_OF_LANES, LINE_LANES, SIMD_LANES, WARP, Plan, is_clang, local_bytes, stack_bytes, thread_count
from tinygrad.uop.ops import GroupOp, Ops, UOp, to_max_shape
from tinygrad.uop.recurrence import Keep, Recurrence
from tinygrad.uop.recurrence_lanes import Axes, Lanes, Use, batch_axes, no_lanes, resized

KERNEL_OPS = GroupOp.Elementwise | GroupOp.Movement | {Ops.PARAM, Ops.REDUCE, Ops.STACK}

def fits_a_kernel(r:Recurrence) -> bool:
  def fits(u:UOp) -> bool: return u.op in KERNEL_OPS and 0 not in u.shape and (u.op is not Ops.BITCAST or u.shape == u.src[0].shape)
  return all(map(fits, r.varying)) and all(0 not in y.shape for y in r.values)

class RecurrencePlan(NamedTuple):
  lanes: Lanes
  tile: tuple[int, ...]    # the lanes of a task, along each batch axis
  launch: Plan
  vector: int|None = None  # the batch axis that is innermost in every array. otherwise arrays are laid out as their values are
  simd: bool = False       # statements are vectorized
  items: int = 0           # of a workgroup that shares a task, with its arrays in local memory
  private_bytes: int = 0   # that its arrays may take. on a CPU the rest go to a buffer

def _ops(r:Recurrence, uses:list[Use]) -> list[Use]:
  return [use for use in uses if use.value in r.varying and use.value.op not in GroupOp.Movement|{Ops.PARAM}]

def _divides_work(r:Recurrence, lanes:Lanes) -> bool:
  """Every task repeats the ops that do not have the axis."""
  return sum(op_cost(u) * cells(u) * (-1 if axis is None else 1) for u,(axis,) in _ops(r, lanes.uses(r))) >= 0

class _Problem:
  def __init__(self, r:Recurrence):
    self.r, self.lanes = r, functools.reduce(operator.or_, [lanes for lanes in batch_axes(r) if _divides_work(r, lanes)], no_lanes(r))
    self.sizes, self.uses = to_max_shape(self.lanes.sizes), self.lanes.uses(r)
    self.ops = _ops(r, self.uses)
    self.state = [Use(c.param, axes) for c,axes in zip(r.carry, self.lanes.carry)]
    self.streams = [use for use in self.uses if use.value in dict(r.inputs)]
    self.streams += [Use(out.value, axes) for out,axes in zip(r.outputs, self.lanes.outputs) if out.keep is Keep.EVERY]
    self.weights = [use for use in self.uses if use.value in r.captured]
    self.weights += [Use(out.value, axes) for out,axes in zip(r.outputs, self.lanes.outputs) if out.keep is Keep.SUM]
    self.reduced = [use for use in self.ops if use.value.op is Ops.REDUCE]

  @property
  def work(self) -> int: return to_max_shape((self.r.length,))[0] * sum(op_cost(u) * cells(u) for u,_ in self.ops)

  def tasks(self, tile:list[int]) -> int: return prod(map(ceildiv, self.sizes, tile))

  def bytes_of(self, uses:list[Use], tile:list[int]) -> int:
    return sum(_in_tile(use, tile) * use.value.element_size() for use in uses)

  def touched(self, tile:list[int]) -> int:
    """The bytes that a step goes through."""
    return self.bytes_of(self.state + self.streams + self.reduced + self.weights, tile)

def _in_tile(use:Use, tile:list[int]) -> int: return prod(to_max_shape(resized(use.value.shape, use.axes, tile)))

def cells(u:UOp) -> int:
  """That its loops cover."""
  return (u.src[0] if u.op is Ops.REDUCE else u).max_numel()

def choose(r:Recurrence, ren:Renderer) -> RecurrencePlan:
  p = _Problem(r)
  return _gpu_plan(p, ren) if ren.has_local else _cpu_plan(p, ren)

# ***** on a CPU *****

COPY_COST = 2              # of moving one element by itself, in ops
BLOCK_CELLS = 128          # results that a reduce keeps in registers
MOST_COLUMNS, MOST_ROWS = 32, 8
IN_FLIGHT = 8
CACHE_BYTES = 2**15
OPS_PER_ELEMENT = 8        # that take as long as an element of a pointwise scan
SHARING_ROWS = 4           # lanes that share each load of a matrix
MOST_STREAMS = 4           # lanes whose steps lie apart, that a task reads side by side

def op_cost(u:UOp) -> int: return 16 if u.op in COSTLY else 4 if u.op in (Ops.RECIPROCAL, Ops.SQRT) else 1

def vector_width(size:int) -> int:
  """As renderer/simd.py picks it."""
  return next((width for width in (LINE_LANES, SIMD_LANES, 4) if size % width == 0), min(SIMD_LANES, 1 << (size.bit_length() - 1)))

def speedup(size:int) -> float:
  """Of a vectorized loop, whose remainder is scalar."""
  return size / sum(divmod(size, vector_width(size)))

def _divisor(size:int, most:int, multiple:int=1) -> int|None: return next((n for n in range(most, 0, -multiple) if size % n == 0), None)

def block_columns(size:int) -> int: return _divisor(size, MOST_COLUMNS, vector_width(size)) or size

def block_rows(size:int, columns:int) -> int: return _divisor(size, min(MOST_ROWS, BLOCK_CELLS // columns)) or 1

def block_ways(length:int, registers:int) -> int:
  """The partial results that a long reduce keeps apart, so that enough of them are in flight to hide the latency of its op."""
  return (_divisor(length, IN_FLIGHT // registers) or 1) if length >= IN_FLIGHT**2 else 1

def _cpu_plan(p:_Problem, ren:Renderer) -> RecurrencePlan:
  threads, simd = thread_count(p.work // OPS_PER_ELEMENT, ren), is_clang(ren)
  vector = _vector_axis(p) if simd else None
  tile = [size if isinstance(size, int) else 1 for size in p.lanes.sizes]
  for b in range(len(tile)):
    least = _least_tile(p, b, vector, threads)
    if b == vector and tile[b] > least and tile[b] % least: tile[b] = least
    while (half:=round_up(ceildiv(tile[b], 2), least)) < tile[b] and _should_split(p, b, tile, half, threads): tile[b] = half
  # a value that is used both along an axis and across it is computed twice, so an axis that is not split is left out
  kept = [b for b,size in enumerate(p.sizes) if tile[b] < size or b == vector]
  return RecurrencePlan(p.lanes.only(kept), tuple(tile[b] for b in kept), Plan(workers=threads), None if vector is None else kept.index(vector),
                        simd, private_bytes=stack_bytes(ren))

def _last_axis(u:UOp) -> int|None: return next((d for d in reversed(range(u.ndim)) if u.max_shape[d] > 1), None)

def _vector_lanes(size:int, threads:int) -> int: return LINE_LANES if size >= LINE_LANES * threads else min(size, SIMD_LANES)

def _step_cost(p:_Problem, vector:int|None) -> float:
  """Lanes fill SIMD registers whatever the step does, but each element that comes or goes has to be moved by itself."""
  def gain(u:UOp, axes:Axes) -> float:
    if vector is not None and axes[vector] is not None: return speedup(_vector_lanes(p.sizes[vector], threads=1))
    return 1 if (last:=_last_axis(u)) is None else speedup(u.max_shape[last])
  moved = sum(u.max_numel() for u,axes in p.streams if vector is not None and axes[vector] is not None)
  return sum(op_cost(u) * cells(u) / gain(u, axes) for u,axes in p.ops) + COPY_COST * moved

def _vector_axis(p:_Problem) -> int|None:
  return min([None, *[b for b,size in enumerate(p.lanes.sizes) if isinstance(size, int)]], key=lambda b: _step_cost(p, b))

def cpu_time(r:Recurrence, ren:Renderer) -> float:
  """In ops."""
  plan = _cpu_plan(p:=_Problem(r), ren)
  tasks = prod(map(ceildiv, to_max_shape(plan.lanes.sizes), plan.tile))
  return int(r.length) * _step_cost(p, _vector_axis(p) if plan.simd else None) / min(plan.launch.workers, tasks)

def _is_shared(p:_Problem, b:int) -> bool:
  """Whether the lanes of that axis all read the same matrix."""
  return any(axes[b] is None and sum(size > 1 for d,size in enumerate(u.max_shape) if d not in axes) > 1 for u,axes in p.streams + p.weights)

def _least_tile(p:_Problem, b:int, vector:int|None, threads:int) -> int:
  if b == vector: return _vector_lanes(p.sizes[b], threads)
  if vector is None and any(axes[b] is not None and axes[b] == _last_axis(u) for u,axes in p.state): return MOST_COLUMNS
  return SHARING_ROWS if _is_shared(p, b) else 1

def _should_split(p:_Problem, b:int, tile:list[int], half:int, threads:int) -> bool:
  smaller = [*tile[:b], half, *tile[b+1:]]
  if (tasks:=p.tasks(tile)) < threads or (tasks % threads and tasks < 4 * threads): return True
  # a smaller tile is no help if the weights are most of what it reads
  if 3 * p.touched(smaller) > 2 * p.touched(tile): return False
  lies_apart = any(axes[b] in range(p.r.axis) for _,axes in p.streams)
  return p.touched(tile) > CACHE_BYTES or (lies_apart and tile[b] > MOST_STREAMS)

# ***** on a GPU *****

ITEM_BYTES = 1024   # of arrays, that stay in registers
MOST_ITEMS = 256

def _gpu_plan(p:_Problem, ren:Renderer) -> RecurrencePlan:
  tile = [1] * len(p.sizes)  # larger tiles could overlap, and a GPU must not store an element twice
  # a kernel that is validated runs on a CPU as well, which has no workgroups
  if VALIDATE_WITH_CPU: return RecurrencePlan(p.lanes, tuple(tile), Plan(workers=GROUP_OF_LANES, once=True), private_bytes=stack_bytes(ren))
  widest = max((_in_tile(use, tile) for use in p.state + p.reduced), default=1)
  if widest < WARP and p.bytes_of(p.state + p.reduced, tile) <= ITEM_BYTES:
    return RecurrencePlan(p.lanes, tuple(tile), Plan(workers=GROUP_OF_LANES, grid=True, once=True), private_bytes=local_bytes(ren))
  items = min(MOST_ITEMS, round_up(widest, WARP))
  return RecurrencePlan(p.lanes, tuple(tile), Plan(grid=True, once=True), items=items, private_bytes=local_bytes(ren))

def gpu_load(r:Recurrence, ren:Renderer) -> tuple[int, int]:
  """The work items, and about the bytes of a task's arrays."""
  plan = _gpu_plan(p:=_Problem(r), ren)
  return prod(p.sizes) * max(1, plan.items), p.bytes_of(p.state + p.streams + p.reduced, list(plan.tile))
