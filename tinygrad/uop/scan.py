# Src i of a SCAN is leaf i of its input, and GETTUPLE i reads that leaf's result.
from __future__ import annotations
from dataclasses import dataclass, replace
from typing import Iterable, Sequence
from tinygrad.dtype import DType, strong_dtype
from tinygrad.uop.ops import GroupOp, Ops, UOp, sint

Devices = str|tuple[str, ...]|None

# ops that steer the gradient or the scheduler, and leave the value alone
MARKERS = {Ops.DETACH, Ops.CONTIGUOUS, Ops.CONTIGUOUS_BACKWARD}

@dataclass(frozen=True)
class Body:
  """One step of a scan, as a function of PARAMs."""
  carry: tuple[UOp, ...]           # each leaf's previous result
  inputs: tuple[UOp, ...]          # each leaf's current element
  results: tuple[UOp, ...]
  constants: tuple[UOp, ...] = ()  # what the function captured, which is the same at every step

  def __call__(self, carry:Sequence[UOp], inputs:Sequence[UOp], constants:Sequence[UOp]=()) -> list[UOp]:
    values = dict(zip((*self.carry, *self.inputs, *self.constants), (*carry, *inputs, *constants)))
    return list(UOp.maketuple(*self.results).substitute(values, walk=True).src)

  @property
  def pointwise(self) -> bool:
    """Whether the PARAMs are scalars. Otherwise they are slices of length 1."""
    return self.inputs[0].shape == ()

  def is_lone(self, op:Ops) -> bool: return [(y.op, set(y.src)) for y in self.results] == [(op, {*self.carry, *self.inputs})]

  def carried(self, leaves:Iterable[int]) -> list[int]:
    """The leaves to carry in order to get `leaves`."""
    found = list(leaves)
    for i in found: found += [j for j,p in enumerate(self.carry) if j not in found and p in self.results[i].backward_slice_with_self]
    return sorted(found)

  def regrouped(self, leaves:Iterable[int]) -> list[int]:
    """The same once steps are regrouped. Then an input of a step can be a result too, so it counts as a carry."""
    return replace(self, results=tuple(self(self.carry, self.carry))).carried(leaves)

@dataclass(frozen=True)
class ScanInfo:
  body: Body
  axis: int
  reverse: bool
  device: Devices = None  # where to run, if no src has a device

  def node(self, *srcs:UOp) -> UOp: return UOp(Ops.SCAN, src=srcs, arg=self)

  def __call__(self, *srcs:UOp) -> list[UOp]: return [self.node(*srcs).gettuple(i) for i in range(len(self.body.results))]

  def leaves_and_constants(self, srcs:Sequence[UOp]) -> tuple[list[UOp], list[UOp]]:
    return list(srcs[:len(self.body.inputs)]), list(srcs[len(self.body.inputs):])

  def results_like(self, srcs:Sequence[UOp]) -> Sequence[UOp]: return srcs[:len(self.body.inputs)]

  def shard_axis(self, srcs:Sequence[UOp], result:int) -> int|None:
    return next((x.axis for x in srcs if x.axis not in (None, self.axis) and self.body.pointwise), None)

@dataclass(frozen=True)
class ScanGradInfo:
  """A SCAN_GRAD has the srcs of the node that `of` describes, then a gradient for each seeded result. GETTUPLE i reads that of src i."""
  of: ScanInfo|ScanGradInfo
  seeded: tuple[int, ...]

  def results_like(self, srcs:Sequence[UOp]) -> Sequence[UOp]: return srcs[:-len(self.seeded)]

  def primals_and_seeds(self, srcs:Sequence[UOp]) -> tuple[list[UOp], dict[int, UOp]]:
    return list(srcs[:-len(self.seeded)]), dict(zip(self.seeded, srcs[-len(self.seeded):]))

def param(role:str, i:int, dtype:DType, shape:tuple[sint, ...]=()) -> UOp:
  return UOp.param(i, strong_dtype(dtype), shape, name=role, addrspace=None)

def params(role:str, likes:Iterable[UOp], scalar:bool=False) -> tuple[UOp, ...]:
  return tuple(param(role, i, x.dtype, () if scalar else x.shape) for i,x in enumerate(likes))

def stand_in(like:UOp, device:Devices, shape:tuple[sint, ...]|None=None) -> UOp:
  return UOp.param(next(UOp.unique_num), strong_dtype(like.dtype), like.shape if shape is None else shape, device, name="stand-in")

def operands(u:UOp) -> tuple[UOp, ...]: return u.src[:1] if u.op in GroupOp.Movement else u.src

def scans_read(x:UOp) -> list[UOp]:
  """The pointwise scans whose results `x` is made of, by views and elementwise ops alone."""
  fused = x.toposort(lambda u: u.op in GroupOp.Elementwise|GroupOp.Movement|MARKERS-{Ops.CONTIGUOUS}|{Ops.GETTUPLE})
  return [u.src[0] for u in fused if u.op is Ops.GETTUPLE and u.src[0].op is Ops.SCAN and u.src[0].arg.body.pointwise]

def is_const(x:UOp) -> bool:
  return is_const(x.src[0]) if x.op in GroupOp.Movement-{Ops.PAD}|{Ops.CAST} else x.op is Ops.CONST
