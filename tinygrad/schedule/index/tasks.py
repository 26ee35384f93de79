# What the kernels of the index ops share: their inputs, their tasks, and a store at an index.
from typing import Callable, NamedTuple
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv, prod
from tinygrad.schedule.kernel.builder import Builder, Index, guarded, stored, written_by
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.statements import Assign, emit
from tinygrad.schedule.kernel.tasks import thread_launch
from tinygrad.uop.axis import put
from tinygrad.uop.index import in_range
from tinygrad.uop.ops import AxisType, Ops, UOp

def stored_on(machine:Machine, x:UOp) -> UOp: return stored(x, machine.device)

def call_kernel(machine:Machine, name:str, body:Callable[..., UOp], *inputs:UOp, serial:bool=True) -> UOp:
  """The kernel `body(builder, *inputs)`. It computes its inputs as it reads them, if it can."""
  k = Builder(machine, fuse=True)
  call = k.call(name, body(k, *inputs), serial)
  fits = machine.can_call(call) and all(x.device is not None for x in call.src[1:])
  if fits and not call.src[0].op_in_backward_slice_with_self(Ops.REDUCE): return call
  k = Builder(machine)
  return k.call(name, body(k, *[stored_on(machine, x) for x in inputs]), serial)

def varying_axes(machine:Machine, x:UOp) -> list[int]:
  at = (k:=Builder(machine, fuse=True)).loops(*x.shape)
  return [d for d,loop in enumerate(at) if loop in k.read(at, x)[0].ranges]

def padded_index(index:UOp, shape:tuple[int, ...]) -> UOp:
  """The padding is out of range."""
  return index if index.shape == shape else index._pad_constant(tuple((0, to - n) for n,to in zip(index.shape, shape)), -1)

class Task(NamedTuple):
  launch: Index
  at: Index
  owned: UOp  # false on a thread that has run out of tasks

def share_tasks(k:Builder, counts:tuple[int, ...], workers:int) -> Task:
  workers = min(workers, prod(counts))
  loops, number, _ = thread_launch(k, ceildiv(prod(counts), workers), workers)
  return Task(loops, tuple(number // prod(counts[d+1:]) % n for d,n in enumerate(counts)), number < prod(counts))

def cell(k:Builder, table:UOp, at:Index, axis:int, index:UOp, only_if:UOp|bool=True) -> UOp:
  """The element of a stored `table` in the lane of `at`. It is neither read nor written if `index` is out of range."""
  bins = table.max_shape[axis]
  # the bounds keep the address in 32 bits
  address, = k.read(put(at, axis, index.maximum(0).minimum(bins - 1).cast(dtypes.weakint)), table)
  return guarded(address, in_range(index, bins) & only_if)

def place(machine:Machine, table:UOp, index:UOp, src:UOp, axis:int) -> UOp:
  """Overwrites a stored `table`. No index occurs twice in a lane, so all elements move at once."""
  def body(k:Builder, index:UOp, src:UOp) -> UOp:
    at = k.loops(*index.shape, kind=AxisType.WEAK)
    slot, value = k.read(at, index, src)
    return emit(k, [Assign(cell(k, table, at, axis, slot), value, at)])
  return written_by(table, call_kernel(machine, "place", body, index, src, serial=False))
