# A stable sort, a digit at a time from the lowest. Each pass shifts the keys down, so the passes share their kernels.
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv, prod
from tinygrad.schedule.index import plan
from tinygrad.schedule.index.serial import serial_scatter
from tinygrad.schedule.index.tasks import call_kernel, cell, place, share_tasks, stored_on
from tinygrad.schedule.kernel.builder import Builder, new_buffer, written_by
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.statements import Assign, For, Statement, emit
from tinygrad.uop.index import accumulate, gather, positions
from tinygrad.uop.one_hot import earlier_ties, one_hot
from tinygrad.uop.ops import Ops, UOp

def radix_argsort(machine:Machine, keys:UOp, axis:int, bits:int) -> UOp:
  rows = keys.transpose(axis, -1)
  lanes, length = prod(rows.max_shape[:-1]), rows.max_shape[-1]
  radix = plan.radix(lanes, length, bits, machine)
  chunked = (lanes, radix.chunks, ceildiv(length, radix.chunks))
  padded = (*rows.max_shape[:-1], prod(chunked[1:]))
  # the padding has the largest key and comes last, so it stays there
  keys = stored_on(machine, ((rows ^ (largest:=2**bits - 1)).pad_to(padded) ^ largest).reshape(chunked))
  order = positions(padded, len(padded) - 1).expand(padded).reshape(chunked)

  sort_by_digit = _ranked_pass if machine.is_gpu else _counted_pass
  for _ in range(radix.passes - 1): keys, order = sort_by_digit(machine, radix, keys, keys >> radix.digit_bits, order)
  order, = sort_by_digit(machine, radix, keys, order)
  return order.reshape(padded).shrink_to(rows.shape).transpose(axis, -1)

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

def _ranked_pass(machine:Machine, radix:plan.Radix, keys:UOp, *payloads:UOp) -> list[UOp]:
  """A work item takes one key, and counts those before it in its short chunk that have the same digit."""
  digits = _digits(keys, radix)
  by_digit = (counts:=stored_on(machine, one_hot(_histogram(digits, radix)))).transpose(1, 2)
  starts = stored_on(machine, by_digit.flatten(1).cumsum(1).reshape(by_digit.shape).transpose(1, 2) - counts)
  slots = stored_on(machine, one_hot(gather(starts, digits, 2)) + earlier_ties(digits, 2).sum(3)).flatten(1)
  return [place(machine, new_buffer(x, slots.shape, machine.device), slots, x.flatten(1), 1).reshape(keys.shape) for x in payloads]
