# One kernel for a whole recurrence. A task takes a tile of lanes through every step, with the carry and the step's values in arrays.
from dataclasses import replace
from typing import NamedTuple
from tinygrad.codegen.simplify import pm_load_collapse
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.helpers import argsort, ceildiv, partition, prod
from tinygrad.schedule.scan.builder import Builder, Index, Output, simplify
from tinygrad.schedule.scan.plan import fits_arguments, local_size, renderer
from tinygrad.schedule.scan.reader import Reader
from tinygrad.schedule.scan.recurrence import plan as plans
from tinygrad.schedule.scan.recurrence.held import Held
from tinygrad.schedule.scan.recurrence.program import Arrays, Emitter, Parts, Repeat, Statement
from tinygrad.schedule.scan.recurrence.tiles import Tiles
from tinygrad.schedule.scan.recurrence.vector import Vectorizer
from tinygrad.schedule.scan.spill import spilled
from tinygrad.uop.axis import cut
from tinygrad.uop.ops import AxisType, GroupOp, Ops, UOp, graph_rewrite
from tinygrad.uop.recurrence import Carry, Keep, Recurrence, steps_first
from tinygrad.uop.scan_tree import fresh

class Built(NamedTuple):
  call: UOp
  sums: dict[int, UOp]  # the value of each output that the call leaves in parts, and not in its destination

def one_kernel(r:Recurrence, dests:list[UOp], max_bufs:dict[str, int]) -> Built|None:
  if not plans.fits_a_kernel(r): return None
  assert r.device is not None
  plan = plans.choose(r, renderer(r.device))
  for fuse in (True, False):
    kernel = _Kernel(Builder(fuse), r, plan)
    if (call:=kernel.call(dests)) is None: return None
    if fits_arguments(call, r.device, max_bufs):
      return Built(call, {i: Output(parts, parts).after(call).sum(0, dtype=parts.dtype) for i,parts in kernel.tiles.parts.items()})
  return None

class _StepReader(Reader):
  """Computes a value from those that are in arrays so far. It never computes a captured tensor, which is the same at every step."""
  def __init__(self, kernel:'_Kernel'):
    super().__init__(kernel.k, size=0)
    self.kernel = kernel

  def _at(self, u:UOp, index:Index) -> UOp:
    if u in self.kernel.arrays_of: return self.at(self.kernel.arrays_of[u], index)
    if u in self.kernel.current: return Reader(self.k, u.max_numel()).at(self.kernel.current[u], index)
    if u.op is Ops.BUFFER and u.addrspace in (AddrSpace.REG, AddrSpace.LOCAL): return u.index(*index)
    value = super()._at(u, index)
    return _wrapped(value) if self.kernel.widens_ints and u.op in GroupOp.Elementwise|{Ops.REDUCE} else value

  def _fuses(self, u:UOp) -> bool: return u in self.kernel.r.varying

def _wrapped(x:UOp) -> UOp:
  if x.dtype not in dtypes.int8s + dtypes.int16s: return x
  spare = 32 - x.dtype.bitsize
  return (x.cast(dtypes.uint if dtypes.is_unsigned(x.dtype) else dtypes.int) << spare >> spare).cast(x.dtype)

