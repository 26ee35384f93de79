# A readout is a reduce of a pointwise scan's results, or their last step. A scan that has no other use becomes a LOOP whose outputs are
# its readouts, so its states are never stored. Whatever is not rewritten stays in the graph, and so does any scan that it needs.
import functools
from dataclasses import replace
from typing import NamedTuple, Sequence
from tinygrad.helpers import dedup, flatten, partition, prod, unwrap
from tinygrad.schedule.fuse.graph import Graph, find
from tinygrad.schedule.kernel.builder import reduced
from tinygrad.schedule.kernel.machine import INT_DIVISIONS
from tinygrad.schedule.loop.plan import checkpoint_interval
from tinygrad.schedule.readout import plan
from tinygrad.schedule.readout.values import Layout, StepValues, from_scan_axes, own_layout, regrouped
from tinygrad.uop.axis import head, put
from tinygrad.uop.lanes import same_size
from tinygrad.uop.loop import SUM_INTERVAL, Carry, Keep, Loop, Output, Role
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat, _broadcast_shape, graph_rewrite, resolve, sint
from tinygrad.uop.scan import is_const, scans_read, stand_in

def fuse_readouts(sink:UOp) -> UOp:
  if not any(plan.reads_out(scan, is_compared=False) for scan in find(sink, {Ops.SCAN})): return sink
  graph = Graph(unsliced:=graph_rewrite(sink, pm_unslice, name="unslice heads"))
  found, replaced = _find_consumers(graph), dict[UOp, UOp]()
  levels = _levels(graph, {r.node for consumers in found.values() for r in consumers.readouts})
  replayed = {consumers.replayed_by: consumers for consumers in found.values()}
  for scan,consumers in found.items():
    if consumers.replayed_by is not None: continue
    pair = _Rewrite(graph, levels, consumers, replayed[scan]).replacements() if scan in replayed else None
    replaced |= pair or _Rewrite(graph, levels, consumers).replacements() or {}
  return unsliced.substitute(replaced) if replaced else sink

# ***** from a scan to its readouts *****

class Readout(NamedTuple):
  node: UOp       # a REDUCE, or a SHRINK to the last step
  layout: Layout  # of its src

  @property
  def reduced(self) -> tuple[int, ...]: return tuple(sorted(flatten(self.layout[:self.node.arg[1]])))

class Consumers(NamedTuple):
  scan: UOp
  nodes: set[UOp]  # the results, and the views and elementwise ops after them
  readouts: list[Readout]
  replayed_by: UOp|None  # a scan the other way that reads the states too, as a gradient does

  @property
  def reduced_cells(self) -> int:
    """Of one step, that its first reduce joins."""
    shape = put(self.scan.src[0].max_shape, self.scan.arg.axis, 1)
    return next((prod(shape[d] for d in r.reduced) for r in self.readouts if r.node.op is Ops.REDUCE), 1)

def _find_consumers(graph:Graph) -> dict[UOp, Consumers]:
  """From the last scan to the first, so what is made of a gradient and of the states belongs to the gradient."""
  found: dict[UOp, Consumers] = {}
  owner: dict[UOp, UOp] = {}
  for scan in reversed(graph.users):
    if scan.op is not Ops.SCAN or not plan.reads_out(scan, graph.is_compared(scan)): continue
    if (consumers:=_consumers(graph, scan, owner)) is None: continue
    if consumers.replayed_by is not None and not _can_replay(found, consumers): continue
    found[scan] = consumers
    owner |= dict.fromkeys([scan, *consumers.nodes, *[r.node for r in consumers.readouts]], scan)
  return found

def _consumers(graph:Graph, scan:UOp, owner:dict[UOp, UOp]) -> Consumers|None:
  layouts: dict[UOp, Layout|None] = dict.fromkeys(graph.users[scan], own_layout(scan.src[0].shape))
  readouts, others = list[Readout](), set[UOp]()
  for u in graph.after(list(layouts), goes_on=layouts.__contains__):
    src, layout = next(((s, layouts[s]) for s in u.src if layouts.get(s) is not None), (u, None))
    if u in owner: others.add(owner[u])
    elif layout is not None and _is_readout(scan, u, layout): readouts.append(Readout(u, layout))
    elif u.op in GroupOp.Elementwise|GroupOp.Movement: layouts[u] = None if layout is None else _layout_after(u, src, layout, scan)
    else: return None
  return Consumers(scan, set(layouts), readouts, next(iter(others), None)) if len(others) <= 1 else None

def _layout_after(u:UOp, src:UOp, layout:Layout, scan:UOp) -> Layout|None:
  """None unless each element of `src` ends up in one place."""
  if u.op in (Ops.PAD, Ops.SHRINK, Ops.FLIP) or resolve(u.numel() != src.numel()): return None
  return tuple(layout[d] for d in u.marg) if u.op is Ops.PERMUTE else regrouped(layout, u.shape, scan.src[0].shape)

