# A step's matmul with a large weight streams that weight for a few rows. So it moves before or after the loop if it can, where it has
# the rows of all steps. Otherwise the weight is packed once.
import functools
from dataclasses import replace
from typing import Callable, Container, Iterable, NamedTuple, Sequence
from tinygrad.helpers import all_int, argsort, round_up
from tinygrad.schedule.fuse.graph import Graph
from tinygrad.schedule.kernel.builder import Builder
from tinygrad.schedule.kernel.machine import WARP, Machine
from tinygrad.schedule.kernel.matmul import CPU_MATMUL, panel_width
from tinygrad.schedule.kernel.vector import is_strided, loads
from tinygrad.uop.axis import cut, extend, put
from tinygrad.uop.batch import batched_op
from tinygrad.uop.lanes import factors
from tinygrad.uop.loop import Input, Keep, Loop, Output, steps_at, steps_first, stored_shape
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.product import product_behind, product_of
from tinygrad.uop.scan import stand_in

LARGE_WEIGHT, LARGE_ON_A_GPU = 2**13, 2**10  # elements. a workgroup has little room for a weight's gradient
FEWEST_STEPS = 4
MOST_GROWTH = 8       # of what a move stores for all steps: over the matmul's other side, and over all that the loop reads and writes
MOST_STORED = 2**26   # elements, beyond which it may not outgrow the latter at all
TEAM_BYTES = 2**19    # of weights, that take a workgroup about as long to stream as two launches take
POINTWISE = GroupOp.Elementwise | GroupOp.Movement | {Ops.DETACH}

def move_matmuls(sink:UOp) -> UOp:
  for move in _hoist, _save, _defer, _pack: sink = _each_loop(sink, move)
  return sink

def _each_loop(sink:UOp, move:Callable[[Graph, UOp, Loop], dict[UOp, UOp]]) -> UOp:
  graph = Graph(sink)
  for old in graph.in_order(Ops.LOOP):
    captured = old.src[len(old.arg.roles) + len(old.arg.step.inputs):-1]
    if all(x.max_numel() < min(LARGE_WEIGHT, LARGE_ON_A_GPU) for x in captured): continue
    loop = old.arg.open(graph.rebuild(old).src)
    if loop.device is not None and loop.most_steps >= FEWEST_STEPS: graph.replaced |= move(graph, old, loop)
  return graph.rebuild(sink)

def _is_large(loop:Loop, size:int) -> bool:
  """On a GPU, upstream cannot compile every ordinary matmul that has a Variable size."""
  if size < min(LARGE_WEIGHT, LARGE_ON_A_GPU) or loop.device is None: return False
  if not Machine(loop.device).is_gpu: return size >= LARGE_WEIGHT
  return all_int([loop.length, *[n for p in loop.params for n in p.shape]])

def may_store_steps(loop:Loop) -> bool:
  """Checkpoints and limits are there to keep memory and time from following the length."""
  return not loop.interval and loop.limit is None

def _has_room(loop:Loop, more:int) -> bool:
  """For so many more elements at each step."""
  streamed = sum(elements(x.steps) for x in loop.inputs)
  streamed += loop.most_steps * sum(out.value.max_numel() for out in loop.outputs if out.keep is Keep.EVERY)
  return may_store_steps(loop) and more * loop.most_steps <= max(streamed, min(MOST_STORED, MOST_GROWTH * streamed))

def weight_of(loop:Loop, u:UOp) -> UOp|None:
  """The large captured operand, if `u` is a matmul with one."""
  if (product:=product_of(u)) is None or u not in loop.varying: return None
  weight, other = sorted(product.src, key=lambda x: x in loop.varying)
  if weight in loop.varying or weight.device is None or not _is_large(loop, elements(weight)): return None
  return weight if elements(other) < product.max_numel() else None

def may_repeat(loop:Loop) -> bool: return not loop.tables and may_store_steps(loop) and loop.most_steps >= FEWEST_STEPS

def weight_bytes(loop:Loop) -> int: return sum(elements(w) * w.element_size() for u in loop.varying if (w:=weight_of(loop, u)) is not None)

def is_too_wide_for_a_team(loop:Loop) -> bool:
  return weight_bytes(loop) > TEAM_BYTES and may_repeat(loop) and (machine:=Machine(loop.device)).is_gpu and machine.has_graphs

def elements(x:UOp) -> int: return min(x.max_numel(), elements(x.src[0])) if x.op in GroupOp.Movement else x.max_numel()

