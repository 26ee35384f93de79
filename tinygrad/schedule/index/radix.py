# A stable sort, a digit at a time from the lowest. Each pass moves the keys down by a digit, so the passes share their kernels.
from functools import partial
from typing import Callable
from tinygrad.dtype import AddrSpace, dtypes
from tinygrad.helpers import ceildiv, prod, round_up
from tinygrad.schedule.index import plan
from tinygrad.schedule.index.serial import serial_scatter
from tinygrad.schedule.index.tasks import call_kernel, cell, share_tasks, stored_on
from tinygrad.schedule.kernel.builder import Builder, guarded, new_buffer, written_by
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.statements import Alone, Assign, For, Statement, emit
from tinygrad.schedule.kernel.tasks import Workers, spread_tiles
from tinygrad.schedule.kernel.team import Team
from tinygrad.uop.index import accumulate, positions
from tinygrad.uop.ops import AxisType, Ops, UOp

def radix_argsort(machine:Machine, keys:UOp, axis:int, bits:int) -> UOp: return _sorted(machine, keys, axis, bits, None)[0]

def radix_sort(machine:Machine, keys:UOp, axis:int, bits:int, values:UOp) -> list[UOp]:
  """The values and the keys. Those need a digit of spare bits to come round whole."""
  return _sorted(machine, keys, axis, bits, values)

def _sorted(machine:Machine, keys:UOp, axis:int, bits:int, values:UOp|None) -> list[UOp]:
  rows = keys.transpose(axis, -1)
  lanes, length = prod(rows.max_shape[:-1]), rows.max_shape[-1]
  radix = plan.radix(lanes, length, bits, machine)
  chunked = (lanes, radix.chunks, round_up(ceildiv(length, radix.chunks), radix.workers if machine.has_grid else 1))
  padded = (*rows.max_shape[:-1], prod(chunked[1:]))
  # the padding has the largest key and comes last, so it stays there
  keys = ((rows ^ (largest:=2**bits - 1)).pad_to(padded) ^ largest).reshape(chunked)
  if not machine.has_grid or axis != rows.ndim - 1: keys = stored_on(machine, keys)
  payload = positions(padded, len(padded) - 1).expand(padded) if values is None else values.transpose(axis, -1).pad_to(padded)
  payload = payload.reshape(chunked)

  sort_by_digit = _ranked_pass if machine.has_grid else _counted_pass
  for _ in range(radix.passes - 1):
    payload, keys = sort_by_digit(machine, radix, keys, payload, keys >> radix.digit_bits if values is None else _rotated(keys, radix))
  results = sort_by_digit(machine, radix, keys, payload, *([] if values is None else [_rotated(keys, radix)]))
  return [x.reshape(padded).shrink_to(rows.shape).transpose(axis, -1) for x in results]

def _rotated(keys:UOp, radix:plan.Radix) -> UOp:
  return (keys >> radix.digit_bits) | ((keys & (2**radix.digit_bits - 1)) << (radix.digit_bits * (radix.passes - 1)))

# ***** one pass, which moves `payloads` by the lowest digit of `keys`. all have the shape (lanes, chunks, keys of a chunk) *****
# a chunk's keys with one digit start after all lower digits, and after the same digit in earlier chunks

def _digits(keys:UOp, radix:plan.Radix) -> UOp: return (keys & (2**radix.digit_bits - 1)).cast(dtypes.int32)

def _histogram(digits:UOp, radix:plan.Radix) -> UOp:
  return accumulate(Ops.ADD, (*digits.shape[:2], 2**radix.digit_bits), digits, digits.const_like(1), 2)

def _counted_pass(machine:Machine, radix:plan.Radix, keys:UOp, *payloads:UOp) -> list[UOp]:
  """A thread walks a chunk, with a counter for each digit."""
  lanes, chunks, length = keys.max_shape
  outs = [new_buffer(x, (lanes, chunks * length), machine.device) for x in payloads]

  def body(k:Builder, counts:UOp, digits:UOp, *payloads:UOp) -> UOp:
    # a thread that has run out of tasks repeats one, and writes the same values
    launch, (lane, chunk), _ = share_tasks(k, (lanes, chunks), radix.workers)
    counters, slot = k.scratch((2**radix.digit_bits,), dtypes.int32), k.scratch((1,), dtypes.int32).index(0)
    i, = k.loops(length)
    digit, *values = k.read((lane, chunk, i), digits, *payloads)
    counter = counters.index(digit.cast(dtypes.weakint))
    moves = [Assign(cell(k, out, (lane, i), 1, slot), value) for out,value in zip(outs, values)]
    walk = For((i,), [Assign(slot, counter), Assign(counter, slot + 1), *moves])
    return emit(k, [*_start_counters(k, counters, counts, lane, chunk), walk], launch)

  digits = _digits(keys, radix)
  call = call_kernel(machine, "radix", body, serial_scatter(machine, _histogram(digits, radix)), digits, *payloads)
  return [written_by(out, call).reshape(keys.shape) for out in outs]

def _start_counters(k:Builder, counters:UOp, counts:UOp, lane:UOp, own_chunk:UOp) -> list[Statement]:
  total = k.scratch((1,), dtypes.int32).index(0)
  digit, chunk = loops = k.loops(counts.shape[2], counts.shape[1])
  note = Assign(counters.index(digit), (chunk > own_chunk).where(counters.index(digit), total))
  return [Assign(total, total.const_like(0)), For(loops, [note, Assign(total, total + k.read((lane, chunk, digit), counts)[0])])]