class _Kernel:
  def __init__(self, k:Builder, whole:Recurrence, plan:plans.RecurrencePlan):
    self.k, self.plan, self.tiles, self.arrays = k, plan, Tiles(k, whole, plan), Arrays(k)
    self.r = r = _without_aliases(self.tiles.recurrence)
    self.items = k.loops(plan.items, kind=AxisType.LOCAL) if plan.items else ()
    # WGSL keeps a narrow integer in 32 bits, and wraps it only on its way to a buffer
    self.widens_ints = r.device is not None and renderer(r.device).target.device == "WEBGPU"
    self.step, = k.loops(r.length)
    self.vectorizer = Vectorizer(k, self.arrays, self.step)
    self.current = {x.param: self._at_step(x.steps) for x in r.inputs}
    self.arrays_of: dict[UOp, UOp] = {}  # views, with the shape of their values

  def call(self, dests:list[UOp]) -> UOp|None:
    r, dests = self.r, [self.tiles.destination(i, dest) for i,dest in enumerate(dests)]
    self.arrays_of = {c.param: self._array(c.param) for c in r.carry}
    sums = {i: self._array(out.value) for i,out in enumerate(r.outputs) if out.keep is Keep.SUM}
    start = [s for c in r.carry for s in self._assign(self.arrays_of[c.param], c.initial)]
    start += [s for total in sums.values() for s in self._assign(total, total.const_like(0))]
    step = self._step(dests, sums)
    ends = sums | {i: self.arrays_of[out.value] for i,out in enumerate(r.outputs) if out.keep is Keep.LAST}
    end = [s for i,array in ends.items() for s in self._store(i, dests[i], array)]

    launch = self.tiles.tiling.launch
    if self.plan.launch.grid and sum(local_size(array.nbytes()) for array in self.arrays.all) > self.plan.private_bytes: return None
    start = self.vectorizer.prologue + start
    program = [*start, Repeat((self.step,), step), *end]
    done = Emitter(self.arrays, barriers=bool(self.items)).sequence(program, (*launch, *self.items))
    if not self.plan.launch.grid: done = spilled(self.k, done, self.plan.private_bytes, launch[0], r.device)
    return self.k.call("scan_steps", self.tiles.placed(done))

  def _step(self, dests:list[UOp], sums:dict[int, UOp]) -> Parts:
    r, carry = self.r, {c.param for c in self.r.carry}
    held = Held(r, {p for p,x in self.current.items() if self._holds_input(p, x)})
    in_place = {c.result: self.arrays_of[c.param] for c in r.carry if held.overwrites(c.param, c.result)}
    # the outputs of a carry go first, as it may be overwritten
    first, then = partition([i for i,out in enumerate(r.outputs) if out.keep is not Keep.LAST], lambda i: r.outputs[i].value.base in carry)

    program = [s for i in first for s in self._keep(i, sums.get(i, dests[i]))]
    for u in held.values:
      array = in_place[u] if u in in_place else self._array(u)
      program += self._assign(array, u)
      self.arrays_of[u] = array
    program += [s for i in then for s in self._keep(i, sums.get(i, dests[i]))]
    moved = [c for c in r.carry if c.result is not c.param and in_place.get(c.result) is not self.arrays_of[c.param]]
    return program + [s for c in moved for s in self._assign(self.arrays_of[c.param], c.result)]

  def _keep(self, output:int, dest:UOp) -> Parts:
    """Adds this step's value to the array of its sum, or stores it."""
    out = self.r.outputs[output]
    if out.keep is Keep.EVERY: return self._store(output, self._at_step(steps_first(dest, out.axis)), out.value)
    s = self._statement(dest, out.value)
    return self._fit(s._replace(value=s.target + s.value))

  def _holds_input(self, param:UOp, x:UOp) -> bool:
    """An input is read where it lies, unless it has to be computed or transposed."""
    is_computed = self.k.fuse and x.base.op in GroupOp.Elementwise
    return x.device is not None and (is_computed or self.tiles.vector_axis(param) is not None)

  def _at_step(self, x:UOp) -> UOp:
    return cut(x, 0, self.r.length - 1 - self.step if self.r.reverse else self.step, 1).reshape(x.shape[1:])

  def _array(self, u:UOp) -> UOp:
    order = sorted(range(u.ndim), key=lambda d: d == self.tiles.vector_axis(u))
    array = self.arrays.new(u.max_numel(), u.dtype, AddrSpace.LOCAL if self.items else AddrSpace.REG)
    return array.reshape(tuple(u.max_shape[d] for d in order)).permute(argsort(order)).shrink_to(u.shape)

  def _assign(self, array:UOp, value:UOp) -> Parts: return self._fit(self._statement(array, value))

  def _store(self, output:int, dest:UOp, value:UOp) -> Parts: return self._fit(_only_if(self.tiles.writes(output), self._statement(dest, value)))

  def _statement(self, dest:UOp, value:UOp) -> Statement:
    index, reader = self.k.loops(*dest.shape), _StepReader(self)
    target, new = simplify(UOp.sink(reader.at(dest, index), reader.at(value, index))).src
    loops = _in_memory_order([r for r in index if r.vmax > 0 or r in target.ranges], target)
    return Statement(target, graph_rewrite(new, pm_load_collapse), loops)

  def _fit(self, s:Statement) -> Parts:
    if self.plan.simd: return self.vectorizer.fit(s)
    return [_shared_out(self.k, s, *self.items)] if self.items else [s]

def _without_aliases(r:Recurrence) -> Recurrence:
  """A result that is a view of a carry gets an array, or it could be read after that carry has moved on."""
  carry = {c.param for c in r.carry}
  def is_alias(c:Carry) -> bool: return c.result.base in carry and c.result is not c.param
  return replace(r, carry=tuple(c._replace(result=fresh(c.result)) if is_alias(c) else c for c in r.carry))

def _in_memory_order(loops:list[UOp], target:UOp) -> Index:
  def stride(loop:UOp) -> int:
    return min((abs(term.const_factor()) for term in target.src[1].split_uop(Ops.ADD) if loop in term.ranges), default=0)
  return tuple(sorted(loops, key=stride, reverse=True))

def _only_if(condition:UOp, s:Statement) -> Statement:
  if condition.op is Ops.CONST and condition.val: return s
  buffer, index = s.target.src
  target = buffer.index(index.get_idx().valid(index.get_valid() & condition))
  # an update must not read what its owner is writing either
  return Statement(target, s.value.substitute({s.target: target}, walk=True), s.loops)

def _shared_out(k:Builder, s:Statement, item:UOp) -> Statement:
  """Neighbouring work items take neighbouring cells."""
  sizes, items = [r.src[0].ssimplify() for r in s.loops], int(item.vmax) + 1
  turn, = k.loops(ceildiv(prod(sizes), items))
  cell = turn * items + item
  digits = {r: cell // prod(sizes[i+1:]) % sizes[i] for i,r in enumerate(s.loops)}
  target, value = UOp.sink(s.target, s.value).substitute(digits, walk=True).src
  return _only_if(cell < prod(sizes), Statement(target, value, (turn,)))
