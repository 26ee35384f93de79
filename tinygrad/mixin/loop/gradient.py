# The gradient of a loop is a loop the other way. It carries the gradient of the carry, and reads the carry before each step.
from dataclasses import replace
from typing import Callable, NamedTuple, Sequence
from tinygrad.dtype import dtypes, sum_acc_dtype
from tinygrad.mixin.loop.history import with_history
from tinygrad.uop.lanes import factors
from tinygrad.uop.loop import Carry, Input, Keep, Loop, Output, Role, steps_first, stored_shape
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, graph_rewrite
from tinygrad.uop.product import product_of
from tinygrad.uop.scan import is_const, stand_in

def loop_gradient(ctx:UOp, node:UOp) -> tuple[UOp|None, ...]:
  seeds = {i: g.cast(y.dtype) for i,(g,y) in enumerate(zip(ctx.src, node.results_like)) if g.op is not Ops.NOOP and y.is_floating_point()}
  # a gradient with a limit skips its first steps, and has no history of those. so it runs again without
  if node.arg.reverse: node = node.replace(arg=replace(node.arg, roles=tuple(Role.STATE if r is Role.LIMIT else r for r in node.arg.roles)))
  # on stand-ins, a src which is made of another passes no gradient to it
  srcs = [stand_in(x, x.device) if x.is_floating_point() else x for x in node.src]
  loop, targets = node.arg.open(srcs), [x for x in srcs if x.is_floating_point()]
  history = {out: node.gettuple(i) for i,out in enumerate(loop.outputs)}
  grads = _backward(loop, history, seeds, targets)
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

def _seeds(loop:Loop, by_output:dict[int, UOp]) -> _Seeds:
  seeds = _Seeds({}, [], [])
  for i,seed in by_output.items():
    out = loop.outputs[i]
    # a table's last value is an output twice: for the caller, and as history
    if out.keep is Keep.LAST: seeds.of_last[out.value] = seeds.of_last[out.value] + seed if out.value in seeds.of_last else seed
    elif out.keep is Keep.SUM: seeds.of_values.append((out.value, seed))
    else:
      seeds.inputs.append(Input(stand_in(out.value, loop.device), steps_first(seed, out.axis)))
      seeds.of_values.append((out.value, seeds.inputs[-1].param))
  return seeds

def _backward(loop:Loop, history:dict[Output, UOp], by_output:dict[int, UOp], targets:list[UOp]) -> dict[UOp, UOp]:
  seeds = _seeds(loop, by_output)
  carried, grads = _step_gradient(loop, seeds, targets)
  grads = _without_idle_nans(loop, seeds, carried, grads) if loop.limit is None else _without_stopped_nans(carried, grads)
  carry = [Carry(g, seeds.of_last.get(c.param, g.const_like(0)), grads.get(c.param, g.const_like(0))) for c,g in carried.items()]

  # each gradient is first written in terms of stand-ins for the outputs of the backward loop
  outputs: dict[Output, UOp] = {}
  def result(out:Output) -> UOp: return outputs.setdefault(out, stand_in(out.value, loop.device, stored_shape(out, loop.length)))
  found = {c.initial: result(Output(Keep.LAST, g)) for c,g in carried.items()}
  found |= {x.steps: steps_first(result(out:=loop.every(grads[x.param])), out.axis) for x in loop.inputs if x.param in grads}
  found |= {x: _sum_over_steps(grads[x], result).cast(x.dtype) for x in targets if x in grads}
  backward = replace(loop, carry=tuple(carry), inputs=(*loop.inputs, *seeds.inputs), outputs=tuple(outputs), reverse=not loop.reverse)
  backward = with_history(backward, loop, history)
  results = dict(zip(outputs.values(), backward.differentiable()))
  return {x: g.substitute(results, walk=True) for x,g in found.items()}

# ***** the gradient of one step *****

def _step_gradient(loop:Loop, seeds:_Seeds, targets:list[UOp]) -> tuple[dict[Carry, UOp], dict[UOp, UOp]]:
  """A param for the gradient of each carry that one reaches, and the gradients of the step's params and of `targets`."""
  stand_ins, reached = {c: stand_in(c.param, loop.device) for c in loop.carry}, set(seeds.of_last)
  while True:
    carried = {c: g for c,g in stand_ins.items() if c.param in reached}
    pairs = [*seeds.of_values, *[(c.result, g) for c,g in carried.items()]]
    grads = _pull_back([y for y,_ in pairs], [g for _,g in pairs], loop.params + targets)
    if not (more:={c.param for c in loop.carry if c.param in grads} - reached): return carried, grads
    reached |= more

