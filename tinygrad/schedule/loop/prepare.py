# Rewrites each LOOP to what is used of it, with a plain step, and with checkpoints in place of a large history.
import collections
from dataclasses import replace
from tinygrad.schedule.fuse.graph import find
from tinygrad.schedule.loop import plan
from tinygrad.uop.batch import batched_op
from tinygrad.uop.loop import Carry, Input, Keep, Loop, Output, Role, steps_first, stored_shape
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, graph_rewrite
from tinygrad.uop.product import product_of
from tinygrad.uop.scan import MARKERS, stand_in

def prepare_loops(sink:UOp) -> UOp:
  """Goes from the last loop to the first: a gradient's node reads every carry and input, though the gradients in use may need only some."""
  if not (nodes:=find(sink, {Ops.LOOP})): return sink
  uses, replaced = _Uses(sink), dict[UOp, UOp]()
  for node in reversed(nodes):
    results, checkpoints = sorted(uses.results[node], key=lambda u: u.arg), uses.checkpoints[node]
    if not results and not checkpoints: continue
    loop = node.arg.open(node.src)
    saved = [Output(Keep.CHECKPOINT, loop.carry[i].param) for i in checkpoints]
    loop = replace(loop, outputs=(*[loop.outputs[u.arg] for u in results], *saved), interval=uses.intervals.get(node, 0)).pruned()
    new = _with_views_outside(_with_replay(loop, uses)).node()
    replaced |= {old: new.gettuple(i) for i,old in enumerate([*results, *checkpoints.values()])}
    uses.add(*new.src)
  return sink.substitute({old: new for old,new in replaced.items() if old is not new})

class _Uses:
  """What the graph so far needs of each LOOP."""
  def __init__(self, sink:UOp):
    self.nodes: set[UOp] = set()
    self.results = collections.defaultdict[UOp, list[UOp]](list)
    self.checkpoints = collections.defaultdict[UOp, dict[int, UOp]](dict)  # a stand-in for those of each carry
    self.intervals: dict[UOp, int] = {}
    self.add(sink)

  def add(self, *roots:UOp) -> None:
    for u in UOp.maketuple(*roots).toposort(lambda u: u not in self.nodes and u.op is not Ops.LOOP, enter_calls=False):
      self.nodes.add(u)
      if u.op is Ops.GETTUPLE and u.src[0].op is Ops.LOOP: self.results[u.src[0]].append(u)

# ***** checkpoints *****

def _with_replay(loop:Loop, uses:_Uses) -> Loop:
  """A loop that reads the history of another, as a gradient does, may run that one's step too. It also makes the step plain."""
  node = next((x.steps.base.src[0] for x in loop.inputs if _is_of_opposite(x.steps.base, loop)), None)
  if node is None or loop.interval or loop.limit is not None: return plain(loop)
  forward = node.arg.open(node.src)
  history = {steps_first(node.gettuple(i), out.axis): out.value for i,out in enumerate(forward.outputs)
             if out.keep is Keep.EVERY and out.value in {c.param for c in forward.carry} and node.gettuple(i) not in uses.nodes}
  merged = plain(_merged(loop, forward, history))
  if not plan.is_worth_replaying(merged): return plain(loop)

  interval = uses.intervals.setdefault(node, plan.checkpoint_interval(merged))
  numbers = {c.param: i for i,c in enumerate(forward.carry)}
  def from_checkpoints(c:Carry) -> Carry:
    shape = stored_shape(Output(Keep.CHECKPOINT, c.param), loop.length, interval)
    return c._replace(initial=uses.checkpoints[node].setdefault(numbers[c.param], stand_in(c.param, loop.device, shape)))
  return replace(merged, carry=tuple(from_checkpoints(c) if c.role is Role.REPLAYED else c for c in merged.carry), interval=interval)

def _is_of_opposite(x:UOp, loop:Loop) -> bool: return x.op is Ops.GETTUPLE and x.src[0].op is Ops.LOOP and x.src[0].arg.reverse != loop.reverse

