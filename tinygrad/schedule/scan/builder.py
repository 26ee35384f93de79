# What every scan kernel is made of: loops, registers, and reads and writes of tensors.
import itertools
from dataclasses import replace
from typing import NamedTuple
from tinygrad.codegen.simplify import pm_flatten_range, pm_reduce_simplify
from tinygrad.dtype import AddrSpace, DType
from tinygrad.helpers import partition, prod
from tinygrad.schedule.scan.division import guard_divisions
from tinygrad.schedule.scan.reader import Reader
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, UOp, graph_rewrite, sint, to_max_shape
from tinygrad.uop.symbolic import symbolic

Index = tuple[UOp, ...]

def written_by(view:UOp, call:UOp) -> UOp: return view.substitute({view.base: view.base.after(call)}, walk=True)

class Output(NamedTuple):
  dest: UOp   # a view of a buffer
  value: UOp  # a tensor

  def after(self, call:UOp) -> UOp: return written_by(self.dest, call)

def new_buffer(like:UOp, shape:tuple[sint, ...], device:str|tuple[str, ...]|None) -> UOp:
  assert device is not None
  # the scheduler numbers its own buffers from zero up
  buffer = UOp.new_buffer(device, prod(to_max_shape(shape)), like.dtype, -1 - next(UOp.unique_num))
  return buffer.reshape(to_max_shape(shape)).shrink_to(shape)

def combined(op:Ops, total:UOp, term:UOp) -> UOp:
  """One step of a reduce. tinygrad's MAX would keep a NaN on its left only."""
  return ((total < term) | term.isnan()).where(term, total) if op is Ops.MAX and total.is_floating_point() else total.alu(op, term)

def simplify(u:UOp) -> UOp: return graph_rewrite(u, symbolic+pm_flatten_range+pm_reduce_simplify)

class Builder:
  """Builds one kernel. The tensors that it reads and writes become the arguments of its call."""
  def __init__(self, fuse:bool=False):
    self.ids = itertools.count()
    self.fuse = fuse
    self.args: dict[UOp, UOp] = {}  # the PARAM of each tensor

  def loops(self, *sizes:sint, kind:AxisType=AxisType.LOOP) -> Index: return tuple(UOp.range(n, next(self.ids), kind) for n in sizes)

  def scratch(self, shape:tuple[int, ...], dtype:DType, space:AddrSpace=AddrSpace.REG) -> UOp:
    return UOp.placeholder(shape, dtype, 10000 + next(self.ids), space).reshape(shape)  # the low slots belong to reduces

  def element(self, x:UOp, index:Index) -> UOp:
    """Makes `x` an argument, and indexes it."""
    arg = self.args.setdefault(x, UOp.placeholder((x.max_numel(),), x.dtype, len(self.args), device=x.device))
    return arg.index(UOp.const(0).usum([i * prod(x.max_shape[d+1:]) for d,i in enumerate(index)]))

  def read(self, index:Index, *tensors:UOp) -> tuple[UOp, ...]:
    """The element at `index` of each of `tensors`, which have one shape."""
    # views simplify better on bare ranges than on the arithmetic of a tile
    bare, reader = self.loops(*tensors[0].shape), Reader(self, tensors[0].max_numel())
    return simplify(UOp.sink(*[reader.at(x, bare) for x in tensors])).substitute(dict(zip(bare, index))).src

  def call(self, name:str, done:UOp) -> UOp:
    """Ends the loops that are still open around `done`, which are those of the launch, and calls the kernel."""
    done = simplify(done.end(*sorted((r for r in done.ranges if r.arg[-1] is not AxisType.DEVICE), key=lambda r: r.arg[0])))
    done = guard_divisions(done)
    used = done.toposort()
    written = {u.src[0].buf_uop for u in used if u.op is Ops.STORE}
    outs, ins = partition([x for x,p in self.args.items() if p in used], lambda x: self.args[x] in written)
    slots = {self.args[x]: slot for slot,x in enumerate(outs + ins)}
    # listing the PARAMs keeps their slots dense
    sink = done.sink(*slots)
    slots |= {u: -1 for u in used if u.op is Ops.PARAM and u.addrspace is AddrSpace.ALU}
    sink = sink.substitute({p: p.replace(arg=replace(p.arg, slot=slot)) for p,slot in slots.items()}, walk=True)
    # no task reads what another writes, and where two overlap they write the same values
    info = KernelInfo(name=f"{name}_{sink.key.hex()[:8]}", aligned=False, independent=True)
    # the tag keeps every optimizer away from the serial loops
    return sink.replace(arg=info, tag=1).call(*outs, *ins)
