# What every kernel of ours is made of: loops, registers, and reads and writes of tensors.
from __future__ import annotations
import collections, functools, itertools, math
from dataclasses import replace
from tinygrad.codegen.simplify import pm_flatten_range, pm_reduce_simplify
from tinygrad.dtype import AddrSpace, DType, dtypes
from tinygrad.helpers import partition, prod
from tinygrad.schedule.indexing import apply_movement_op, broadcast_rngs
from tinygrad.schedule.kernel.machine import INT_DIVISIONS, Machine, is_costly
from tinygrad.uop.ops import AxisType, GroupOp, KernelInfo, Ops, PatternMatcher, UOp, UPat, graph_rewrite, identity_element, sint, to_max_shape
from tinygrad.uop.scan import Devices
from tinygrad.uop.symbolic import symbolic

Index = tuple[UOp, ...]

def written_by(view:UOp, call:UOp) -> UOp: return view.substitute({view.base: view.base.after(call)}, walk=True)

def new_buffer(like:UOp, shape:tuple[sint, ...], device:Devices) -> UOp:
  assert device is not None
  # the scheduler numbers its own buffers from zero up
  buffer = UOp.new_buffer(device, prod(to_max_shape(shape)), like.dtype, -1 - next(UOp.unique_num))
  return buffer.reshape(to_max_shape(shape)).shrink_to(shape)

def stored(x:UOp, device:Devices=None) -> UOp:
  buffer = new_buffer(x, x.shape, x.device or device)
  return written_by(buffer, buffer.store(x.src[0] if x.op is Ops.CONTIGUOUS else x))

def guarded(address:UOp, condition:UOp|bool) -> UOp:
  """Where `condition` fails, a store to the result does nothing, and a load gives zero."""
  buffer, index = address.src
  return buffer.index(index.get_idx().valid(index.get_valid() & condition))

def combined(op:Ops, total:UOp, term:UOp) -> UOp:
  """One step of a reduce. tinygrad's MAX would keep a NaN on its left only."""
  return ((total < term) | term.isnan()).where(term, total) if op is Ops.MAX and total.is_floating_point() else total.alu(op, term)

def reduced(op:Ops, x:UOp, axes:tuple[int, ...]) -> UOp:
  """An ordinary reduce that gives what `combined` would."""
  if op is not Ops.MAX or not x.is_floating_point(): return x._rop(op, axes)
  return x.isnan().where(x, 0)._rop(Ops.ADD, axes) + x.isnan().where(identity_element(op, x.dtype), x)._rop(op, axes)

def two_sum(a:UOp, b:UOp) -> tuple[UOp, UOp]:
  """The rounded sum, and what the rounding lost. The selects also keep a compiler from cancelling the terms."""
  a_leads = _magnitude(b) < _magnitude(a)
  large, small = a_leads.where(a, b), a_leads.where(b, a)
  is_finite = _magnitude(a + b) < math.inf
  taken = is_finite.where((a + b) - large, 0)
  return a + b, is_finite.where(small - taken, 0)

def _magnitude(x:UOp) -> UOp: return x.maximum(-x)

def simplify(u:UOp) -> UOp: return graph_rewrite(u, symbolic+pm_flatten_range+pm_reduce_simplify)

class Builder:
  """Builds one kernel. The tensors that it reads and writes become the arguments of its call."""
  def __init__(self, machine:Machine, fuse:bool=False):
    self.machine, self.fuse, self.ids = machine, fuse, itertools.count()
    self.args: dict[UOp, UOp] = {}  # the PARAM of each tensor

  def loops(self, *sizes:sint, kind:AxisType=AxisType.LOOP) -> Index: return tuple(UOp.range(n, next(self.ids), kind) for n in sizes)

  def scratch(self, shape:tuple[int, ...], dtype:DType, space:AddrSpace=AddrSpace.REG) -> UOp:
    return UOp.placeholder(shape, dtype, 10000 + next(self.ids), space).reshape(shape)  # the low slots belong to reduces

  def in_register(self, x:UOp, ops:set[Ops]=GroupOp.ALU) -> UOp:
    """Keeps the rewrites from regrouping `x` with what uses it: total+(x-c) does not round as total+x-c does."""
    if x.op not in ops: return x
    register = self.scratch((1,), x.dtype)
    return register.after(register.index(0).store(x)).index(0)

  def element(self, x:UOp, index:Index) -> UOp:
    """Makes `x` an argument, and indexes it."""
    arg = self.args.setdefault(x, UOp.placeholder((x.max_numel(),), x.dtype, len(self.args), device=x.device))
    return arg.index(UOp.const(0).usum([i * prod(x.max_shape[d+1:]) for d,i in enumerate(index)]))

  def read(self, index:Index, *tensors:UOp) -> tuple[UOp, ...]:
    """The element at `index` of each of `tensors`, which have one shape."""
    # views simplify better on bare ranges than on the arithmetic of a tile
    bare, reader = self.loops(*tensors[0].shape), Reader(self, tensors[0].max_numel())
    return simplify(UOp.sink(*[reader.at(x, bare) for x in tensors])).substitute(dict(zip(bare, index))).src

  def call(self, name:str, done:UOp, serial:bool=True, in_vectors:bool=False) -> UOp:
    """Ends the loops that are still open around `done`, which are those of the launch, and calls the kernel."""
    done = simplify(done.end(*sorted((r for r in done.ranges if r.arg[-1] is not AxisType.DEVICE), key=lambda r: r.arg[0])))
    done = graph_rewrite(done, pm_guard_divisions, walk=True)
    used = done.toposort()
    written = {u.src[0].buf_uop for u in used if u.op is Ops.STORE}
    outs, ins = partition([x for x,p in self.args.items() if p in used], lambda x: self.args[x] in written)
    slots = {self.args[x]: slot for slot,x in enumerate(outs + ins)}
    # listing the PARAMs keeps their slots dense
    sink = done.sink(*slots)
    slots |= {u: -1 for u in used if u.op is Ops.PARAM and u.addrspace is AddrSpace.ALU}
    sink = sink.substitute({p: p.replace(arg=replace(p.arg, slot=slot)) for p,slot in slots.items()}, walk=True)
    # no task reads what another writes, and where two overlap they write the same values
    info = KernelInfo(name=f"{name}_{sink.key.hex()[:8]}", aligned=None if in_vectors else False, independent=True)
    # the tag keeps every optimizer away from the serial loops
    return sink.replace(arg=info, tag=1 if serial else None).call(*outs, *ins)