# ***** on a GPU, a workgroup takes a chunk. each item counts a run of its keys, in counters of its own *****

def _ranked_pass(machine:Machine, radix:plan.Radix, keys:UOp, *payloads:UOp) -> list[UOp]:
  lanes, chunks, length = keys.max_shape
  counts = new_buffer(digits:=_digits(keys, radix), (lanes, 2**radix.digit_bits, chunks), machine.device)
  outs = [new_buffer(x, (lanes, chunks * length), machine.device) for x in payloads]

  def count(k:Builder, digits:UOp) -> UOp:
    chunk = _Chunk(k, radix, digits)
    return chunk.emit([*chunk.counted(), chunk.totalled(counts)])

  def move(k:Builder, starts:UOp, digits:UOp, *payloads:UOp) -> UOp:
    chunk = _Chunk(k, radix, digits)
    def store(out:UOp, payload:UOp, i:UOp) -> Assign:
      return Assign(cell(k, out, (chunk.lane, i), 1, chunk.slot(i)), k.read((chunk.lane, chunk.number, i), payload)[0])
    return chunk.emit([*chunk.counted(), *chunk.placed(starts), *[chunk.for_each(length, partial(store, *pair)) for pair in zip(outs, payloads)]])

  counted = written_by(counts, call_kernel(machine, "radix_counts", count, digits)).flatten(1)
  starts = (counted.cumsum(1) - counted).reshape(counts.shape)
  call = call_kernel(machine, "radix", move, starts, digits, *payloads)
  return [written_by(out, call).reshape(keys.shape) for out in outs]

class _Chunk:
  """The rows of its local arrays have a spare cell, which keeps neighbouring items in different banks."""
  def __init__(self, k:Builder, radix:plan.Radix, digits:UOp):
    self.k, self.digits, self.bins, self.length = k, digits, 2**radix.digit_bits, digits.max_shape[2]
    self.tiling = spread_tiles(k, digits.shape[:2], (1, 1), Workers(team=radix.workers))
    (self.lane, self.number), self.team = self.tiling.corner, Team(k, self.tiling.launch.member)
    self.run = self.length // self.team.size
    self.counters, self.slots = (k.scratch((rows * (n + 1),), dtypes.int32, AddrSpace.LOCAL)
                                 for rows,n in ((self.bins, self.team.size), (self.team.size, self.run)))

  def emit(self, program:list[Statement]) -> UOp: return emit(self.k, program, self.tiling.launch.loops, in_team=True)

  def for_each(self, count:int, statement:Callable[[UOp], Assign]) -> Assign:
    i, = self.k.loops(count)
    return self.team.shared_out(statement(i)._replace(axes=(i,)).only_if(self.tiling.owned))

  def counter(self, digit:UOp, item:UOp) -> UOp: return self.counters.index(digit * (self.team.size + 1) + item)
  def slot(self, i:UOp) -> UOp: return self.slots.index(i + i // self.run)

  def counted(self) -> list[Statement]:
    """Leaves each key's digit in its slot."""
    cleared = self.for_each(self.counters.max_numel(), lambda i: Assign(self.counters.index(i), UOp.const(0, dtypes.int32)))
    loaded = self.for_each(self.length, lambda i: Assign(self.slot(i), self.k.read((self.lane, self.number, i), self.digits)[0]))
    return [cleared, loaded, self._along_the_run(lambda slot, counter: [Assign(counter, counter + 1)])]

  def totalled(self, counts:UOp) -> Statement:
    (turn, digit, is_mine), total, item = self._digits(), self._register(), self._items()
    adds = For((item,), [Assign(total, total + self.counter(digit, item))])
    store = Assign(self.k.read((self.lane, digit, self.number), counts)[0], total).only_if(is_mine & self.tiling.owned)
    return Alone([For((turn,), [Assign(total, total.const_like(0)), adds, store])])

  def placed(self, starts:UOp) -> list[Statement]:
    """Leaves each key's place in its slot."""
    (turn, digit, is_mine), start, count, item = self._digits(), self._register(), self._register(), self._items()
    counter = guarded(self.counter(digit, item), is_mine)
    to_starts = For((item,), [Assign(count, counter), Assign(counter, start), Assign(start, start + count)])
    by_digit = For((turn,), [Assign(start, self.k.read((self.lane, digit, self.number), starts)[0]), to_starts])
    ranked = self._along_the_run(lambda slot, counter: [Assign(count, counter), Assign(counter, count + 1), Assign(slot, count)])
    return [Alone([by_digit]), ranked]

  def _register(self) -> UOp: return self.k.scratch((1,), dtypes.int32).index(0)
  def _items(self) -> UOp: return self.k.loops(self.team.size, kind=AxisType.SCALAR)[0]

  def _digits(self) -> tuple[UOp, UOp, UOp]:
    """A loop, this item's digit in it, and whether it has one."""
    turn, digit = self.team.turns(self.bins)
    return turn, digit.minimum(self.bins - 1), digit < self.bins

  def _along_the_run(self, statements:Callable[[UOp, UOp], list[Statement]]) -> Statement:
    """`statements` gets a key's slot, and this item's counter of its digit."""
    step, = self.k.loops(self.run, kind=AxisType.SCALAR)
    slot, digit = self.slots.index(self.team.member * (self.run + 1) + step), self._register()
    counter = self.counter((digit & (self.bins - 1)).cast(dtypes.weakint), self.team.member)
    return Alone([For((step,), [Assign(digit, slot), *statements(slot, counter)])])
