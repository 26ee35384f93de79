# Rewrites of recurrences that come before their lowering.
from dataclasses import replace
from tinygrad.schedule.scan.batched import batched_op
from tinygrad.uop.one_hot import in_a_step
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, graph_rewrite
from tinygrad.uop.recurrence import Input, Recurrence, is_recurrence, stand_in
from tinygrad.uop.scan import MARKERS

def blank_unused_sources(sink:UOp) -> UOp:
  """A gradient's node reads every carry and input, though the gradients in use may need only some. This lets the others go."""
  nodes = list(sink.toposort(enter_calls=False))
  if not any(map(is_recurrence, nodes)): return sink
  srcs: dict[UOp, tuple[UOp, ...]] = {sink: sink.src}  # of each node that is still in use
  wanted: dict[UOp, list[int]] = {}
  for u in reversed(nodes):
    if u not in srcs: continue
    if u.op is Ops.GETTUPLE: wanted.setdefault(u.src[0], []).append(u.arg)
    if is_recurrence(u): srcs[u] = _needed_sources(u, wanted[u])
    for s in srcs[u]: srcs.setdefault(s, s.src)
  new: dict[UOp, UOp] = {}
  for u in filter(srcs.__contains__, nodes):
    arg = replace(u.arg, device=u.device or u.arg.device) if is_recurrence(u) else u.arg
    new[u] = u.replace(src=tuple(new.get(s, s) for s in srcs[u]), arg=arg)
  return new[sink]

def _needed_sources(node:UOp, outputs:list[int]) -> tuple[UOp, ...]:
  r = node.arg.open(node.src).only(outputs)
  needed = {*[c.initial for c in r.carry], *[x.steps for x in r.inputs], *UOp.sink(*r.values).toposort(enter_calls=False)}
  return tuple(x if x in needed or x.device is None else x.const_like(0) for x in node.src)

def prepared(r:Recurrence) -> Recurrence: return _with_views_outside(_plain(r))

def _inline(c:UOp) -> UOp|None:
  """A precompiled function too."""
  from tinygrad.schedule.rangeify import resolve_function
  return resolve_function(c.src[0].call(*c.src[1:]))

pm_plain = PatternMatcher([
  (UPat(Ops.FUNCTION, name="c"), _inline),
  (UPat(Ops.GETTUPLE, src=(UPat(Ops.TUPLE, name="t"),), name="g"), lambda g,t: t.src[g.arg]),
  (UPat(MARKERS, name="x"), lambda x: x.src[0]),
  (UPat(GroupOp.Index, name="node"), in_a_step),
])

def _plain(r:Recurrence) -> Recurrence:
  """Rewrites the step, but not what it captures."""
  outside = {u: stand_in(u, u.device) for u in r.captured}
  values = graph_rewrite(UOp.maketuple(*r.substitute(outside).values), pm_plain).src
  return r.with_values(values).substitute({new: u for u,new in outside.items()})

def _with_views_outside(r:Recurrence) -> Recurrence:
  """A view that splits, joins or slices the axes of an input becomes an input, so that it hides no batch axis."""
  def wide(u:UOp) -> list: return [size for size in u.max_shape if size != 1]
  steps, params = dict(r.inputs), {}
  for u in r.varying:
    if u.op not in GroupOp.Movement or u.src[0] not in steps: continue
    steps[u] = batched_op(u, [steps[u.src[0]]], r.length)
    if u.op not in (Ops.PERMUTE, Ops.EXPAND, Ops.RESHAPE) or (u.op is Ops.RESHAPE and wide(u) != wide(u.src[0])): params[u] = stand_in(u, r.device)
  return replace(r.substitute(params), inputs=(*r.inputs, *[Input(p, steps[u]) for u,p in params.items()])).only(range(len(r.outputs)))
