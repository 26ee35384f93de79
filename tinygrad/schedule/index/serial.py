# A scatter on a CPU. A task takes its indices in a fixed order, and no two tasks write the same element.
from tinygrad.helpers import ceildiv, round_up
from tinygrad.schedule.index import plan
from tinygrad.schedule.index.tasks import call_kernel, cell, padded_index, share_tasks, stored_on, varying_axes
from tinygrad.schedule.kernel.builder import Builder, Index, new_buffer, written_by
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.statements import Assign, emit
from tinygrad.uop.axis import put
from tinygrad.uop.ops import Ops, UOp, identity_element

def serial_scatter(machine:Machine, node:UOp) -> UOp:
  axis, op, dtype = node.arg.axis, node.arg.op, plan.accumulator(node, machine)
  table, index, src = node.src
  split = plan.split(node, machine, shares_index=all(d <= axis for d in varying_axes(machine, index)))
  shape = put(index.shape, axis, round_up(index.max_shape[axis], split.chunks * split.streams))
  index, src = padded_index(index, shape), src.pad_to(shape)
  if op is Ops.STORE: return _run(machine, stored_on(machine, table), index, src, axis, op, split)

  # a chunk is one more lane
  index, src = (x.unflatten(axis, (split.chunks, -1)) for x in (index, src))
  tables = new_buffer(table.cast(dtype), put(index.shape, axis+1, table.shape[axis]), machine.device)
  return _run(machine, tables, index, src, axis+1, op, split)._reduce(op, axis).cast(node.dtype)

def _run(machine:Machine, out:UOp, index:UOp, src:UOp, axis:int, op:Ops, split:plan.Split) -> UOp:
  def body(k:Builder, index:UOp, src:UOp) -> UOp:
    task = _Share(k, out, axis, split)
    start = [] if op is Ops.STORE else [task.fill(UOp.const(identity_element(op, src.dtype), src.dtype))]
    return emit(k, [*start, task.scatter(index, src, op)], task.launch)
  return written_by(out, call_kernel(machine, "scatter", body, index, src))

class _Share:
  """Owns a part of the table `out`: one lane before the axis, a range of the bins, and a strip of the lanes after it."""
  def __init__(self, k:Builder, out:UOp, axis:int, split:plan.Split):
    self.k, self.out, self.axis, self.split = k, out, axis, split
    outer, (bins, *inner) = out.max_shape[:axis], out.max_shape[axis:]
    self.launch, (*self.before, self.strip, bin_range), self.owned = share_tasks(k, (*outer, split.strips, split.ranges), split.workers)
    self.widths = [n // split.strips for n in inner[:1]] + inner[1:]
    self.bins = ceildiv(bins, split.ranges)
    self.first_bin = bin_range * self.bins

  def _at(self, position:UOp, lanes:Index) -> Index:
    return (*self.before, position, *[self.strip * self.widths[0] + lane for lane in lanes[:1]], *lanes[1:])

  def fill(self, value:UOp) -> Assign:
    each, *lanes = loops = self.k.loops(self.bins, *self.widths)
    dest = cell(self.k, self.out, self._at(each, tuple(lanes)), self.axis, self.first_bin + each, self.owned)
    return Assign(dest, value.cast(self.out.dtype), loops)

  def scatter(self, index:UOp, src:UOp, op:Ops) -> Assign:
    turn, stream = self.k.loops(length:=index.max_shape[self.axis] // self.split.streams, self.split.streams)
    pick = stream * length + turn
    lanes = self.k.loops(*self.widths)
    slot, value = self.k.read(at:=self._at(pick, lanes), index, src)
    if self.split.idles:
      # a load under a mask still fetches its line. so for the row of another task, this one joins the identity to a row that is in the cache
      value, = self.k.read(self._at((is_ours:=self._owns(slot)).where(pick, 0), lanes), src)
      slot, value = is_ours.where(slot, self.first_bin), is_ours.where(value, identity_element(op, src.dtype))
    # as a gate of its own, `owned` would be assumed in the load of the index too, which could then leave its buffer
    slot = self.owned.where(slot, -1)
    dest = cell(self.k, self.out, at, self.axis, slot, self._owns(slot))
    return Assign(dest, value if op is Ops.STORE else dest.alu(op, value.cast(self.out.dtype)), (turn, stream, *lanes))

  def _owns(self, slot:UOp) -> UOp:
    if self.bins == self.out.shape[self.axis]: return UOp.const(True)
    return (slot >= self.first_bin) & (slot < self.first_bin + self.bins)
