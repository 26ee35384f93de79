# A LOOP takes its steps in order, and never regroups them. Passes open the node as a Loop, and close that again.
from __future__ import annotations
import functools
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Callable, NamedTuple, Sequence
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.helpers import ceildiv, dedup, flatten
from tinygrad.uop.one_hot import one_hot
from tinygrad.uop.ops import Ops, UOp, sint, sint_to_uop, ssimplify, to_max_shape
from tinygrad.uop.scan import Body, Devices, is_const, operands, params, stand_in
from tinygrad.uop.writes import is_overwrite, overwritten, write_chain

FEW_BINS = 16      # which a step compares with each index. that runs in vectors
SUM_INTERVAL = 16  # additions in a row, before their rounding is made up for

def is_variable(u:UOp) -> bool: return u.is_bound_var or u.is_variable or (u.op is Ops.PARAM and u.addrspace is AddrSpace.ALU)

def steps_first(x:UOp, axis:int) -> UOp: return x.permute((axis, *range(axis), *range(axis+1, x.ndim)))

def steps_at(x:UOp, axis:int) -> UOp: return x.permute((*range(1, axis+1), 0, *range(axis+1, x.ndim)))

def step_numbers(length:sint) -> UOp:
  most = to_max_shape((length,))[0]
  return UOp.arange(most, dtype=dtypes.int64 if most > dtypes.int32.max else dtypes.int32).cast(dtypes.int32).shrink_to((length,))

def by_lane(x:UOp, like:UOp) -> UOp:
  """`x` has the leading axes of `like`. The result broadcasts to it."""
  return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))

class Role(Enum):
  STATE = auto()
  COMPENSATED = auto()  # its result is its param plus a term, and what the additions lose is added back after each stretch
  REPLAYED = auto()     # runs the other way, so each stretch of it is run ahead. `initial` has a checkpoint for each, along axis 0
  LIMIT = auto()        # for each lane, the position from which steps change no carry. those may be skipped, and then write no output

class Carry(NamedTuple):
  param: UOp
  initial: UOp
  result: UOp
  role: Role = Role.STATE

class Input(NamedTuple):
  param: UOp
  steps: UOp  # along axis 0

class Keep(Enum):
  EVERY = auto()       # the value at each step
  SUM = auto()         # its sum over the steps
  LAST = auto()        # a carry after all steps. the value is that carry's param
  CHECKPOINT = auto()  # a carry before each stretch. the value is that carry's param

class Output(NamedTuple):
  keep: Keep
  value: UOp
  axis: int = 0  # where the steps or the stretches go

