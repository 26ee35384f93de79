# A scan whose steps are never regrouped. Passes work on a Recurrence, and the graph holds it as a SCAN with a RecurrenceInfo.
from __future__ import annotations
import functools, itertools
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Sequence
from tinygrad.dtype import AddrSpace, dtypes, strong_dtype
from tinygrad.helpers import dedup, flatten
from tinygrad.uop.ops import Ops, UOp, sint, sint_to_uop
from tinygrad.uop.scan import Body, is_const, operands, params

Device = str|tuple[str, ...]|None

def stand_in(like:UOp, device:Device, shape:tuple[sint, ...]|None=None) -> UOp:
  return UOp.param(next(UOp.unique_num), strong_dtype(like.dtype), like.shape if shape is None else shape, device, name="stand-in")

def is_variable(u:UOp) -> bool: return u.is_bound_var or u.is_variable or (u.op is Ops.PARAM and u.addrspace is AddrSpace.ALU)

def is_recurrence(u:UOp) -> bool: return u.op is Ops.SCAN and isinstance(u.arg, RecurrenceInfo)

def steps_first(x:UOp, axis:int) -> UOp: return x.permute((axis, *range(axis), *range(axis+1, x.ndim)))

def steps_at(x:UOp, axis:int) -> UOp: return x.permute((*range(1, axis+1), 0, *range(axis+1, x.ndim)))

class Carry(NamedTuple):
  param: UOp
  initial: UOp
  result: UOp

class Input(NamedTuple):
  param: UOp
  steps: UOp  # along axis 0

class Keep(Enum):
  LAST = auto()   # the value is a carry's param, and this is that carry after all steps
  EVERY = auto()
  SUM = auto()

class Output(NamedTuple):
  keep: Keep
  value: UOp
  axis: int = 0  # where the steps go, if every one is kept

  def shape(self, length:sint) -> tuple[sint, ...]:
    shape = self.value.shape
    return (*shape[:self.axis], length, *shape[self.axis:]) if self.keep is Keep.EVERY else shape