def _is_readout(scan:UOp, u:UOp, layout:Layout) -> bool:
  if u.op is not Ops.SHRINK or (scan.arg.axis,) not in layout: return u.op is Ops.REDUCE
  start, size = u.marg[layout.index((scan.arg.axis,))]
  return same_size(size, 1) and same_size(start, 0 if scan.arg.reverse else scan.src[0].shape[scan.arg.axis] - 1)

def _can_replay(found:dict[UOp, Consumers], forward:Consumers) -> bool:
  scan, other = forward.scan, unwrap(forward.replayed_by)
  if found[other].replayed_by is not None or any(consumers.replayed_by is other for consumers in found.values()): return False
  # the gradient of a maximum looks for the state that equals it, which takes one more run
  if any(r.node.op is Ops.REDUCE and r.node.arg[0] is Ops.MAX for r in forward.readouts): return False
  return (other.arg.axis, other.arg.reverse, other.src[0].shape) == (scan.arg.axis, not scan.arg.reverse, scan.src[0].shape)

def _levels(graph:Graph, readouts:set[UOp]) -> dict[UOp, int]:
  """The most readouts on a path to each node. Those of one level do not wait for each other, so they can share a kernel."""
  levels: dict[UOp, int] = {}
  for u in graph.users: levels[u] = max((levels.get(s, 0) for s in u.src), default=0) + (u in readouts)
  return levels

# ***** from readouts to loops *****

class _Run(NamedTuple):
  loop: Loop
  readouts: list[Readout]  # its first outputs