MAX_FUSED_READS = 4  # a value that is read at more indices gets a kernel of its own

class Reader:
  """Follows a tensor back through its views, and the ops that are computed in the kernel, to the buffers that it is made of."""
  def __init__(self, k:Builder, size:int):
    self.k, self.size, self.reads = k, size, collections.Counter[UOp]()
    self.at = functools.cache(self._at)

  def _at(self, u:UOp, index:tuple[UOp, ...]) -> UOp:
    if u.op in (Ops.CONST, Ops.RANGE) or (u.op is Ops.PARAM and u.addrspace is AddrSpace.ALU): return u
    if u.op is Ops.BUFFER and u.addrspace in (AddrSpace.REG, AddrSpace.LOCAL): return u.index(*index)
    if u.op in GroupOp.Movement: return self._view(u, index)
    self.reads[u] += 1
    if u.is_virtual or self._fuses(u):
      if u.op in GroupOp.Elementwise: return u.replace(src=tuple(self.at(s, broadcast_rngs(u, s, index)) for s in u.src))
      if u.op is Ops.STACK: return self._stack(u, index)
      if u.op is Ops.REDUCE: return self._reduce(u, index)
    return self.k.element(u, index)

  def _fuses(self, u:UOp) -> bool:
    """The kernel computes an elementwise op itself, unless it would repeat that many times, or a costly one across a broadcast."""
    if not self.k.fuse or u.op not in GroupOp.Elementwise|{Ops.STACK} or self.reads[u] > MAX_FUSED_READS: return False
    return u.max_numel() >= self.size or not is_costly(u)

  def _view(self, u:UOp, index:tuple[UOp, ...]) -> UOp:
    index = apply_movement_op(u.op, u.src[0].shape, u.marg, index)
    # along an axis of one element no load can go out of bounds, so it needs no gate
    value = self.at(u.src[0], tuple(i.const_like(0) if n == 1 else i for i,n in zip(index, u.src[0].max_shape)))
    return UOp.uprod(*[i.get_valid() for i in index]).where(value, UOp.const(0, u.dtype)) if u.op is Ops.PAD else value

  def _stack(self, u:UOp, index:tuple[UOp, ...]) -> UOp:
    value = self.at(u.src[0], index[1:])
    for i in range(1, len(u.src)): value = (index[0] < i).where(value, self.at(u.src[i], index[1:]))
    return value

  def _reduce(self, u:UOp, index:tuple[UOp, ...]) -> UOp:
    op, count = u.arg
    over = self.k.loops(*u.src[0].shape[:count], kind=AxisType.REDUCE)
    return self.at(u.src[0], over + index).reduce(*over, arg=op)

def _safe(division:UOp) -> UOp:
  """A kernel computes both sides of a select, and some states that it throws away. A CPU must not fault on dividing those."""
  dividend, divisor = division.src
  # a test for zero would fold away under the program's own
  safe = (divisor < 0).where(divisor, divisor.maximum(1)) if divisor.vmin <= 0 <= divisor.vmax else divisor
  if divisor.vmin <= -1 <= divisor.vmax: safe = (dividend.eq(division.dtype.min) & divisor.eq(-1)).where(1, safe)
  return division.replace(src=(dividend, safe))

pm_guard_divisions = PatternMatcher([(UPat(INT_DIVISIONS, dtypes.ints, name="division"), _safe)])
