# Lowers an associative body on slices, and its gradients, to loops or a tree. In a step, any scan becomes a loop.
import math
from enum import Enum
from typing import Callable, Sequence
from tinygrad.helpers import DEBUG, ceildiv
from tinygrad.schedule.kernel.machine import FULL_ITEMS, Machine
from tinygrad.schedule.loop import plan
from tinygrad.schedule.scan.plan import SHORT_LANE, is_sum
from tinygrad.uop.axis import cut, delay, extend, head, is_head
from tinygrad.uop.batch import batched
from tinygrad.uop.loop import SUM_INTERVAL, Carry, Input, Keep, Loop, Output, Role, steps_at, steps_first
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat
from tinygrad.uop.scan import ScanGradInfo, ScanInfo, stand_in
from tinygrad.uop.scan_tree import Combine, tree

def expand_slices(node:UOp) -> UOp|None:
  if node.op is Ops.SCAN and node.arg.body.pointwise: return None
  return UOp.maketuple(*_expand(node.arg, node.src, for_gradient=False))

pm_expand_slices = PatternMatcher([(UPat((Ops.SCAN, Ops.SCAN_GRAD), name="node"), expand_slices)])

def in_order(node:UOp) -> list[UOp]:
  """For a step, which runs any scan as an inner loop."""
  if node.op is Ops.SCAN and is_sum(node): return _running_sum(node)
  return _expand(node.arg, node.src, for_gradient=False, forced=Lowering.LOOP)

def _running_sum(scan:UOp) -> list[UOp]:
  steps, axis = steps_first(scan.src[0], scan.arg.axis), scan.arg.axis
  total, term = (stand_in(steps, scan.device, steps.shape[1:]) for _ in range(2))
  is_long = steps.max_shape[0] > SUM_INTERVAL
  carry = Carry(total, UOp.const(0, total.dtype).expand(total.shape), total + term, Role.COMPENSATED if is_long else Role.STATE)
  outputs = (Output(Keep.EVERY, carry.result, axis),)
  return Loop((carry,), (Input(term, steps),), outputs, steps.shape[0], scan.arg.reverse, scan.device, axis, SUM_INTERVAL * is_long).results()

def _expand(info:ScanInfo|ScanGradInfo, srcs:Sequence[UOp], for_gradient:bool, forced:'Lowering|None'=None) -> list[UOp]:
  if isinstance(info, ScanGradInfo): return _gradient(info, srcs, forced)
  scan = _Slices(info, *info.leaves_and_constants(srcs))
  lowering = forced or choose_lowering(scan.loop(), scan.chunk_totals, for_gradient)
  if DEBUG >= 2 and not forced: print(f"associative scan of {scan.length} steps: {lowering.value}")
  if lowering is Lowering.TREE: return scan.tree()
  if lowering is Lowering.CHUNKS: return scan.in_chunks()
  return scan.past_head() if for_gradient else scan.loop().results()

def _gradient(info:ScanGradInfo, srcs:Sequence[UOp], forced:'Lowering|None') -> list[UOp]:
  """Autograd of the lowering that was picked. It runs on stand-ins, so that a src which is made of another passes no gradient to it."""
  stand_ins = [stand_in(x, x.device) for x in srcs]
  xs, seeds = info.primals_and_seeds(stand_ins)
  ys = _expand(info.of, xs, for_gradient=True, forced=forced)
  total = UOp.usum(*[(ys[i] * seed).sum() for i,seed in seeds.items()])
  floats = [x for x in xs if x.is_floating_point()]
  grads = dict(zip(floats, total.gradient(*floats)))
  return list(UOp.maketuple(*[grads.get(x, x.const_like(0)) for x in xs]).substitute(dict(zip(stand_ins, srcs)), walk=True).src)

