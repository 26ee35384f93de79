# The gradient of a recurrence is a recurrence the other way. It carries the gradient of the carry, and reads the carry before each step.
from typing import Sequence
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

def _backward(r:Recurrence, history:list[UOp], seeds:dict[int, UOp], targets:list[UOp]) -> dict[UOp, UOp]:
  if stretch(needed:=r.only(list(seeds))): return _pull_back(in_stretches(needed), list(seeds.values()), targets)
  inputs = [*r.inputs, *[Input(c.param, steps_first(x, r.every(c.param).axis)) for c,x in zip(r.carry, history)]]
  last: dict[UOp, UOp] = {}
  seeded: list[tuple[UOp, UOp]] = []
  for out,seed in ((r.outputs[i], seed) for i,seed in seeds.items()):
    if out.keep is Keep.LAST: last[out.value] = seed
    elif out.keep is Keep.SUM: seeded.append((out.value, seed))
    else:
      inputs.append(Input(stand_in(out.value, r.device), steps_first(seed, out.axis)))
      seeded.append((out.value, inputs[-1].param))

  later, grads = _step_gradient(r, seeded, list(last), targets)
  carry = tuple(Carry(g, last.get(c.param, g.const_like(0)), grads.get(c.param, g.const_like(0))) for c,g in later.items())
  outputs = {c.initial: Output(Keep.LAST, g) for c,g in later.items()} | {x.steps: r.every(grads[x.param]) for x in r.inputs if x.param in grads}
  terms: dict[UOp, UOp] = {}
  sums = {x: _sum_over_steps(grads[x], terms) for x in targets if x in grads}
  all_outputs = (*outputs.values(), *[Output(Keep.SUM, term.cast(total.dtype)) for term,total in terms.items()])
  found = Recurrence(carry, tuple(inputs), all_outputs, r.length, not r.reverse, r.device, r.axis)()
  totals = dict(zip(terms.values(), found[len(outputs):]))
  return {x: steps_first(g, out.axis) if out.keep is Keep.EVERY else g for (x,out),g in zip(outputs.items(), found)} | \
         {x: g.substitute(totals, walk=True).cast(x.dtype) for x,g in sums.items()}

def _step_gradient(r:Recurrence, seeded:list[tuple[UOp, UOp]], reached:list[UOp], targets:list[UOp]) -> tuple[dict[Carry, UOp], dict[UOp, UOp]]:
  """A param for the gradient of each carry that one reaches, and the gradients of the step's params and of `targets`."""
  stand_ins = {c: stand_in(c.param, r.device) for c in r.carry}
  while True:
    later = {c: g for c,g in stand_ins.items() if c.param in reached}
    pairs = [*seeded, *[(c.result, g) for c,g in later.items()]]
    grads = _pull_back([y for y,_ in pairs], [g for _,g in pairs], r.params + targets)
    if not (more:=[c.param for c in r.carry if c.param in grads and c not in later]): return later, grads
    reached = reached + more

def _sum_over_steps(u:UOp, terms:dict[UOp, UOp]) -> UOp:
  """Takes the sum inside as far as it can, where it meets any sum over lanes. `terms` gets a stand-in for each sum that is left."""
  if u.op in GroupOp.Movement: return u.replace(src=(_sum_over_steps(u.src[0], terms), *u.src[1:]))
  if u.op is Ops.ADD: return _sum_over_steps(u.src[0], terms) + _sum_over_steps(u.src[1], terms)
  if u.op is Ops.CAST and u.src[0].is_floating_point() and u.src[0].dtype not in dtypes.weaks: return _sum_over_steps(u.src[0], terms)
  return terms.setdefault(u, stand_in(u.cast(sum_acc_dtype(u.dtype)), u.device))
