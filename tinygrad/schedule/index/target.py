# What the kernels of the index ops share: their device, their tasks, and a store at an index.
from typing import Callable, NamedTuple
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv, prod
from tinygrad.renderer import Renderer
from tinygrad.schedule.scan.arguments import stored
from tinygrad.schedule.scan.builder import Builder, Index, written_by
from tinygrad.schedule.scan.plan import fits_arguments, renderer
from tinygrad.schedule.scan.tiles import thread_launch
from tinygrad.uop.axis import put
from tinygrad.uop.index import in_range
from tinygrad.uop.ops import AxisType, Ops, UOp

class Target(NamedTuple):
  device: str|tuple[str, ...]
  max_bufs: dict[str, int]

  @property
  def renderer(self) -> Renderer: return renderer(self.device)

  def stored(self, x:UOp) -> UOp: return stored(x, self.device)

  def call(self, name:str, body:Callable[..., UOp], *inputs:UOp) -> UOp:
    """The kernel `body(builder, *inputs)`. It computes its inputs as it reads them, if it can."""
    k = Builder(fuse=True)
    call = k.call(name, body(k, *inputs))
    fits = fits_arguments(call, self.device, self.max_bufs) and all(x.device is not None for x in call.src[1:])
    if fits and not call.src[0].op_in_backward_slice_with_self(Ops.REDUCE): return call
    k = Builder()
    return k.call(name, body(k, *map(self.stored, inputs)))

def varying_axes(x:UOp) -> list[int]:
  at = (k:=Builder(fuse=True)).loops(*x.shape)
  return [d for d,loop in enumerate(at) if loop in k.read(at, x)[0].ranges]

def padded_index(index:UOp, shape:tuple[int, ...]) -> UOp:
  """The padding is out of range."""
  return index if index.shape == shape else index._pad_constant(tuple((0, to - n) for n,to in zip(index.shape, shape)), -1)

class Task(NamedTuple):
  at: Index
  owned: UOp  # false on a thread that has run out of tasks

def share_tasks(k:Builder, counts:tuple[int, ...], workers:int) -> Task:
  workers = min(workers, prod(counts))
  number = thread_launch(k, ceildiv(prod(counts), workers), workers).task
  return Task(tuple(number // prod(counts[d+1:]) % n for d,n in enumerate(counts)), number < prod(counts))

def cell(k:Builder, table:UOp, at:Index, axis:int, index:UOp, only_if:UOp|bool=True, after:Index=()) -> UOp:
  """The element of a stored `table` in the lane of `at`. It is neither read nor written if `index` is out of range."""
  bins = table.max_shape[axis]
  # the bounds keep the address in 32 bits
  buffer, address = k.read(put(at, axis, index.maximum(0).minimum(bins - 1).cast(dtypes.weakint)), table)[0].src
  return buffer.after(*after).index(address.valid(in_range(index, bins) & only_if))

def place(target:Target, table:UOp, index:UOp, src:UOp, axis:int) -> UOp:
  """Overwrites a stored `table`. No index occurs twice in a lane, so all elements move at once."""
  def body(k:Builder, index:UOp, src:UOp) -> UOp:
    at = k.loops(*index.shape, kind=AxisType.WEAK)
    slot, value = k.read(at, index, src)
    return cell(k, table, at, axis, slot).store(value)
  call = target.call("place", body, index, src)
  # this kernel has no serial loop, so it is optimized like any other
  return written_by(table, call.replace(src=(call.src[0].replace(tag=None), *call.src[1:])))
