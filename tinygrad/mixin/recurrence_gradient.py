# The gradient of a recurrence is a recurrence the other way. It carries the gradient of the carry, and reads the carry before each step.
from dataclasses import replace
from typing import Callable, NamedTuple, Sequence
from tinygrad.dtype import dtypes, sum_acc_dtype
from tinygrad.mixin.recurrence_stretches import in_stretches, stretch
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.recurrence import Carry, Input, Keep, Output, Recurrence, is_recurrence, stand_in, steps_first

def recurrence_gradient(ctx:UOp, node:UOp) -> tuple[UOp|None, ...]|None: return _of_each_src(ctx, node) if is_recurrence(node) else None

def _of_each_src(ctx:UOp, node:UOp) -> tuple[UOp|None, ...]:
  info, blanks = node.arg, len(node.arg.outputs)
  seeds = {i: g.cast(x.dtype) for i,(g,x) in enumerate(zip(ctx.src[:blanks], node.src)) if g.op is not Ops.NOOP and x.is_floating_point()}
  # on stand-ins, a src which is made of another passes no gradient to it
  srcs = [stand_in(x, x.device) if i >= blanks and x.is_floating_point() else x for i,x in enumerate(node.src)]
  r, targets = info.open(srcs), [x for x in srcs[blanks:] if x.is_floating_point()]
  grads = _backward(r, [node.gettuple(i) for i in range(blanks - len(r.carry), blanks)], seeds, targets)
  real = UOp.maketuple(*grads.values()).substitute(dict(zip(srcs, node.src)), walk=True).src
  return tuple(map(dict(zip(grads, real)).get, srcs))

def _pull_back(values:Sequence[UOp], seeds:Sequence[UOp], targets:Sequence[UOp]) -> dict[UOp, UOp]:
  from tinygrad.mixin.gradient import compute_gradient
  found = compute_gradient(UOp.maketuple(*values), UOp.maketuple(*seeds), set(targets))
  return {x: found[x].cast(x.dtype) for x in targets if x in found and x.is_floating_point()}

class _Seeds(NamedTuple):
  """The gradients of the outputs, as the backward step sees them."""
  of_last: dict[UOp, UOp]           # by the carry's param
  of_values: list[tuple[UOp, UOp]]  # a value of the step, and its gradient there
  inputs: list[Input]               # that those gradients are read from

def _seeds(r:Recurrence, by_output:dict[int, UOp]) -> _Seeds:
  seeds = _Seeds({}, [], [])
  for i,seed in by_output.items():
    out = r.outputs[i]
    if out.keep is Keep.LAST: seeds.of_last[out.value] = seed
    elif out.keep is Keep.SUM: seeds.of_values.append((out.value, seed))
    else:
      seeds.inputs.append(Input(stand_in(out.value, r.device), steps_first(seed, out.axis)))
      seeds.of_values.append((out.value, seeds.inputs[-1].param))
  return seeds

def _backward(r:Recurrence, history:list[UOp], by_output:dict[int, UOp], targets:list[UOp]) -> dict[UOp, UOp]:
  if stretch(needed:=r.only(list(by_output))): return _pull_back(in_stretches(needed), list(by_output.values()), targets)
  seeds = _seeds(r, by_output)
  carried, grads = _step_gradient(r, seeds, targets)
  grads = _without_idle_nans(r, seeds, carried, grads)
  carry = [Carry(g, seeds.of_last.get(c.param, g.const_like(0)), grads.get(c.param, g.const_like(0))) for c,g in carried.items()]
  before = [Input(c.param, steps_first(x, r.every(c.param).axis)) for c,x in zip(r.carry, history)]

  # each gradient is first written in terms of stand-ins for the outputs of the backward recurrence
  outputs: dict[Output, UOp] = {}
  def result(out:Output) -> UOp: return outputs.setdefault(out, stand_in(out.value, r.device, out.shape(r.length)))
  found = {c.initial: result(Output(Keep.LAST, g)) for c,g in carried.items()}
  found |= {x.steps: steps_first(result(out:=r.every(grads[x.param])), out.axis) for x in r.inputs if x.param in grads}
  found |= {x: _sum_over_steps(grads[x], result).cast(x.dtype) for x in targets if x in grads}
  backward = replace(r, carry=tuple(carry), inputs=(*r.inputs, *before, *seeds.inputs), outputs=tuple(outputs), reverse=not r.reverse)
  results = dict(zip(outputs.values(), backward.results()))
  return {x: g.substitute(results, walk=True) for x,g in found.items()}

