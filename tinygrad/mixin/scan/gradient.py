# The gradient that reaches a result is its own, plus the next result's pulled back through the body. That is a scan the other way.
from typing import NamedTuple, Sequence
from tinygrad.uop.axis import delay, is_head
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import Body, ScanGradInfo, ScanInfo, is_const, params

class Operands(NamedTuple):
  carry: Sequence[UOp]
  inputs: Sequence[UOp]

  def flat(self) -> list[UOp]: return [*self.carry, *self.inputs]

  @staticmethod
  def of(flat:Sequence[UOp]) -> 'Operands': return Operands(flat[:len(flat)//2], flat[len(flat)//2:])

def times(body:Body, a:UOp, b:UOp) -> UOp:
  """A product in the gradient of `body`. If that selects, or is a cumprod, zero beats NaN and infinity: what has no gradient adds none."""
  selects = any(y.op_in_backward_slice_with_self(Ops.WHERE, Ops.MAX) for y in body.results)
  if not (selects or body.is_lone(Ops.MUL)) or is_const(a) or is_const(b): return a * b
  # only a NaN is replaced, which keeps the derivative at zero
  return ((a * b).isnan() & (a.eq(0) | b.eq(0))).where(0, a * b)

def pull_back(body:Body, step:Operands, seeds:dict[int, UOp]) -> Operands:
  """The gradient of each operand of `step`, given those of some of its results."""
  from tinygrad.mixin.gradient import compute_gradient
  results, operands = [body.results[i] for i in seeds], body.carry + body.inputs
  seeded = dict.fromkeys(seed_params:=params("seed", results))
  found = compute_gradient(UOp.maketuple(*results), UOp.maketuple(*seed_params), {p for p in operands if p.is_floating_point()})
  grads = UOp.maketuple(*[found.get(p, p.const_like(0)) for p in operands])

  values = dict(zip(operands + seed_params, (*step.flat(), *seeds.values())))
  for u in grads.toposort(lambda u: u not in values):
    if any(s in seeded for s in u.src): seeded[u] = None
    srcs = tuple(values[s] for s in u.src)
    values[u] = times(body, *srcs) if u.op is Ops.MUL and u in seeded else u.replace(src=srcs)
  return Operands.of(values[grads].src)

def all_steps(scan:UOp) -> Operands:
  """The operands of every step. The head has no step, and is detached to keep a NaN derivative there out of higher orders."""
  axis, reverse = scan.arg.axis, scan.arg.reverse
  def past_head(x:UOp) -> UOp: return is_head(x, axis, reverse).where(x.detach(), x)
  return Operands([past_head(delay(y, axis, reverse)) for y in scan.arg(*scan.src)], [past_head(x) for x in scan.src])

def live_seeds(ctx:UOp, scan:UOp) -> dict[int, UOp]:
  """The gradient of each float leaf that a gradient reaches, or zero if one only reaches it through the carry."""
  given = {i: g for i,g in enumerate(ctx.src) if g.op is not Ops.NOOP}
  live = {i: scan.src[i] for i in scan.arg.body.carried(given) if scan.src[i].is_floating_point()}
  return {i: given.get(i, x.const_like(0)).cast(x.dtype) for i,x in live.items()}

def scan_gradient(ctx:UOp, scan:UOp) -> tuple[UOp|None, ...]:
  return _pointwise_gradient(ctx, scan) if scan.arg.body.pointwise else deferred_gradient(ctx, scan)

def deferred_gradient(ctx:UOp, node:UOp) -> tuple[UOp|None, ...]:
  """For a body on slices, a loop and a tree have different gradients. So this one waits for the scheduler to pick."""
  seeds = {i: g.cast(x.dtype) for i,(g,x) in enumerate(zip(ctx.src, node.src)) if g.op is not Ops.NOOP and x.is_floating_point()}
  grad = UOp(Ops.SCAN_GRAD, src=(*node.src, *seeds.values()), arg=ScanGradInfo(node.arg, tuple(seeds)))
  return tuple(grad.gettuple(i) if seeds and x.is_floating_point() else None for i,x in enumerate(node.src))

def _pointwise_gradient(ctx:UOp, scan:UOp) -> tuple[UOp|None, ...]:
  body, axis, reverse = scan.arg.body, scan.arg.axis, scan.arg.reverse
  if body.is_lone(Ops.ADD): return tuple(ScanInfo(body, axis, not reverse)(ctx.src[0].cast(scan.src[0].dtype)))
  if not (seeds:=live_seeds(ctx, scan)): return (None,) * len(scan.src)
  steps = all_steps(scan)
  reached = _reach(scan, steps, seeds)
  # the head is its own result, and every other input gets its share of its step
  shares = pull_back(body, steps, reached).inputs
  grads = [is_head(x, axis, reverse).where(reached.get(i, 0), shares[i]).expand(x.shape) for i,x in enumerate(scan.src)]
  return tuple(g if x.is_floating_point() else None for g,x in zip(grads, scan.src))

class _Affine(NamedTuple):
  """Maps the gradients g of the next results to those of these: offset[j] + the sum of slope[j,i] * g[i]."""
  offset: dict[int, UOp]
  slope: dict[tuple[int, int], UOp]  # sparse

  def leaves(self) -> list[UOp]: return [*self.offset.values(), *self.slope.values()]
  def like(self, leaves:Sequence[UOp]) -> '_Affine':
    return _Affine(dict(zip(self.offset, leaves)), dict(zip(self.slope, leaves[len(self.offset):])))

  def after(self, later:'_Affine', body:Body) -> '_Affine':
    def row_times(j:int, column:dict[int, UOp]) -> list[UOp]:
      return [times(body, self.slope[j, i], g.cast(self.offset[j].dtype)) for i,g in column.items() if (j, i) in self.slope]
    offset = {j: g.usum(row_times(j, later.offset)) for j,g in self.offset.items()}
    slope = {(j, i): UOp.usum(*row_times(j, {m: s for (m,k),s in later.slope.items() if k == i})) for j,i in self.slope}
    return _Affine(offset, slope)

def _reach(scan:UOp, steps:Operands, seeds:dict[int, UOp]) -> dict[int, UOp]:
  """The whole gradient of each result. Affine maps compose, so this scan is associative too, and is lowered like any other."""
  body, axis, backward = scan.arg.body, scan.arg.axis, not scan.arg.reverse
  slope: dict[tuple[int, int], UOp] = {}
  for i,seed in seeds.items():
    column = pull_back(body, steps, {i: UOp.const(1.0, seed.dtype)}).carry
    slope |= {(j, i): delay(column[j].expand(seed.shape), axis, backward) for j in body.carried([i]) if j in seeds}
  maps = _Affine(seeds, slope)
  later, here = params("carry", maps.leaves(), scalar=True), params("input", maps.leaves(), scalar=True)
  compose = Body(later, here, tuple(maps.like(here).after(maps.like(later), body).leaves()))
  return maps.like(ScanInfo(compose, axis, backward)(*maps.leaves())).offset

def own_maximum(reduce:UOp) -> UOp:
  """The gradient of a maximum looks for the elements that equal it. A scan may round those anew in each schedule, so it takes the maximum anew."""
  computed = reduce.toposort(lambda u: u.op not in (Ops.CONTIGUOUS, Ops.AFTER))
  return reduce.replace(src=(reduce.src[0].detach(),)) if any(u.op in GroupOp.Scan for u in computed) else reduce