@dataclass(frozen=True)
class Recurrence:
  """The step is a graph on the params. It reads the tensors that it captures as they are."""
  carry: tuple[Carry, ...]
  inputs: tuple[Input, ...]
  outputs: tuple[Output, ...]
  length: sint
  reverse: bool
  device: Device
  axis: int = 0  # where the caller keeps the steps. what is stored for a gradient is laid out alike

  @property
  def values(self) -> list[UOp]: return [*[out.value for out in self.outputs], *[c.result for c in self.carry]]

  @functools.cached_property
  def params(self) -> list[UOp]: return [leaf.param for leaves in (self.carry, self.inputs) for leaf in leaves]

  @functools.cached_property
  def varying(self) -> dict[UOp, None]:
    """The params and what is made of them, in topological order."""
    found = dict.fromkeys(self.params)
    for u in UOp.sink(*self.values).toposort(enter_calls=False):
      if u.op is not Ops.SINK and any(s in found for s in u.src): found[u] = None
    return found

  @functools.cached_property
  def captured(self) -> list[UOp]:
    """The tensors that it reads. A float constant is one, since it can be asked for its gradient. What has a weak dtype is part of the step."""
    def is_inside(u:UOp) -> bool: return u.op is Ops.SINK or u in self.varying or (u.dtype in dtypes.weaks and not is_variable(u))
    inside = UOp.sink(*self.values).toposort(is_inside, enter_calls=False)
    outside = dedup(s for u in inside for s in operands(u) if s not in inside and s._shape is not None and not is_variable(s))
    # the shape of a 0-d param is void
    return [u for u in outside if u.dtype != dtypes.void and (u.is_floating_point() or not is_const(u))]

  def every(self, value:UOp) -> Output: return Output(Keep.EVERY, value, min(self.axis, value.ndim))

  def with_values(self, values:Sequence[UOp]) -> Recurrence:
    outputs = tuple(out._replace(value=y) for out,y in zip(self.outputs, values))
    return replace(self, outputs=outputs, carry=tuple(c._replace(result=y) for c,y in zip(self.carry, values[len(outputs):])))

  def substitute(self, new:dict[UOp, UOp]) -> Recurrence: return self.with_values(UOp.maketuple(*self.values).substitute(new, walk=True).src)

  def only(self, outputs:Sequence[int]) -> Recurrence:
    """Keeps those outputs, and the leaves that they need."""
    kept, results = tuple(self.outputs[i] for i in outputs), {c.param: c.result for c in self.carry}
    needed, todo = set[UOp](), [out.value for out in kept]
    while todo:
      if (u:=todo.pop()) in needed or u not in self.varying: continue
      needed.add(u)
      todo += [results[u]] if u in results else u.src
    return replace(self, outputs=kept, carry=tuple(c for c in self.carry if c.param in needed),
                   inputs=tuple(x for x in self.inputs if x.param in needed))

  def results(self) -> list[UOp]:
    """The outputs, as tensors. The node also offers each carry before every step, which its gradient reads."""
    node = replace(self, outputs=self.outputs + tuple(self.every(c.param) for c in self.carry)).node()
    return [node.gettuple(i) for i in range(len(self.outputs))]

  def node(self) -> UOp:
    step, variables = self._closed()
    # a GETTUPLE takes its shape and dtype from the src of its number
    blanks = [UOp.const(0, out.value.dtype).expand(out.shape(self.length)) for out in self.outputs]
    info = RecurrenceInfo(step, tuple((out.keep, out.axis) for out in self.outputs), self.reverse, self.axis)
    srcs = (*blanks, *[c.initial for c in self.carry], *[x.steps for x in self.inputs], *self.captured, *variables, sint_to_uop(self.length))
    return UOp(Ops.SCAN, src=srcs, arg=info if any(s.device is not None for s in srcs) else replace(info, device=self.device))

  def _closed(self) -> tuple[Step, list[UOp]]:
    """A step that is the same for the same function, and the Variables in its shapes. Rewrites of the graph only reach a node's srcs."""
    groups = params("carry", [c.param for c in self.carry]), params("input", [x.param for x in self.inputs]), params("constant", self.captured)
    results = UOp.maketuple(*self.values).substitute(dict(zip(self.params + self.captured, flatten(groups))), walk=True)
    whole = UOp.maketuple(results, *[UOp.maketuple(*group) for group in groups])
    variables = [s for u in whole.toposort(lambda u: not u.is_bound_var, enter_calls=False) for s in u.src if is_variable(s)]
    sizes = {v: v.param_like(i) for i,v in enumerate(dedup(variables))}
    values, carry, inputs, captured = (part.src for part in whole.substitute(sizes, walk=True).src)
    return Step(carry, inputs, values, (*captured, *sizes.values())), list(sizes)

class Step(Body):
  """Its results are the values of the outputs, then the next carry. Its PARAMs have no scan axis."""
  @property
  def pointwise(self) -> bool: return False

class Sources(NamedTuple):
  """The srcs of a node, or something for each of them."""
  blanks: tuple
  initial: tuple
  inputs: tuple
  constants: tuple
  length: tuple

@dataclass(frozen=True)
class RecurrenceInfo:
  body: Step
  outputs: tuple[tuple[Keep, int], ...]  # and the axis of each
  reverse: bool
  axis: int
  device: Device = None  # where to run, if no src has a device

  def sources(self, srcs:Sequence) -> Sources:
    rest = iter(srcs)
    counts = len(self.outputs), len(self.body.carry), len(self.body.inputs), len(self.body.constants), 1
    return Sources(*[tuple(itertools.islice(rest, count)) for count in counts])

  def open(self, srcs:Sequence[UOp]) -> Recurrence:
    s, device = self.sources(srcs), next((x.device for x in srcs if x.device is not None), self.device)
    carry, inputs = [stand_in(x, device) for x in s.initial], [stand_in(x, device, x.shape[1:]) for x in s.inputs]
    values = self.body(carry, inputs, s.constants)
    outputs = tuple(Output(keep, y, axis) for (keep, axis),y in zip(self.outputs, values))
    return Recurrence(tuple(map(Carry, carry, s.initial, values[len(outputs):])), tuple(map(Input, inputs, s.inputs)), outputs,
                      s.length[0].ssimplify(), self.reverse, device, self.axis)

  def shard_axis(self, srcs:Sequence[UOp], output:int) -> int|None:
    if all(x.axis is None for x in srcs): return None
    from tinygrad.uop.recurrence_lanes import sharded_lanes
    r = self.open(srcs)
    return lanes.stored_axes(r, output)[0] if (lanes:=sharded_lanes(r)) is not None else None