def _step_gradient(r:Recurrence, seeds:_Seeds, targets:list[UOp]) -> tuple[dict[Carry, UOp], dict[UOp, UOp]]:
  """A param for the gradient of each carry that one reaches, and the gradients of the step's params and of `targets`."""
  stand_ins, reached = {c: stand_in(c.param, r.device) for c in r.carry}, set(seeds.of_last)
  while True:
    carried = {c: g for c,g in stand_ins.items() if c.param in reached}
    pairs = [*seeds.of_values, *[(c.result, g) for c,g in carried.items()]]
    grads = _pull_back([y for y,_ in pairs], [g for _,g in pairs], r.params + targets)
    if not (more:={c.param for c in r.carry if c.param in grads} - reached): return carried, grads
    reached |= more

def _idle(r:Recurrence, seeds:_Seeds, carried:dict[Carry, UOp]) -> set[UOp]:
  """The gradients of those carries whose result goes unused at some steps, such as the last."""
  def made_of(*values:UOp) -> dict[UOp, None]: return UOp.sink(*values).toposort(lambda u: u.op not in GroupOp.Comparison|{Ops.DETACH})
  lasting = [c.result for c in carried if c.param in seeds.of_last and c.param in made_of(c.result)]
  used = made_of(*[y for y,_ in seeds.of_values], *lasting)
  return {g for c,g in carried.items() if c.result not in used}

def _without_idle_nans(r:Recurrence, seeds:_Seeds, carried:dict[Carry, UOp], grads:dict[UOp, UOp]) -> dict[UOp, UOp]:
  """A loop would not differentiate an unused result. Here its gradient is zero, which has to beat a NaN or an infinity in the step."""
  if not (idle:=_idle(r, seeds, carried)): return grads
  live, varying = {*carried.values(), *[g for _,g in seeds.of_values]} - idle, set(r.params)
  new: dict[UOp, UOp] = {}
  for u in (root:=UOp.maketuple(*grads.values())).toposort(enter_calls=False):
    new[u] = u.replace(src=tuple(new.get(s, s) for s in u.src))
    for group in live, idle, varying:
      if not group.isdisjoint(u.src): group.add(u)
    if u.op is not Ops.MUL or u not in idle or u in live: continue
    grad, factor = u.src if u.src[0] in idle else u.src[::-1]
    # only a NaN is replaced, which keeps the derivative at zero
    if factor in varying: new[u] = (new[u].isnan() & new[grad].eq(0)).where(0, new[u])
  return dict(zip(grads, new[root].src))

def _sum_over_steps(u:UOp, result:Callable[[Output], UOp]) -> UOp:
  """Takes the sum inside as far as it can, where it meets any sum over lanes."""
  if u.op in GroupOp.Movement: return u.replace(src=(_sum_over_steps(u.src[0], result), *u.src[1:]))
  if u.op is Ops.ADD: return _sum_over_steps(u.src[0], result) + _sum_over_steps(u.src[1], result)
  if u.op is Ops.CAST and u.src[0].is_floating_point() and u.src[0].dtype not in dtypes.weaks: return _sum_over_steps(u.src[0], result)
  return result(Output(Keep.SUM, u.cast(sum_acc_dtype(u.dtype))))