@dataclass(frozen=True)
class Loop:
  """The step is a graph on the params. It reads the tensors that it captures as they are."""
  carry: tuple[Carry, ...]
  inputs: tuple[Input, ...]
  outputs: tuple[Output, ...]
  length: sint
  reverse: bool
  device: Devices
  axis: int = 0      # where the caller keeps the steps. what is stored for a gradient is laid out alike
  interval: int = 0  # the steps of a stretch, if the scheduler has cut the axis into those. they line up with its start
  given: tuple[UOp, ...] = ()              # more params, which something else provides at each step
  outside: frozenset[UOp] = frozenset()    # known not to vary. walks stop there, as all of the graph may lie behind

  @property
  def values(self) -> list[UOp]: return [*[out.value for out in self.outputs], *[c.result for c in self.carry]]

  @property
  def streams(self) -> list[UOp]:
    """What each step takes in and gives out."""
    return [*[x.param for x in self.inputs], *[out.value for out in self.outputs if out.keep is Keep.EVERY]]

  @property
  def most_steps(self) -> int: return to_max_shape((self.length,))[0]

  @property
  def replayed(self) -> tuple[Carry, ...]: return tuple(c for c in self.carry if c.role is Role.REPLAYED)

  @property
  def limit(self) -> Carry|None: return next((c for c in self.carry if c.role is Role.LIMIT), None)

  @functools.cached_property
  def tables(self) -> dict[Carry, list[UOp]]:
    """With the chain of writes of each."""
    return {c: chain for c in self.carry if (chain:=write_chain(c.param, c.result))}

  @property
  def sources(self) -> list[UOp]: return [*[c.initial for c in self.carry], *[x.steps for x in self.inputs], *self.captured]

  @functools.cached_property
  def params(self) -> list[UOp]: return [leaf.param for leaves in (self.carry, self.inputs) for leaf in leaves] + [*self.given]

  @functools.cached_property
  def used(self) -> set[UOp]: return {*self.values, *[s for u in self.varying for s in u.src]}

  @functools.cached_property
  def varying(self) -> dict[UOp, None]:
    """The params and what is made of them, in topological order."""
    found = dict.fromkeys(self.params)
    for u in UOp.sink(*self.values).toposort(lambda u: u not in found and u not in self.outside, enter_calls=False):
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

  def with_values(self, values:Sequence[UOp]) -> Loop:
    outputs = tuple(out._replace(value=y) for out,y in zip(self.outputs, values))
    return replace(self, outputs=outputs, carry=tuple(c._replace(result=y) for c,y in zip(self.carry, values[len(outputs):])))

  def substitute(self, new:dict[UOp, UOp]) -> Loop:
    rebuilt, root = dict(new), UOp.maketuple(*self.values)
    for u in root.toposort(lambda u: u not in new and u not in self.outside, enter_calls=False):
      rebuilt[u] = u.replace(src=tuple(rebuilt.get(s, s) for s in u.src))
    return self.with_values(rebuilt[root].src)

  def rewritten(self, rule:Callable[[UOp, UOp], UOp]) -> Loop:
    """`rule` gets each node of the step as it was, and then on its new srcs."""
    new: dict[UOp, UOp] = {}
    for u in self.varying: new[u] = rule(u, u.replace(src=tuple(new.get(s, s) for s in u.src)))
    return self.with_values([new.get(y, y) for y in self.values])

  def with_small_tables_one_hot(self) -> Loop:
    def is_small(u:UOp) -> bool: return u.op in (Ops.GATHER, Ops.SCATTER) and u.src[0].max_shape[u.arg.axis] <= FEW_BINS
    return self.rewritten(lambda _, u: one_hot(u) if is_small(u) else u)

  def only(self, outputs:Sequence[int]) -> Loop:
    """Keeps those outputs, and the leaves that they need."""
    kept, results = tuple(self.outputs[i] for i in outputs), {c.param: c.result for c in self.carry}
    needed, todo = set[UOp](), [out.value for out in kept]
    while todo:
      if (u:=todo.pop()) in needed or u not in self.varying: continue
      needed.add(u)
      todo += [results[u]] if u in results else u.src
    return replace(self, outputs=kept, carry=tuple(c for c in self.carry if c.param in needed),
                   inputs=tuple(x for x in self.inputs if x.param in needed))

  def pruned(self) -> Loop: return self.only(range(len(self.outputs)))

  def results(self) -> list[UOp]:
    node = self.node()
    return [node.gettuple(i) for i in range(len(self.outputs))]

  def differentiable(self) -> list[UOp]:
    """The results, from a node that also offers its history."""
    return replace(self, outputs=self.outputs + self.history()).results()[:len(self.outputs)]

  def history(self) -> tuple[Output, ...]:
    """What the gradient reads: each carry before every step. For a table, that is its last value and what it takes to undo each write."""
    tables, found = self.tables, list[Output]()
    for c in self.carry:
      is_limit_found = c.role is Role.LIMIT and not self.reverse  # the last one tells where each lane stopped
      found.append(Output(Keep.LAST, c.param) if c in tables or is_limit_found else self.every(c.param))
      found += [self.every(x) for write in filter(is_overwrite, tables.get(c, ())) for x in (write.src[1], overwritten(write))]
    return tuple(found)

  def node(self) -> UOp:
    step, variables = self.closed()
    srcs = (*self.sources, *variables, sint_to_uop(self.length))
    device = self.device if all(s.device is None for s in srcs) else None
    outputs, roles = tuple(out._replace(value=y) for out,y in zip(self.outputs, step.results)), tuple(c.role for c in self.carry)
    return UOp(Ops.LOOP, src=srcs, arg=LoopInfo(step, outputs, roles, self.reverse, self.axis, self.interval, device))

  def closed(self) -> tuple[Body, list[UOp]]:
    """A step that is the same for the same function, and the Variables in its shapes. Rewrites of the graph only reach a node's srcs."""
    groups = params("carry", [c.param for c in self.carry]), params("input", [x.param for x in self.inputs]), params("constant", self.captured)
    results = UOp.maketuple(*self.values).substitute(dict(zip(self.params + self.captured, flatten(groups))), walk=True)
    whole = UOp.maketuple(results, *[UOp.maketuple(*group) for group in groups])
    variables = [s for u in whole.toposort(lambda u: not u.is_bound_var, enter_calls=False) for s in u.src if is_variable(s)]
    sizes = {v: v.replace(arg=replace(v.arg, slot=i)) if v.op is Ops.PARAM else v.param_like(i) for i,v in enumerate(dedup(variables))}
    values, carry, inputs, captured = (part.src for part in whole.substitute(sizes, walk=True).src)
    return Body(carry, inputs, values, (*captured, *sizes.values())), list(sizes)

