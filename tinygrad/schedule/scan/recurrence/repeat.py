# Runs any step on any device: the step is scheduled once, and its kernels are called for each step. A buffer counts the steps.
from dataclasses import replace
from typing import Callable
from tinygrad.dtype import dtypes
from tinygrad.helpers import dedup
from tinygrad.schedule.scan.builder import Builder, new_buffer
from tinygrad.uop.ops import AxisType, KernelInfo, Ops, UOp, to_max_shape
from tinygrad.uop.recurrence import Keep, Recurrence, steps_first

def repeated(r:Recurrence, dests:list[UOp]) -> UOp:
  """The one call that writes each output to its destination."""
  read = [*[c.initial for c in r.carry], *[x.steps for x in r.inputs], *r.captured]
  args = dedup([x.base for x in dests] + [x.base for x in read if x.device is not None])
  params = {x: UOp.param(slot, x.dtype, (x.max_numel(),), r.device).reshape(x.max_shape).shrink_to(x.shape) for slot,x in enumerate(args)}
  def inside(x:UOp) -> UOp: return x.substitute(params, walk=True)
  r = replace(r.substitute(params), inputs=tuple(x._replace(steps=inside(x.steps)) for x in r.inputs))
  r = replace(r, carry=tuple(c._replace(initial=inside(c.initial)) for c in r.carry))
  return UOp(Ops.LINEAR, src=tuple(_Calls(r).all([inside(x) for x in dests]))).call(*args)

class _Calls:
  def __init__(self, r:Recurrence):
    self.r, self.taken = r, new_buffer(UOp.const(0, dtypes.int64 if to_max_shape((r.length,))[0] > dtypes.int.max else dtypes.int), (), r.device)

  def all(self, dests:list[UOp]) -> list[UOp]:
    r = self.r
    held = {p: new_buffer(p, p.shape, r.device) for p in r.params}
    values = r.substitute(held).values
    new = {y: new_buffer(y, y.shape, r.device) for y in values if y not in held.values()}
    outputs = [(out, dest, new.get(y, y)) for out,dest,y in zip(r.outputs, dests, values)]
    sums = [(dest, y) for out,dest,y in outputs if out.keep is Keep.SUM]
    # a result that is another carry has to be copied before that one moves on
    moved = {y: new_buffer(y, y.shape, r.device) for y in values[len(dests):] if y not in new}

    start = _scheduled([(self.taken, self.taken.const_like(0)), *[(held[c.param], c.initial) for c in r.carry],
                        *[(dest, dest.const_like(0)) for dest,_ in sums]])
    step = [call for x in r.inputs for call in self._copy(held[x.param], x.steps)]
    step += _scheduled([(buffer, y) for y,buffer in (new | moved).items()])
    step += [call for out,dest,y in outputs if out.keep is Keep.EVERY for call in self._copy(steps_first(dest, out.axis), y)]
    step += [call for dest,y in sums for call in self._copy(dest, y, UOp.add)]
    step += [call for c,y in zip(r.carry, values[len(dests):]) for call in self._copy(held[c.param], (new | moved)[y])]
    step += _scheduled([(self.taken, self.taken + 1)])
    end = _scheduled([(dest, y) for out,dest,y in outputs if out.keep is Keep.LAST])
    return start + step * to_max_shape((r.length,))[0] + end

  def _copy(self, dest:UOp, value:UOp, update:Callable[[UOp, UOp], UOp]=lambda old, new: new) -> list[UOp]:
    """The one with an axis more is taken at the current step. Past a Variable length, this does nothing."""
    if 0 in dest.shape or 0 in value.shape: return []
    k, length = Builder(), UOp.const(0) + self.r.length
    taken = k.read((), self.taken)[0].maximum(0).minimum(int(length.vmax) - 1).cast(dtypes.weakint)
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