def _idle(loop:Loop, seeds:_Seeds, carried:dict[Carry, UOp]) -> set[UOp]:
  """The gradients of those carries whose result goes unused at some steps, such as the last."""
  def made_of(*values:UOp) -> dict[UOp, None]: return UOp.sink(*values).toposort(lambda u: u.op not in GroupOp.Comparison|{Ops.DETACH})
  lasting = [c.result for c in carried if c.param in seeds.of_last and c.param in made_of(c.result)]
  used = made_of(*[y for y,_ in seeds.of_values], *lasting)
  return {g for c,g in carried.items() if c.result not in used}

def _without_idle_nans(loop:Loop, seeds:_Seeds, carried:dict[Carry, UOp], grads:dict[UOp, UOp]) -> dict[UOp, UOp]:
  """A loop would not differentiate an unused result. Here its gradient is zero, which has to beat a NaN or an infinity in the step."""
  if not (idle:=_idle(loop, seeds, carried)): return grads
  live, varying = {*carried.values(), *[g for _,g in seeds.of_values]} - idle, set(loop.params)
  new: dict[UOp, UOp] = {}
  for u in (root:=UOp.maketuple(*grads.values())).toposort(enter_calls=False):
    new[u] = u.replace(src=tuple(new.get(s, s) for s in u.src))
    for group in live, idle, varying:
      if not group.isdisjoint(u.src): group.add(u)
    if (product:=u if u.op is Ops.MUL else product_of(u)) is None or u not in idle or u in live: continue
    grad, factor = product.src if product.src[0] in idle else product.src[::-1]
    if factor in varying: new[u] = _zero_where(new[grad].eq(0), new[u]) if u is product else _idle_sum(u, grad, new)
  return dict(zip(grads, new[root].src))

def _zero_where(is_idle:UOp, product:UOp) -> UOp:
  """Only a NaN is replaced, which keeps the derivative at zero."""
  return (product.isnan() & is_idle).where(0, product)

def _idle_sum(reduce:UOp, grad:UOp, new:dict[UOp, UOp]) -> UOp:
  """A select on each of its products would keep a matmul from being one. So it is made on the sums."""
  found = factors(reduce)
  if len(found) == 1 or any(x.max_numel() == reduce.src[0].max_numel() for x in found.values()): return new[reduce]
  total, size = (x.substitute({s: new[s] for s in found}, walk=True) for x in (reduce, found[grad].abs()._rop(Ops.ADD, tuple(range(reduce.arg[1])))))
  return _zero_where(size.detach().eq(0), total)

def _without_stopped_nans(carried:dict[Carry, UOp], grads:dict[UOp, UOp]) -> dict[UOp, UOp]:
  """The gradient that reaches a stopped lane's step is zero, and anything else there may be NaN."""
  seeded, new = set(carried.values()), dict[UOp, UOp]()
  for u in (root:=UOp.maketuple(*grads.values())).toposort(enter_calls=False):
    if seeded.isdisjoint(u.src): continue
    seeded.add(u)
    new[u] = _zero_beats_nan(u.replace(src=tuple(new.get(s, s) for s in u.src)))
  return dict(zip(grads, new.get(root, root).src))

def _zero_beats_nan(u:UOp) -> UOp:
  """In a product, or in all those of an inner loop or scan."""
  def throughout(values:Sequence[UOp]) -> tuple[UOp, ...]:
    return graph_rewrite(UOp.maketuple(*values), pm_zero_beats_nan, walk=True).src
  if u.op is Ops.SCAN: return u.replace(arg=replace(u.arg, body=replace(u.arg.body, results=throughout(u.arg.body.results))))
  if u.op is Ops.LOOP: return u.replace(arg=replace(u.arg, step=replace(u.arg.step, results=throughout(u.arg.step.results))))
  if u.op is not Ops.MUL or not u.is_floating_point() or any(map(is_const, u.src)): return u
  return (u.isnan() & (u.src[0].eq(0) | u.src[1].eq(0))).where(0, u)

pm_zero_beats_nan = PatternMatcher([(UPat((Ops.MUL, Ops.LOOP, Ops.SCAN), name="u"), _zero_beats_nan)])

def _sum_over_steps(u:UOp, result:Callable[[Output], UOp]) -> UOp:
  """Takes the sum inside as far as it can, where it meets any sum over lanes."""
  if u.op in GroupOp.Movement: return u.replace(src=(_sum_over_steps(u.src[0], result), *u.src[1:]))
  if u.op is Ops.ADD: return _sum_over_steps(u.src[0], result) + _sum_over_steps(u.src[1], result)
  if u.op is Ops.CAST and u.src[0].is_floating_point() and u.src[0].dtype not in dtypes.weaks: return _sum_over_steps(u.src[0], result)
  return result(Output(Keep.SUM, u.cast(sum_acc_dtype(u.dtype))))