class _Slices:
  def __init__(self, info:ScanInfo, xs:list[UOp], constants:list[UOp]):
    self.info, self.xs, self.constants, self.axis = info, xs, constants, info.axis
    self.steps, self.length = [steps_first(x, info.axis) for x in xs], xs[0].shape[info.axis]
    self.device = next((x.device for x in (*xs, *constants) if x.device is not None), None)

  def _one(self, left:Sequence[UOp], right:Sequence[UOp]) -> list[UOp]:
    carry, inputs = ([x.unsqueeze(self.axis) for x in side] for side in (left, right))
    return [y._broadcast_to(x.shape).squeeze(self.axis) for y,x in zip(self.info.body(carry, inputs, self.constants), inputs)]

  def _many(self, left:Sequence[UOp], right:Sequence[UOp]) -> list[UOp]:
    carry, inputs = ([x.unsqueeze(self.axis + 1) for x in side] for side in (left, right))
    return [y.reshape(x.shape) for y,x in zip(batched(self.info.body, carry, inputs, self.constants), right)]

  def _loop(self, fn:Combine, steps:list[UOp], initial:list[UOp], starts:UOp|None, keep:Keep=Keep.EVERY, axis:int=0) -> Loop:
    """Where `starts` is true, a step is its own result."""
    carry = [stand_in(x, self.device) for x in initial]
    inputs = [Input(stand_in(x, self.device, x.shape[1:]), x) for x in steps + ([] if starts is None else [starts])]
    current = [x.param for x in inputs[:len(steps)]]
    results = fn(carry, current)
    if starts is not None:
      flag = inputs[-1].param
      results = [flag.reshape(flag.shape + (1,) * (x.ndim - flag.ndim)).where(x, y) for x,y in zip(current, results)]
    outputs = tuple(Output(keep, y, axis) if keep is Keep.EVERY else Output(keep, p) for p,y in zip(carry, results))
    return Loop(tuple(map(Carry, carry, initial, results)), tuple(inputs), outputs, steps[0].shape[0], self.info.reverse, self.device, axis)

  def _from_head(self, fn:Combine, steps:list[UOp], keep:Keep=Keep.EVERY, axis:int=0) -> Loop:
    starts = is_head(UOp.const(0).expand(steps[0].shape[:1]), 0, self.info.reverse)
    return self._loop(fn, steps, [UOp.const(1, x.dtype).expand(x.shape[1:]) for x in steps], starts, keep, axis)

  def loop(self) -> Loop: return self._from_head(self._one, self.steps, axis=self.axis)

  def past_head(self) -> list[UOp]:
    """Never runs the body at the head, where a zero gradient times its derivative could be NaN."""
    reverse = self.info.reverse
    heads, rests = [head(x, 0, reverse) for x in self.steps], [cut(x, 0, int(not reverse), self.length - 1) for x in self.steps]
    ys = self._loop(self._one, rests, [x.squeeze(0) for x in heads], None, axis=self.axis).differentiable()
    def joined(first:UOp, rest:UOp) -> UOp:
      rest = extend(rest, self.axis, 1, front=not reverse)
      return is_head(rest, self.axis, reverse).where(extend(steps_at(first, self.axis), self.axis, self.length - 1, reverse), rest)
    return list(map(joined, heads, ys))

  def _chunks(self) -> list[UOp]:
    """Each step holds one of every chunk. The padding comes after the last step that is taken."""
    size = chunk_length(int(self.length))
    spare = (count:=ceildiv(self.length, size)) * size - self.length
    return [extend(x, 0, spare, front=self.info.reverse).unflatten(0, (count, size)).transpose(0, 1) for x in self.steps]

  def chunk_totals(self) -> Loop: return self._from_head(self._many, self._chunks(), Keep.LAST, axis=1)

  def in_chunks(self) -> list[UOp]:
    chunks, reverse = self._chunks(), self.info.reverse
    totals = self.chunk_totals().results()
    bases = [delay(y, 0, reverse) for y in self._from_head(self._one, totals).results()]
    grid = UOp.const(0).expand(chunks[0].shape[:2])
    ys = self._loop(self._many, chunks, bases, is_head(grid, 0, reverse) & is_head(grid, 1, reverse), axis=1).results()
    start = grid.numel() - self.length if reverse else 0
    return [steps_at(cut(y.flatten(0, 1), 0, start, self.length), self.axis) for y in ys]

  def tree(self) -> list[UOp]:
    def combine(left:list[UOp], right:list[UOp]) -> list[UOp]:
      return [steps_at(y, self.axis) for y in self._many(*[[steps_first(x, self.axis) for x in side] for side in (left, right)])]
    return tree(self.xs, combine, self.axis, self.info.reverse)

# ***** the choice *****

class Lowering(Enum):
  LOOP = "a loop"
  CHUNKS = "loops over chunks"
  TREE = "a tree"

GRADIENT_GROWTH = 3      # a gradient's step takes this many times the buffers and the arrays
CHUNKS_OVERHEAD = 2**19  # three more launches, in ops

def chunk_length(length:int) -> int: return math.isqrt(length) + 1

def choose_lowering(loop:Loop, chunk_totals:Callable[[], Loop], for_gradient:bool) -> Lowering:
  if loop.device is None: return Lowering.LOOP
  machine, growth = Machine(loop.device), GRADIENT_GROWTH if for_gradient else 1
  buffers = 2 * len(loop.carry) + sum(x.device is not None for x in loop.captured)
  if not machine.takes(growth * buffers): return Lowering.TREE
  may_chunk = isinstance(loop.length, int) and loop.length > SHORT_LANE and not for_gradient
  if not machine.is_gpu:
    pays = may_chunk and 2 * plan.cpu_time(chunk_totals()) + CHUNKS_OVERHEAD < plan.cpu_time(loop)
    return Lowering.CHUNKS if pays else Lowering.LOOP
  items, array_bytes = plan.gpu_load(loop)
  if growth * array_bytes > machine.local_bytes: return Lowering.TREE
  if items >= FULL_ITEMS or loop.inputs[0].steps.max_shape[0] <= SHORT_LANE: return Lowering.LOOP
  return Lowering.CHUNKS if may_chunk else Lowering.TREE
