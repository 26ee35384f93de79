# Runs any step on any device: the step is scheduled once, and its kernels are called for each step. A buffer counts the steps.
from dataclasses import replace
from typing import Callable
from tinygrad.dtype import dtypes
from tinygrad.helpers import dedup
from tinygrad.schedule.scan.builder import Builder, new_buffer
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, UOp, to_max_shape
from tinygrad.uop.recurrence import Keep, Output, Recurrence, steps_first

def repeated(r:Recurrence, dests:list[UOp]) -> UOp:
  """The one call that writes each output to its destination."""
  read = [*[c.initial for c in r.carry], *[x.steps for x in r.inputs], *r.captured]
  args = dedup([x.base for x in dests] + [x.base for x in read if x.device is not None])
  params = {x: UOp.param(slot, x.dtype, (x.max_numel(),), r.device).reshape(x.max_shape).shrink_to(x.shape) for slot,x in enumerate(args)}
  def inside(x:UOp) -> UOp: return x.substitute(params, walk=True)
  r = replace(r.substitute(params), inputs=tuple(x._replace(steps=inside(x.steps)) for x in r.inputs))
  r = replace(r, carry=tuple(c._replace(initial=inside(c.initial)) for c in r.carry))
  return UOp(Ops.LINEAR, src=tuple(_Calls(r, [inside(x) for x in dests]).all())).call(*args)

class _Calls:
  def __init__(self, r:Recurrence, dests:list[UOp]):
    self.r, self.longest = r, to_max_shape((r.length,))[0]
    self.taken = self._buffer(UOp.const(0, dtypes.int64 if self.longest > dtypes.int.max else dtypes.int))
    self.held = {p: self._buffer(p) for p in r.params}
    on_buffers = r.substitute(self.held)
    self.carry, self.outputs = on_buffers.carry, list(zip(on_buffers.outputs, dests))

  def _buffer(self, like:UOp) -> UOp: return new_buffer(like, like.shape, self.r.device)

  def _kept(self, keep:Keep) -> list[tuple[Output, UOp]]: return [(out, dest) for out,dest in self.outputs if out.keep is keep]

  def all(self) -> list[UOp]:
    zeros = [(x, x.const_like(0)) for x in (self.taken, *[dest for _,dest in self._kept(Keep.SUM)])]
    start = _scheduled(zeros + [(self.held[c.param], c.initial) for c in self.carry])
    end = _scheduled([(dest, out.value) for out,dest in self._kept(Keep.LAST)])
    return start + self._step() * self.longest + end

  def _step(self) -> list[UOp]:
    # every result gets a buffer, as it may be a carry that is about to move on
    computed = [out.value for out,_ in self.outputs if out.value not in self.held.values()] + [c.result for c in self.carry]
    new = {y: self._buffer(y) for y in computed}
    calls = [call for x in self.r.inputs for call in self._copy(self.held[x.param], x.steps)]
    calls += _scheduled([(buffer, y) for y,buffer in new.items()])
    for out,dest in self._kept(Keep.EVERY): calls += self._copy(steps_first(dest, out.axis), new.get(out.value, out.value))
    for out,dest in self._kept(Keep.SUM): calls += self._copy(dest, new.get(out.value, out.value), UOp.add)
    for c in self.carry: calls += self._copy(self.held[c.param], new[c.result])
    return calls + _scheduled([(self.taken, self.taken + 1)])

  def _copy(self, dest:UOp, value:UOp, update:Callable[[UOp, UOp], UOp]=lambda old, new: new) -> list[UOp]:
    """The one with an axis more is taken at the current step. Past a Variable length, this does nothing."""
    if 0 in dest.shape or 0 in value.shape: return []
    k, length = Builder(), UOp.const(0) + self.r.length
    # the bounds keep the index in 32 bits, and the position of an idle step within the tensor
    taken = k.read((), self.taken)[0].maximum(0).minimum(self.longest - 1).cast(dtypes.weakint)
    position = (length - 1 - taken if self.r.reverse else taken).minimum(length - 1).maximum(0)
    index = k.loops(*min(dest.shape, value.shape, key=len), kind=AxisType.WEAK)
    target, new = (k.read((position,) * (x.ndim - len(index)) + index, x)[0] for x in (dest, value))
    store = target.src[0].index(target.src[1].valid(taken < length) if isinstance(self.r.length, UOp) else target.src[1]).store(update(target, new))
    call = k.call("scan_step", store)
    # this kernel has no serial loop, so it is optimized like any other
    return [call.src[0].replace(arg=KernelInfo(aligned=False), tag=None).call(*[x.buf_uop for x in call.src[1:]])]

def _scheduled(assigns:list[tuple[UOp, UOp]]) -> list[UOp]:
  from tinygrad.schedule import create_schedule
  from tinygrad.schedule.rangeify import get_kernel_graph
  sink = UOp.sink(*[dest.after(dest.store(value)) for dest,value in assigns if 0 not in dest.shape])
  return list(create_schedule(get_kernel_graph(sink)).src) if sink.src else []