def _merged(loop:Loop, forward:Loop, history:dict[UOp, UOp]) -> Loop:
  """Both steps read the same params, so what they both compute is one value."""
  shared = history | {x.steps: x.param for x in forward.inputs}
  forward = forward.substitute({x.param: shared[x.steps] for x in forward.inputs})
  loop = loop.substitute({x.param: shared[x.steps] for x in loop.inputs if x.steps in shared})
  replayed = tuple(c._replace(role=Role.REPLAYED) for c in forward.carry)
  return replace(loop, carry=loop.carry + replayed, inputs=loop.inputs + forward.inputs, outside=loop.outside | forward.outside).pruned()

# ***** a plain step *****

def _inline(c:UOp) -> UOp|None:
  """The call is made anew, as one that is marked as precompiled would stay."""
  from tinygrad.schedule.rangeify import resolve_function
  return resolve_function(c.src[0].call(*c.src[1:]))

pm_plain = PatternMatcher([
  (UPat(Ops.FUNCTION, name="c"), _inline),
  (UPat(Ops.GETTUPLE, src=(UPat(Ops.TUPLE, name="t"),), name="g"), lambda g,t: t.src[g.arg]),
  (UPat(MARKERS, name="x"), lambda x: x.src[0]),
])

def plain(loop:Loop) -> Loop:
  """Rewrites the step, but not what it captures."""
  outside = {u: stand_in(u, u.device) for u in loop.captured}
  values = graph_rewrite(UOp.maketuple(*loop.substitute(outside).values), pm_plain).src
  loop = loop.with_values(values).with_small_tables_one_hot()
  return loop.rewritten(_Transposer(loop).rule).substitute({new: u for u,new in outside.items()})

def _long_axes(u:UOp) -> list[int]: return [d for d,size in enumerate(u.max_shape) if size != 1]

def _keeps_axes(reshape:UOp) -> bool:
  before, after = ([x.max_shape[d] for d in _long_axes(x)] for x in (reshape.src[0], reshape))
  return before == after

class _Transposer:
  """A matmul that is only used transposed, as the gradient of a right operand is, gets that layout. It would be copied element by element."""
  def __init__(self, loop:Loop):
    self.uses = collections.Counter(s for s in (*loop.values, *[s for u in loop.varying for s in u.src]) if s in loop.varying)
    self.rebuilt: dict[UOp, UOp] = {}

  def rule(self, old:UOp, new:UOp) -> UOp:
    self.rebuilt[old] = new
    moved = self._laid_out(old, list(range(len(_long_axes(old))))) if old.op is Ops.PERMUTE else None
    return new if moved is None else moved.reshape(new.shape)

  def _operand(self, u:UOp, order:list[int]) -> UOp|None: return self._laid_out(u, order) if self.uses[u] == 1 else None

  def _laid_out(self, u:UOp, order:list[int]) -> UOp|None:
    """Only its long axes, in that order. None unless it is a sum of matmuls that nothing else uses."""
    axes = _long_axes(u)
    if u.op is Ops.PERMUTE: return self._operand(u.src[0], [_long_axes(u.src[0]).index(u.marg[axes[i]]) for i in order])
    if u.op is Ops.RESHAPE and _keeps_axes(u): return self._operand(u.src[0], order)
    if u.op is Ops.ADD and all(s.shape == u.shape for s in u.src):
      left, right = (self._operand(s, order) for s in u.src)
      return None if left is None or right is None else left + right
    if product_of(u) is None: return None
    count, kept = u.arg[1], [*[d for d in range(u.ndim) if d not in axes], *[axes[i] for i in order]]
    term = self.rebuilt[u].src[0].permute((*range(count), *[count + d for d in kept]))
    return u.replace(src=(term,)).reshape(tuple(u.shape[axes[i]] for i in order))

def _with_views_outside(loop:Loop) -> Loop:
  """A view that splits, joins or slices the axes of an input becomes an input, so that it hides no batch axis."""
  steps, params = dict(loop.inputs), {}
  for u in loop.varying:
    if u.op not in GroupOp.Movement or u.src[0] not in steps: continue
    steps[u] = batched_op(u, [steps[u.src[0]]], loop.length)
    if u.op not in (Ops.PERMUTE, Ops.EXPAND, Ops.RESHAPE) or (u.op is Ops.RESHAPE and not _keeps_axes(u)): params[u] = stand_in(u, loop.device)
  return replace(loop.substitute(params), inputs=(*loop.inputs, *[Input(p, steps[u]) for u,p in params.items()])).pruned()