def stored_shape(out:Output, length:sint, interval:int=0) -> tuple[sint, ...]:
  if out.keep in (Keep.SUM, Keep.LAST): return out.value.shape
  count = length if out.keep is Keep.EVERY else ssimplify(ceildiv(length, interval))
  return (*out.value.shape[:out.axis], count, *out.value.shape[out.axis:])

@dataclass(frozen=True)
class LoopInfo:
  """The srcs of a LOOP are one for each PARAM of its step, and then its length. GETTUPLE i reads output i."""
  step: Body  # its results are the values of the outputs, then the next carry
  outputs: tuple[Output, ...]
  roles: tuple[Role, ...]
  reverse: bool
  axis: int
  interval: int
  device: Devices  # where to run, if no src has a device

  def _with_values(self, values:Sequence[UOp]) -> tuple[Output, ...]: return tuple(out._replace(value=y) for out,y in zip(self.outputs, values))

  def _constants(self, srcs:Sequence[UOp]) -> Sequence[UOp]: return srcs[len(self.step.carry) + len(self.step.inputs):-1]

  def results_like(self, srcs:Sequence[UOp]) -> Sequence[UOp]:
    blanks = UOp.maketuple(*[UOp.const(0, out.value.dtype).expand(out.value.shape) for out in self.outputs])
    sized = self._with_values(blanks.substitute(dict(zip(self.step.constants, self._constants(srcs))), walk=True).src)
    return [UOp.const(0, out.value.dtype).expand(stored_shape(out, ssimplify(srcs[-1]), self.interval)) for out in sized]

  def open(self, srcs:Sequence[UOp]) -> Loop:
    initial, steps = srcs[:len(self.roles)], srcs[len(self.roles):][:len(self.step.inputs)]
    device = next((x.device for x in srcs if x.device is not None), self.device)
    before = [stand_in(x, device, x.shape[1:] if role is Role.REPLAYED else x.shape) for x,role in zip(initial, self.roles)]
    current = [stand_in(x, device, x.shape[1:]) for x in steps]
    values = self.step(before, current, self._constants(srcs))
    return Loop(carry=tuple(map(Carry, before, initial, values[len(self.outputs):], self.roles)), inputs=tuple(map(Input, current, steps)),
                outputs=self._with_values(values), length=ssimplify(srcs[-1]), reverse=self.reverse, device=device, axis=self.axis,
                interval=self.interval, outside=frozenset(self._constants(srcs)))