class _Rewrite:
  """Of one scan, and of the scan that it replays."""
  def __init__(self, graph:Graph, levels:dict[UOp, int], own:Consumers, replayed:Consumers|None=None):
    self.levels, self.own, self.replayed = levels, own, replayed
    self.both = [own] if replayed is None else [replayed, own]
    # a chunk regroups steps, which a comparison could show. and the totals of chunks have no states to read
    may_chunk = not any(graph.is_compared(c.scan) for c in self.both) and (replayed is None or replayed.nodes.isdisjoint(own.scan.src))
    self.values = StepValues(own.scan, plan.gpu_chunk(own.scan, len(self.both), self.both[0].reduced_cells) if may_chunk else 0)
    for c in self.both: self.values.add_states(c.scan, graph.carried(c.scan))

  def replacements(self) -> dict[UOp, UOp]|None:
    runs = self._runs(self.own.scan, self.own.readouts) if self.replayed is None else self._runs_of_both(self.replayed)
    states = set[UOp]().union(*[c.nodes for c in self.both])
    if any(_needs_stored(run.loop, states) or not plan.is_worth_running(run.loop) for run in runs): return None
    return {r.node: self._value(r, y) for run in runs for r,y in zip(run.readouts, run.loop.results())}

  def _runs(self, scan:UOp, readouts:list[Readout]) -> list[_Run]:
    """One for each level, or more if they would take too many buffers."""
    return [run for level in sorted({self.levels[r.node] for r in readouts})
            for run in self._fitting(scan, [r for r in readouts if self.levels[r.node] == level])]

  def _fitting(self, scan:UOp, readouts:list[Readout]) -> list[_Run]:
    if plan.fits_arguments((run:=self._run(scan, readouts)).loop) or len(readouts) <= 1: return [run]
    return self._fitting(scan, readouts[:len(readouts)//2]) + self._fitting(scan, readouts[len(readouts)//2:])

  def _runs_of_both(self, replayed:Consumers) -> list[_Run]:
    """The first run of the replayed scan saves the checkpoints. Its reduces that come later go to the runs that replay it."""
    first_backward, first_forward = (min((self.levels[r.node] for r in c.readouts), default=0) for c in (self.own, replayed))
    def is_late(r:Readout) -> bool: return r.node.op is Ops.REDUCE and first_forward < first_backward <= self.levels[r.node]
    late, early = partition(replayed.readouts, is_late)
    forward, backward = self._runs(replayed.scan, early), self._runs(self.own.scan, self.own.readouts + late)
    if not (params:=dedup(c.param for run in backward for c in run.loop.replayed)): return forward + backward

    interval = checkpoint_interval(next(run.loop for run in backward if run.loop.replayed))
    saving = self._run(replayed.scan, forward.pop(0).readouts if forward and first_forward <= first_backward else [], params, interval)
    checkpoints = dict(zip(params, saving.loop.results()[len(saving.readouts):]))
    def replaying(loop:Loop) -> Loop:
      carry = tuple(c._replace(initial=checkpoints[c.param]) if c.role is Role.REPLAYED else c for c in loop.carry)
      return replace(loop, carry=carry, interval=interval)
    return [saving, *forward, *[run._replace(loop=replaying(run.loop)) for run in backward]]

  def _run(self, scan:UOp, readouts:list[Readout], saved:Sequence[UOp]=(), interval:int=0) -> _Run:
    states = [c if result.src[0] is scan else c._replace(role=Role.REPLAYED) for result,c in self.values.states.items()]
    carries = {r: self._carry(r, states) for r in readouts if r.node.op is Ops.SHRINK or self.values.axis in r.reduced}
    outputs = [Output(Keep.LAST, carries[r].param) if r in carries else self._at_each_step(r) for r in readouts]
    outputs += [Output(Keep.CHECKPOINT, param) for param in saved]
    loop = self.values.retimed(self.values.loop(dedup([*states, *carries.values()]), outputs, scan.arg.reverse, interval))
    needs_stretches = not interval and any(c.role is Role.COMPENSATED for c in loop.carry)
    return _Run(replace(loop, interval=SUM_INTERVAL) if needs_stretches else loop, readouts)

  def _at_each_step(self, r:Readout) -> Output:
    shape = self.values.step_shape
    value = self.values.of(r.node.src[0], r.layout, 0)._broadcast_to(shape)._rop(r.node.arg[0], r.reduced)
    return Output(Keep.EVERY, value.reshape(_keepdim(shape, r.reduced)), self.values.axis + 1)

  def _carry(self, r:Readout, states:list[Carry]) -> Carry:
    """For a reduce over the steps, which each lane takes by itself, or for a last step."""
    values, term = self.values, self.values.of(r.node.src[0], r.layout, 0)
    param = stand_in(term, values.device, _broadcast_shape(term.shape, put((1,) * len(values.shape), values.axis, values.chunks)))
    if r.node.op is Ops.REDUCE: return values.total(param, term, r.node.arg[0])
    last = values.unless_idle(term, param)
    own = Carry(param, UOp.const(0, param.dtype).expand(param.shape), last.cast(param.dtype).expand(param.shape))
    return next((c for c in states if c.result is last and c.role is not Role.REPLAYED), own)

  def _value(self, r:Readout, output:UOp) -> UOp:
    """What takes the place of the readout."""
    values, node = self.values, r.node
    if node.op is Ops.SHRINK:
      d = r.layout.index((values.axis,))
      last_chunk = head(output._broadcast_to(values.step_shape), values.axis, reverse=not same_size(node.marg[d][0], 0)).cast(node.dtype)
      return from_scan_axes(last_chunk, r.layout, put(node.src[0].shape, d, 1))._mop(Ops.SHRINK, put(node.marg, d, (0, 1)))
    if values.axis not in r.reduced: result = values.stacked(output)
    else: result = reduced(node.arg[0], output._broadcast_to(values.step_shape), r.reduced).reshape(_keepdim(values.shape, r.reduced))
    return from_scan_axes(result, r.layout[node.arg[1]:], node.shape)

def _keepdim(shape:tuple[sint, ...], axes:tuple[int, ...]) -> tuple[sint, ...]: return tuple(1 if d in axes else n for d,n in enumerate(shape))

def _needs_stored(loop:Loop, states:set[UOp]) -> bool:
  """Whether it reads a step of the states that it does not hold. Of a sum, it holds only the current one."""
  sums = {c.param: c.result for c in loop.carry if c.role is Role.COMPENSATED}
  reads_earlier_sum = any(u is not sums[s] for u in loop.varying for s in u.src if s in sums) or any(c.result in sums for c in loop.carry)
  return reads_earlier_sum or not states.isdisjoint(x.base for x in loop.sources)

# ***** the gradient of `initial` *****
# it takes one step out of a tensor, works on it, and pads it back. that would make the tensor wait for its own last step.
# the same values come from working on every step, and keeping one

def _unslice(pad:UOp) -> UOp|None:
  places = tuple((start, size) for (start,_),size in zip(pad.marg, pad.src[0].shape))
  if any(resolve(size != 1) and resolve(size != whole) for size,whole in zip(pad.src[0].shape, pad.shape)): return None

  @functools.cache
  def whole(u:UOp) -> UOp:
    if u.op is Ops.SHRINK and u.marg == places and u.src[0].shape == pad.shape and scans_read(u): return u.src[0]
    if u.op not in GroupOp.Elementwise or u.shape != pad.src[0].shape: return u
    # the other steps may divide by zero, and this may end up in an ordinary kernel, which has no guard
    if u.op in INT_DIVISIONS and not is_const(u.src[1]): return u
    return u.replace(src=tuple(map(whole, u.src)))
  if (value:=whole(pad.src[0])) is pad.src[0]: return None
  return pad.replace(dtype=None, src=(UOp.const(True).expand(pad.src[0].shape), *pad.src[1:])).where(value, UOp.const(0, pad.dtype))

pm_unslice = PatternMatcher([(UPat(Ops.PAD, name="pad"), _unslice)])
