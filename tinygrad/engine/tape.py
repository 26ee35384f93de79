# Plays the CPU kernels of a LINEAR from a tape, where Python would take longer to launch many of them than they take to run.
from __future__ import annotations
import itertools, weakref
from typing import Any, Iterator, Sequence
from tinygrad.device import Buffer, Device
from tinygrad.engine.realize import ExecContext, estimate_uop, get_call_arg_uops, get_runtime, resolve_params
from tinygrad.engine.repeat import calls_in_order, marker_of, outermost
from tinygrad.helpers import JIT, PROFILE, GlobalCounters, dedup, flatten
from tinygrad.runtime.ops_cpu import MAX_ARGS
from tinygrad.runtime.support.player import NO_CORE, Entry, new_tape, play
from tinygrad.runtime.support.threads import aliased
from tinygrad.uop.ops import GroupOp, Ops, UOp, sym_infer, to_max_shape

ENTRY_WORK = 2**10  # ops, that take as long as a call

_parts: weakref.WeakKeyDictionary[UOp, list[_Recording|list[UOp]]] = weakref.WeakKeyDictionary()

def left_to_python(linear:UOp, ctx:ExecContext) -> Iterator[UOp]:
  """Yields the calls that no tape takes, and plays those in between. Profiles and JIT=2 get all."""
  def in_order(calls:Sequence[UOp]) -> Iterator[UOp]: return calls_in_order(calls, lambda call: resolve_params(call, ctx.input_uops))
  if ctx.wait or PROFILE or JIT > 1 or not (ctx.jit or any(map(marker_of, linear.src))):
    yield from in_order(linear.src)
    return
  # they are out of the cache meanwhile, so neither another thread nor the call after an interrupt finds a tape half played
  parts = _parts.pop(linear, None) or _parts_of(linear)
  for part in parts:
    if isinstance(part, _Recording): part.run(ctx)
    else: yield from in_order(part)
  _parts[linear] = parts

def _parts_of(linear:UOp) -> list[_Recording|list[UOp]]:
  runs = itertools.groupby(outermost(linear.src), key=lambda calls: all(map(_fits_a_tape, calls)))
  return [_Recording(flatten(run)) if fits else flatten(run) for fits,run in runs]

def _fits_a_tape(call:UOp) -> bool:
  if any(_base(x).op not in GroupOp.Defines for x in get_call_arg_uops(call)): return False  # a part of a sharded buffer
  devices = {x.device for x in get_call_arg_uops(call)}
  if not all(isinstance(d, str) and d.split(":")[0] == "CPU" and Device[d].renderer.target.renderer != "LVP" for d in devices): return False
  return marker_of(call) is not None or (call.src[0].op is Ops.PROGRAM and len(call.src[0].arg.globals + call.src[0].arg.vars) <= MAX_ARGS)

def _base(x:UOp) -> UOp:
  """The memory planner's buffers are bitcasts of parts of a large one."""
  return _base(x.base.src[0]) if x.base.op is Ops.BITCAST else x.base

def _address(buffer:Any) -> int: return buffer.ensure_allocated()._buf.va_addr

class _Call:
  """A kernel or the end of a repeat, and its entry."""
  def __init__(self, node:UOp, entry:Entry):
    self.node, self.entry, self.info, args = node, entry, node.src[0].arg, get_call_arg_uops(node)
    self.runtime = None if marker_of(node) else get_runtime(str(args[0].device), node.src[0])  # it owns the machine code
    self.places = self.info.globals if self.runtime else [0] if marker_of(node) == "again if" else []  # of the arguments in use
    self.bases = [_base(args[i]) for i in self.places]

  @property
  def varies(self) -> bool:
    has_variables = self.runtime is not None and len(self.info.vars) > len(self.info.runtimevars)
    return has_variables or any(x.op is Ops.PARAM for x in self.bases)

  def bind(self, ctx:ExecContext) -> None:
    args: list[Any] = resolve_params(self.node, ctx.input_uops)
    entry, buffers = self.entry, [args[i].buffer.ensure_allocated()._buf for i in self.places]
    if self.runtime is None:
      entry.goes_on = buffers[0].va_addr if buffers else 0
      return
    values = [*[b.va_addr for b in buffers], *[value or 0 for value in self.info.vals(ctx.var_vals)]]
    entry.args[:len(values)] = values
    entry.kernel, entry.launches = self.runtime.addr, self.info.launch_dims(ctx.var_vals)[0][0]
    entry.core = NO_CORE if self.runtime.core is None else self.runtime.core
    entry.is_shared = entry.launches > 1 and self.runtime.outs is not None and not aliased(buffers, self.runtime.outs)

class _Recording:
  def __init__(self, nodes:list[UOp]):
    self.entries = (Entry * sum(marker_of(node) != "repeat" for node in nodes))()
    self.calls, self.tape = _calls(nodes, self.entries), new_tape(self.entries)
    self.kernels = [(c.entry, estimate_uop(c.node)) for c in self.calls if c.runtime]
    for entry,estimates in self.kernels: entry.work = ENTRY_WORK + int(to_max_shape((estimates.ops,))[0])
    self.varying, bases = [c for c in self.calls if c.varies], dedup(x for c in self.calls for x in c.bases)
    self.slots = [x.arg.slot for x in bases if x.op is Ops.PARAM]
    self.buffers = dedup(b.base for x in bases if x.op is Ops.BUFFER and isinstance(b:=x.buffer, Buffer))
    self.addresses: list[int]|None = None  # of those buffers, when the entries were written. free_intermediates changes them
    self.inputs: tuple|None = None         # and the addresses of the inputs, and the Variables

  def run(self, ctx:ExecContext) -> None:
    addresses, inputs = list(map(_address, self.buffers)), ([_address(ctx.input_uops[i].buffer) for i in self.slots], dict(ctx.var_vals))
    for c in self.calls if addresses != self.addresses else self.varying if inputs != self.inputs else (): c.bind(ctx)
    self.addresses, self.inputs = addresses, inputs
    play(self.tape)
    for entry,estimates in self.kernels:
      runs, entry.runs = entry.runs if ctx.update_stats else 0, 0
      GlobalCounters.kernel_count += runs
      GlobalCounters.global_ops += runs * sym_infer(estimates.ops, ctx.var_vals)
      GlobalCounters.global_mem += runs * sym_infer(estimates.mem, ctx.var_vals)

def _calls(nodes:list[UOp], entries:Any) -> list[_Call]:
  """The marker that starts a repeat needs no entry."""
  calls: list[_Call] = []
  starts: list[tuple[int, int]] = []
  for node in nodes:
    if marker_of(node) == "repeat":
      starts.append((len(calls), node.src[0].src[0].val))
      continue
    calls.append(call:=_Call(node, entries[len(calls)]))
    if marker_of(node): call.entry.start, call.entry.rounds = starts.pop()
  return calls
