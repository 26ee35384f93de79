# A scatter on a CPU. A task takes its indices in a fixed order, and no two tasks write the same element.
from tinygrad.helpers import ceildiv, round_up
from tinygrad.schedule.index import plan as plans
from tinygrad.schedule.index.target import Target, cell, padded_index, share_tasks, varying_axes
from tinygrad.schedule.scan.builder import Builder, Index, new_buffer, written_by
from tinygrad.uop.axis import put
from tinygrad.uop.ops import Ops, UOp, identity_element

def serial_scatter(target:Target, node:UOp) -> UOp:
  axis, op, dtype = node.arg.axis, node.arg.op, plans.accumulator(node, target.renderer)
  table, index, src = node.src
  split = plans.split(node, target.renderer, shares_index=all(d <= axis for d in varying_axes(index)))
  shape = put(index.shape, axis, round_up(index.max_shape[axis], split.chunks * split.streams))
  index, src = padded_index(index, shape), src.pad_to(shape)
  if op is Ops.STORE: return _run(target, target.stored(table), index, src, axis, op, split)

  # a chunk is one more lane
  index, src = (x.unflatten(axis, (split.chunks, -1)) for x in (index, src))
  tables = new_buffer(table.cast(dtype), put(index.shape, axis+1, table.shape[axis]), target.device)
  return _run(target, tables, index, src, axis+1, op, split)._reduce(op, axis).cast(node.dtype)

def _run(target:Target, out:UOp, index:UOp, src:UOp, axis:int, op:Ops, split:plans.Split) -> UOp:
  def body(k:Builder, index:UOp, src:UOp) -> UOp:
    task = _Task(k, out, axis, split)
    ready = () if op is Ops.STORE else (task.fill(UOp.const(identity_element(op, src.dtype), src.dtype)),)
    return task.scatter(index, src, op, ready)
  return written_by(out, target.call("scatter", body, index, src))

class _Task:
  """Owns a part of the table `out`: one lane before the axis, a range of the bins, and a strip of the lanes after it."""
  def __init__(self, k:Builder, out:UOp, axis:int, split:plans.Split):
    self.k, self.out, self.axis, self.split = k, out, axis, split
    outer, (bins, *inner) = out.max_shape[:axis], out.max_shape[axis:]
    (*self.before, self.strip, bin_range), self.owned = share_tasks(k, (*outer, split.strips, split.ranges), split.workers)
    self.widths = [n // split.strips for n in inner[:1]] + inner[1:]
    self.bins = ceildiv(bins, split.ranges)
    self.first_bin = bin_range * self.bins

  def _at(self, position:UOp, lanes:Index) -> Index:
    return (*self.before, position, *[self.strip * self.widths[0] + lane for lane in lanes[:1]], *lanes[1:])

  def fill(self, value:UOp) -> UOp:
    each, *lanes = loops = self.k.loops(self.bins, *self.widths)
    dest = cell(self.k, self.out, self._at(each, tuple(lanes)), self.axis, self.first_bin + each, self.owned)
    return dest.store(value.cast(self.out.dtype)).end(*loops)

  def scatter(self, index:UOp, src:UOp, op:Ops, ready:Index) -> UOp:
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
    dest = cell(self.k, self.out, at, self.axis, slot, self._owns(slot), after=(*ready, turn, stream, *lanes))
    return dest.store(value if op is Ops.STORE else dest.alu(op, value.cast(self.out.dtype))).end(turn, stream, *lanes)

  def _owns(self, slot:UOp) -> UOp:
    if self.bins == self.out.shape[self.axis]: return UOp.const(True)
    return (slot >= self.first_bin) & (slot < self.first_bin + self.bins)
