# What a loop's step does and touches for a tile of its lanes, and from that an estimate of a CPU's time, in scalar ops.
import collections, functools, math, operator
from typing import Container, Iterable, NamedTuple
from tinygrad.helpers import argsort, ceildiv, flatten, prod, round_up, unwrap
from tinygrad.schedule.kernel.fragments import Fragments, squeezed
from tinygrad.schedule.kernel.machine import LOCAL_ALIGNMENT, Machine, op_cost
from tinygrad.schedule.kernel.vector import COPY_COST, FOLD_COST, speedup
from tinygrad.schedule.loop.values import Materialized, cells, halves
from tinygrad.uop.lanes import Axes, Inner, Lanes, Use, batch_axes, is_present, is_reduced, no_lanes, operand_uses
from tinygrad.uop.loop import Keep, Loop, Output, Role
from tinygrad.uop.ops import GroupOp, Ops, UOp, to_max_shape

Tile = tuple[int, ...]

WAKE_COST = 2**19   # of the other threads
LOOP_COST = 1       # of starting the loops of an op
ROW_COST = 1 / 4    # and each of its rows
COMPILER_GAIN = 4   # of a compiler that vectorizes by itself
RUN_COST = 64       # of a piece of memory that follows on nothing
CROWDED_COST = 8    # of a row that is read beside too many others, which the prefetcher and a cache set cannot hold
MOST_ROWS_APART = 4
MEMORY_COST = 4     # of a byte that is stored for another kernel. that is more than its time, as memory counts too
STREAM_COST = 1 / 8  # of a byte that comes or goes
STEPS_TO_A_STOP = 64  # a guess
WAIT_COST = 1 / 2   # of a step, for each doubling of the lanes that wait for their slowest
CACHES = {24 * 2**10: 1 / 24, 320 * 2**10: 1 / 6}  # the bytes that stay in each, and what a byte from beyond it costs more

class _Footprint(NamedTuple):
  """The shape of a value or of an op's loops, and where the batch axes are in that."""
  shape: tuple[int, ...]
  axes: Axes
  itemsize: int = 0
  innermost: int|None = None  # the axis that is contiguous

  def sizes(self, tile:Tile) -> tuple[int, ...]: return tuple(tile[self.axes.index(d)] if d in self.axes else n for d,n in enumerate(self.shape))
  def cells(self, tile:Tile) -> int: return prod(self.sizes(tile))
  def has(self, b:int|None) -> bool: return b is not None and is_present(self.axes[b])

def last_axis(u:UOp) -> int|None: return next((d for d in reversed(range(u.ndim)) if u.max_shape[d] > 1), None)

def contiguous_axis(steps:UOp) -> int|None:
  """The axis of one step that is contiguous in memory, if any. Behind its permutes, a tensor is taken to be laid out as its shape says."""
  order = list(range(steps.ndim))  # the axis of `steps` that each is
  while steps.op is Ops.PERMUTE: steps, order = steps.src[0], [order[d] for d in argsort(steps.marg)]
  return None if (last:=last_axis(steps)) is None or order[last] == 0 else order[last] - 1

def _footprint(use:Use, innermost:int|None=None) -> _Footprint: return _Footprint(use.value.max_shape, use.axes, use.value.element_size(), innermost)

def _loops(use:Use) -> _Footprint:
  if use.value.op is Ops.SCATTER: use = operand_uses(*use)[1]
  (u, axes), last = use, last_axis(use.value)
  if u.op is not Ops.REDUCE: return _Footprint(u.max_shape, axes, innermost=last)
  return _Footprint(u.src[0].max_shape, tuple(None if d is None else d + u.arg[1] for d in axes), innermost=None if last is None else last + u.arg[1])

class _Op(NamedTuple):
  use: Use
  times: int  # in a step

def _ops(loop:Loop, uses:list[Use]) -> list[_Op]:
  found: list[_Op] = []
  for u,axes in (use for use in uses if use.value in loop.varying and use.value not in loop.params):
    if u.op is Ops.LOOP: found += [op._replace(times=op.times * _steps(Inner.of(u).loop)) for op in _ops(Inner.of(u).loop, Inner.of(u).uses(axes))]
    elif u.op not in GroupOp.Movement|{Ops.DETACH, Ops.GETTUPLE}: found.append(_Op(Use(u, axes), 1))
  return found

def _steps(loop:Loop) -> int: return loop.most_steps if loop.limit is None else min(loop.most_steps, STEPS_TO_A_STOP)