def _over_steps(loop:Loop, given:Callable[[UOp], UOp|None]) -> Callable[[UOp], UOp]:
  """Makes a value of the step for all steps at once, from those that are given."""
  @functools.cache
  def of(u:UOp) -> UOp:
    if u not in loop.varying: return u
    return steps if (steps:=given(u)) is not None else batched_op(u, [of(s) for s in u.src], loop.length)
  return of

# ***** before the loop *****

def _matmuls_of(loop:Loop, params:Iterable[UOp]) -> list[UOp]:
  """Those with a weight that need no other params."""
  known = set(params)
  for u in loop.varying:
    if u.op in POINTWISE|{Ops.REDUCE, Ops.STACK} and all(s in known or s not in loop.varying for s in u.src): known.add(u)
  return [u for u in loop.varying if u in known and weight_of(loop, u) is not None]

def _hoist(graph:Graph, old:UOp, loop:Loop) -> dict[UOp, UOp]:
  """A matmul that needs no carry becomes an input."""
  over_steps = _over_steps(loop, (steps:=dict(loop.inputs)).get)
  def pays(u:UOp) -> bool: return u.max_numel() <= MOST_GROWTH * (size:=_operand_elements(loop, u)) and _has_room(loop, max(size, u.max_numel()))
  params = {u: stand_in(u, loop.device) for u in filter(pays, _matmuls_of(loop, steps))}
  inputs = (*loop.inputs, *[Input(param, over_steps(u)) for u,param in params.items()])
  return graph.results(old, replace(loop.substitute(params), inputs=inputs).pruned().results()) if params else {}

def _save(graph:Graph, old:UOp, loop:Loop) -> dict[UOp, UOp]:
  """
  A gradient's loop has hoisted the matmuls of this one's history. This one stores those, as it computes them anyway.
  They are found by building them as `_hoist` did, on the node as the graph has it.
  """
  if not may_store_steps(loop): return {}
  before = old.arg.open(old.src)
  history = {out.value: steps_first(old.gettuple(i), out.axis) for i,out in enumerate(before.outputs)
             if out.keep is Keep.EVERY and out.value in before.params}
  over_steps = _over_steps(before, (history | dict(before.inputs)).get)
  now = dict(zip(before.varying, loop.varying, strict=True))  # both are the same step, on other srcs
  saved = {over_steps(u): loop.every(now[u]) for u in _matmuls_of(before, [*history, *dict(before.inputs)])}
  if not (saved:={u: out for u,out in saved.items() if u in graph.users}): return {}
  results = replace(loop, outputs=(*loop.outputs, *saved.values())).results()
  return graph.results(old, results) | {u: steps_first(y, out.axis) for (u,out),y in zip(saved.items(), results[len(loop.outputs):])}

def _operand_elements(loop:Loop, u:UOp) -> int:
  product = product_behind(_term(u))
  return sum(elements(x) for x in product.src if x in loop.varying) if product is not None else 0

# ***** after the loop *****

def _defer(graph:Graph, old:UOp, loop:Loop) -> dict[UOp, UOp]:
  """An output that is a matmul which no carry needs, or a weight's gradient, is made of operands that the loop stores."""
  late, gradients = _unneeded_matmuls(loop), [out for out in loop.outputs if _is_weight_gradient(loop, out)]
  if not gradients and late.isdisjoint(out.value for out in loop.outputs if out.keep is Keep.EVERY): return {}
  terms = [u.src[0] for u in late if u.op is Ops.REDUCE] + [_term(out.value) for out in gradients]
  if is_too_wide_for_a_team(loop): gradients += [out for out in loop.outputs if out not in gradients and _is_bias_gradient(loop, out)]
  return graph.results(old, finished_after(loop, late.union(*map(_up_to_the_operands, terms)), gradients).results)

class Finished(NamedTuple):
  rest: Loop
  results: tuple[UOp, ...]  # those of the whole loop

def finished_after(loop:Loop, late:set[UOp], sums:Sequence[Output]=()) -> Finished:
  """Computes the `late` values, and adds up the `sums`, for all steps at once. The rest of the loop stores what that takes."""
  steps, outputs = dict(loop.inputs), dict[Output, UOp]()
  def stored(out:Output) -> UOp: return outputs.setdefault(out, stand_in(out.value, loop.device, stored_shape(out, loop.length, loop.interval)))
  def given(u:UOp) -> UOp|None:
    if u in steps or u in late or u.op in GroupOp.Movement: return steps.get(u)
    return steps_first(stored(out:=loop.every(u)), out.axis)
  over_steps = _over_steps(loop, given)
  def result(out:Output) -> UOp:
    if out.keep is Keep.EVERY and out.value in late: return steps_at(over_steps(out.value), out.axis)
    if out not in sums: return stored(out)
    return (term:=over_steps(_term(out.value)))._rop(Ops.ADD, tuple(range(term.ndim - out.value.ndim))).reshape(out.value.shape)
  results = UOp.maketuple(*map(result, loop.outputs))
  rest = replace(loop, outputs=tuple(outputs)).pruned()
  return Finished(rest, results.substitute(dict(zip(outputs.values(), rest.results())), walk=True).src)

