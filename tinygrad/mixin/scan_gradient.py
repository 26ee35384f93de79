from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.scan import apply, carried, delay, is_head, is_lone, operands, pair, recurrence

def scan_gradient(ctx:UOp, scan:UOp) -> tuple[UOp|None, ...]:
  """The gradient that reaches a result is its own, plus the next result's pulled back through the body: a scan the other way."""
  from tinygrad.mixin.gradient import compute_gradient
  (body, axis, reverse), xs, pointwise = scan.arg, scan.src, scan.arg[0].src[0].shape == ()
  if is_lone(body, Ops.ADD): return tuple(recurrence(ctx.src, body.src, axis, not reverse))
  live = [i for i in carried(body, [i for i,g in enumerate(ctx.src) if g.op is not Ops.NOOP]) if xs[i].is_floating_point()]
  dys = [xs[i].const_like(0) if ctx.src[i].op is Ops.NOOP else ctx.src[i] for i in live]

  # pull maps a step's operands, and the gradients of its live results, to the gradients of those operands
  args, outs = operands([*xs, *dys], axis, pointwise), UOp.maketuple(*[body.src[i] for i in live])
  grads = compute_gradient(outs, UOp.maketuple(*args[2*len(xs)::2]), {p for p in args if p.is_floating_point()})
  def pull(step:list[UOp], seeds:list[UOp]) -> list[UOp]:
    return apply(UOp.maketuple(*[grads.get(p, p.const_like(0)) for p in args[:2*len(xs)]]), step + pair(seeds, seeds))
  # the head has no step. detaching it keeps a NaN derivative there out of higher orders
  steps = [is_head(u, axis, reverse).where(u.detach(), u) for u in pair([delay(scan.gettuple(i), axis, reverse) for i in range(len(xs))], xs)]

  if pointwise:
    # a step is an offset and a sparse Jacobian, and in that form steps compose, so this scan can be split like any other
    links = [(j, i) for i in live for j in carried(body, [i]) if j in live]
    columns = {i: pull(steps, [UOp.const(float(i == j), xs[j].dtype) for j in live]) for i in live}
    srcs = dys + [delay(columns[i][2*j].expand(xs[0].shape), axis, not reverse) for j,i in links]
    later, here = (dict(zip([*live, *links], operands(srcs, axis, pointwise)[side::2])) for side in (0, 1))
    adjoint = [here[j].usum([here[j, i] * later[i].cast(xs[j].dtype) for i in live if (j, i) in here]) for j in live]
    adjoint += [UOp.usum(*[here[j, m] * later[m, i].cast(xs[j].dtype) for m in live if (j, m) in here and (m, i) in here]) for j,i in links]
  else:
    ps = operands(srcs:=dys + [delay(u, axis, not reverse) for u in steps], axis, pointwise)
    adjoint = [dy + pull(ps[2*len(live)+1::2], ps[:2*len(live):2])[2*i] for i,dy in zip(live, ps[1::2])] + ps[2*len(live)+1::2]
  reached = dict(zip(live, recurrence(srcs, adjoint, axis, not reverse)))

  # the head is its own result, and every other input gets its share of its step. for slices, a scan that carries nothing does the mapping
  ps = operands(heads:=[reached.get(i, x.const_like(0)) for i,x in enumerate(xs)] + steps, axis, pointwise)[1::2]
  if pointwise: dxs = [is_head(h, axis, reverse).where(h, g) for h,g in zip(heads, pull(steps, list(reached.values()))[1::2])]
  else: dxs = recurrence(heads, pull(ps[len(xs):], [ps[i] for i in live])[1::2] + ps[len(xs):], axis, reverse)
  return tuple(dx if x.is_floating_point() else None for dx,x in zip(dxs, xs))