def _divides_work(loop:Loop, lanes:Lanes) -> bool:
  """Every task repeats the ops that do not have the axis."""
  return sum(times * op_cost(u) * cells(u) * (-1 if axis is None else 1) for (u,(axis,)),times in _ops(loop, lanes.uses(loop))) >= 0

def _bytes(footprints:Iterable[_Footprint], tile:Tile) -> int: return sum(x.cells(tile) * x.itemsize for x in footprints)

def _cache_cost(nbytes:int) -> float:
  """Of each of so many bytes that are gone through again and again."""
  return sum(cost * (1 - size / nbytes / 2) for size,cost in CACHES.items() if nbytes > size)

class FragmentBytes(NamedTuple):
  registers: int  # of an item
  history: int    # on its stack, for each step of a stretch
  local: int

class Work:
  def __init__(self, loop:Loop):
    self.loop, self.machine, self.length = loop, Machine(loop.device), _steps(loop)
    self.lanes = functools.reduce(operator.or_, [lanes for lanes in batch_axes(loop) if _divides_work(loop, lanes)], no_lanes(loop))
    self.sizes = to_max_shape(self.lanes.sizes)
    self.whole = tuple(size if isinstance(size, int) else 1 for size in self.lanes.sizes)
    uses, steps = self.lanes.uses(loop), dict(loop.inputs)
    def footprints(values:Container[UOp]) -> list[_Footprint]: return [_footprint(use) for use in uses if use.value in values]
    def outputs(keep:Keep) -> list[tuple[Output, Use]]:
      return [(out, Use(out.value, axes)) for out,axes in zip(loop.outputs, self.lanes.outputs) if out.keep is keep]

    self.op_costs, self.op_counts = collections.Counter[_Footprint](), collections.Counter[_Footprint]()
    for use,times in (ops:=_ops(loop, uses)):
      self.op_costs[_loops(use)] += times * op_cost(use.value)
      self.op_counts[_loops(use)] += times
    self.reduces = [_footprint(use) for use,_ in ops if use.value.op is Ops.REDUCE]
    self.state = [_footprint(Use(c.param, axes), last_axis(c.param)) for c,axes in zip(loop.carry, self.lanes.carry)]
    self.limit = footprints({c.param for c in loop.carry if c.role is Role.LIMIT})
    self.offsets = footprints({c.param for c in loop.carry if c.role is Role.COMPENSATED})

    forward, backward, saved = halves(loop)
    self.history = footprints({*[c.param for c in loop.replayed], *saved} - {c.result for c in loop.replayed})
    checkpointed = {*[c.param for c in loop.replayed], *[out.value for out,_ in outputs(Keep.CHECKPOINT)]}
    self.checkpoints = [x for c,x in zip(loop.carry, self.state) if c.param in checkpointed]
    in_place = {*[c.result for c in backward.carry], *flatten(backward.tables.values())}
    of_backward = {*Materialized(backward).values}
    self.arrays = footprints({*Materialized(forward).values, *of_backward, *saved} - in_place)
    self.temporaries = footprints(of_backward - in_place - {*saved})  # that are live beside the carry
    self.inputs = [_footprint(use, contiguous_axis(steps[use.value])) for use in uses if use.value in steps and steps[use.value].device]
    self.outputs = [_footprint(use, d if (d:=last_axis(out.value)) is not None and d >= out.axis else None) for out,use in outputs(Keep.EVERY)]
    self.sums = [_footprint(use) for _,use in outputs(Keep.SUM)]
    self.weights = footprints({*loop.captured} - {u.src[0] for u in loop.varying if u.op is Ops.GATHER})

  @property
  def ops(self) -> int: return self.length * sum(cost * prod(x.shape) for x,cost in self.op_costs.items())

  @functools.cached_property
  def innermost(self) -> int|None:
    """The batch axis that the largest carry is contiguous along."""
    largest = max(self.state, key=lambda x: prod(x.shape), default=_Footprint((), ()))
    return next((b for b,axis in enumerate(largest.axes) if axis is not None and axis == largest.innermost), None)

  @functools.cached_property
  def reduced(self) -> set[int]:
    """The batch axes that an output is reduced over at each step."""
    return {b for x in self.outputs for b,axis in enumerate(x.axes) if is_reduced(axis)}

  @property
  def full_streams(self) -> list[_Footprint]: return [x for x in self.inputs if all(x.has(b) for b in range(len(self.sizes)))]

  def step_ops(self, tile:Tile) -> int: return sum(cost * x.cells(tile) for x,cost in self.op_costs.items())

  def tasks(self, tile:Tile) -> int: return prod(map(ceildiv, self.sizes, tile))

  def widest(self, tile:Tile) -> int: return max((x.cells(tile) for x in self.state + self.reduces), default=1)

  def state_bytes(self, tile:Tile) -> int: return _bytes(self.state + self.reduces, tile)

  def stream_bytes(self, tile:Tile) -> int: return _bytes(self.inputs + self.outputs, tile)

  def checkpoint_bytes(self, tile:Tile) -> int: return _bytes(self.checkpoints, tile)

  def partial_bytes(self, tile:Tile) -> int:
    return _bytes([x for x in self.outputs if any(is_reduced(axis) and tile[b] < self.sizes[b] for b,axis in enumerate(x.axes))], tile)

  def array_bytes(self, tile:Tile, except_shape:tuple[int, ...]|None=None) -> int:
    """At most. A sum is handed over through a spare array, and a replayed carry has one for before the step and one for after."""
    arrays = self.state + self.offsets * 2 + self.arrays + self.inputs * (2 if self.history else 1) + self.sums
    return sum(round_up(x.cells(tile) * x.itemsize, LOCAL_ALIGNMENT) for x in arrays if squeezed(x.sizes(tile)) != except_shape)

  def state_shape(self, tile:Tile) -> tuple[int, ...]: return max((squeezed(x.sizes(tile)) for x in self.state), key=prod, default=())

  def fragment_bytes(self, tile:Tile, fragments:Fragments) -> FragmentBytes:
    def of_an_item(arrays:list[_Footprint]) -> int:
      return sum(fragments.cells * x.itemsize for x in arrays if squeezed(x.sizes(tile)) == fragments.shape)
    partials = 2 * fragments.partial_cells * max((x.itemsize for x in self.reduces), default=0)
    history = sum(ceildiv(x.cells(tile), prod(fragments.items)) * x.itemsize for x in self.history)
    registers = of_an_item(self.state + self.offsets + self.sums + self.temporaries)
    return FragmentBytes(registers, history, partials + self.array_bytes(tile, except_shape=fragments.shape))

  # ***** on a CPU *****

  def cpu_time(self, tile:Tile, vector:int|None, interval:int, threads:int) -> float:
    step = self._compute(tile, vector) + self._streams(tile, vector) + self._caches(tile, interval) + MEMORY_COST * self.partial_bytes(tile)
    if interval: step += self._checkpoints(tile, vector) / interval
    step *= 1 + WAIT_COST * sum(math.log2(x.cells(tile)) for x in self.limit)
    serial = self.length * step * (tasks:=self.tasks(tile))
    return min(serial, self.length * step * ceildiv(tasks, threads) + WAKE_COST)

  def _compute(self, tile:Tile, vector:int|None) -> float:
    folded = [x for x in self.reduces if vector is not None and is_reduced(x.axes[vector])]
    total: float = FOLD_COST * sum(x.cells(tile) for x in folded) + LOOP_COST * self.op_counts.total()
    for x,cost in self.op_costs.items():
      axis = x.axes[unwrap(vector)] if x.has(vector) else x.innermost
      row = 1 if axis is None else x.sizes(tile)[axis]
      gain = speedup(row) if self.machine.has_vectors else min(row, COMPILER_GAIN)
      total += x.cells(tile) * (cost / gain + self.op_counts[x] * ROW_COST / max(row, 4))
    return total

  def _streams(self, tile:Tile, vector:int|None) -> float:
    total = STREAM_COST * self.stream_bytes(tile)
    for x in self.inputs + self.outputs:
      sizes = x.sizes(tile)
      if x.has(vector) and x.axes[unwrap(vector)] != x.innermost: total += COPY_COST * prod(sizes)
      if x.innermost is not None and sizes[x.innermost] < x.shape[x.innermost]: total += RUN_COST * prod(sizes) // sizes[x.innermost]
      if (rows:=prod(sizes if x.innermost is None else sizes[:self.loop.axis])) > MOST_ROWS_APART: total += CROWDED_COST * rows
    return total

  def _caches(self, tile:Tile, interval:int) -> float:
    touched = _bytes(self.state + self.arrays + self.inputs + self.outputs + self.sums + self.weights, tile)
    if not self.history: return touched * _cache_cost(touched)
    row = _bytes(self.history, tile)
    return touched * _cache_cost(touched) + 2 * row * _cache_cost(row * interval)

  def _checkpoints(self, tile:Tile, vector:int|None) -> float:
    transposed = [x for x in self.checkpoints if x.has(vector) and x.axes[unwrap(vector)] != x.innermost]
    return MEMORY_COST * self.checkpoint_bytes(tile) + COPY_COST * sum(x.cells(tile) for x in transposed)