def carried(loop:Loop) -> Container[UOp]:
  """The values that the next carry needs."""
  return UOp.sink(*[c.result for c in loop.carry]).toposort(lambda u: u.op is Ops.SINK or u in loop.varying)

def _unneeded_matmuls(loop:Loop) -> set[UOp]:
  """Those with a weight that no carry needs, and the pointwise ops after them."""
  def pays(u:UOp) -> bool: return (size:=_operand_elements(loop, u)) <= MOST_GROWTH * u.max_numel() and _has_room(loop, size)
  needed, found = carried(loop), set[UOp]()
  for u in (u for u in loop.varying if u not in needed):
    if (weight_of(loop, u) is not None and pays(u)) or (u.op in POINTWISE and not found.isdisjoint(u.src)): found.add(u)
  return found

def _term(u:UOp) -> UOp:
  """With one lane, a weight's gradient is a product that no reduce adds up."""
  return u.src[0] if u.op is Ops.REDUCE else u

def _is_weight_gradient(loop:Loop, out:Output) -> bool:
  product = product_of(u) if (u:=out.value).op is Ops.REDUCE else product_behind(u)
  if out.keep is not Keep.SUM or product is None or not all(x in loop.varying for x in product.src): return False
  return _is_large(loop, u.max_numel()) and u.max_numel() >= (size:=_operand_elements(loop, u)) // 2 and _has_room(loop, size)

def _is_bias_gradient(loop:Loop, out:Output) -> bool:
  """It would take a launch at each step."""
  u = out.value
  return out.keep is Keep.SUM and u.op is Ops.REDUCE and u.arg[0] is Ops.ADD and u in loop.varying and _has_room(loop, elements(u.src[0]))

def _up_to_the_operands(term:UOp) -> list[UOp]: return [term] if term.op is Ops.MUL else [term, *_up_to_the_operands(term.src[0])]

# ***** in the loop *****

def _pack(graph:Graph, old:UOp, loop:Loop) -> dict[UOp, UOp]:
  machine = Machine(loop.device)
  reads_panels = not is_too_wide_for_a_team(loop) if machine.is_gpu else CPU_MATMUL and machine.has_vectors
  if not reads_panels: return {}
  def rule(u:UOp, new:UOp) -> UOp: return new if (weight:=weight_of(loop, u)) is None else _with_panels(new, weight, machine)
  return graph.results(old, loop.rewritten(rule).results())

def _lies_along(machine:Machine, x:UOp, axis:int) -> bool:
  at = (k:=Builder(machine)).loops(*x.shape)
  return not any(is_strided(access, at[axis]) for access in loads(k.read(at, x)[0]))

def _with_panels(reduce:UOp, weight:UOp, machine:Machine) -> UOp:
  """The same matmul, on a copy of its weight in which each panel is contiguous. A narrow one is widened here, and not for each block."""
  found, count, width = factors(reduce), reduce.arg[1], WARP if machine.is_gpu else panel_width(machine, reduce.dtype)
  weight, (other,) = found.pop(weight), found.values()
  columns = [d for d in range(count, weight.ndim) if weight.max_shape[d] >= width and other.max_shape[d] == 1]
  if not columns or not all_int(weight.shape) or (machine.is_gpu and _lies_along(machine, weight, columns[-1])): return reduce
  size = weight.shape[axis:=columns[-1]]
  panels = extend(weight, axis, round_up(size, width) - size, front=False).unflatten(axis, (-1, width))
  order = [*[d for d in range(count, panels.ndim) if d != axis + 1], *range(count), axis + 1]
  packed = panels.permute(order).cast(reduce.dtype).contiguous().permute(argsort(order)).flatten(axis, axis + 1)
  term = (other.cast(reduce.dtype) * packed)._broadcast_to(put(reduce.src[0].shape, axis, packed.shape[axis]))
  return cut(term._rop(Ops.ADD, tuple(range(count))), axis - count, 0, size)
