# A stable sort, a digit at a time from the lowest. Each pass shifts the keys down, so the passes share their kernels.
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv, prod
from tinygrad.schedule.index import plan as plans
from tinygrad.schedule.index.serial import serial_scatter
from tinygrad.schedule.index.target import Target, cell, place, share_tasks
from tinygrad.schedule.scan.builder import Builder, new_buffer, written_by
from tinygrad.uop.index import accumulate, gather, positions
from tinygrad.uop.one_hot import earlier_ties, one_hot
from tinygrad.uop.ops import Ops, UOp

def radix_argsort(target:Target, keys:UOp, axis:int, bits:int) -> UOp:
  rows = keys.transpose(axis, -1)
  lanes, length = prod(rows.max_shape[:-1]), rows.max_shape[-1]
  plan = plans.radix(lanes, length, bits, target.renderer)
  chunked = (lanes, plan.chunks, ceildiv(length, plan.chunks))
  padded = (*rows.max_shape[:-1], prod(chunked[1:]))
  # the padding has the largest key and comes last, so it stays there
  keys = target.stored(((rows ^ (largest:=2**bits - 1)).pad_to(padded) ^ largest).reshape(chunked))
  order = positions(padded, len(padded) - 1).expand(padded).reshape(chunked)

  sort_by_digit = _ranked_pass if target.renderer.has_local else _counted_pass
  for _ in range(plan.passes - 1): keys, order = sort_by_digit(target, plan, keys, keys >> plan.digit_bits, order)
  order, = sort_by_digit(target, plan, keys, order)
  return order.reshape(padded).shrink_to(rows.shape).transpose(axis, -1)

# ***** one pass, which moves `payloads` by the lowest digit of `keys`. all have the shape (lanes, chunks, keys of a chunk) *****
# a chunk's keys with one digit start after all lower digits, and after the same digit in earlier chunks

def _digits(keys:UOp, plan:plans.Radix) -> UOp: return (keys & (2**plan.digit_bits - 1)).cast(dtypes.int32)

def _histogram(digits:UOp, plan:plans.Radix) -> UOp:
  return accumulate(Ops.ADD, (*digits.shape[:2], 2**plan.digit_bits), digits, digits.const_like(1), 2)

def _counted_pass(target:Target, plan:plans.Radix, keys:UOp, *payloads:UOp) -> list[UOp]:
  """A thread walks a chunk, with a counter for each digit."""
  lanes, chunks, length = keys.max_shape
  outs = [new_buffer(x, (lanes, chunks * length), target.device) for x in payloads]

  def body(k:Builder, counts:UOp, digits:UOp, *payloads:UOp) -> UOp:
    # a thread that has run out of tasks repeats one, and writes the same values
    lane, chunk = share_tasks(k, (lanes, chunks), plan.workers).at
    counters = k.scratch((2**plan.digit_bits,), dtypes.int32)
    ready = _start_counters(k, counters, counts, lane, chunk)
    i, = k.loops(length)
    digit, *values = k.read((lane, chunk, i), digits, *payloads)
    counter = counters.after(ready, i).index(digit.cast(dtypes.weakint))
    slot = counters.after(counter.store(counter + 1)).index(digit.cast(dtypes.weakint)) - 1
    return UOp.group(*[cell(k, out, (lane, i), 1, slot).store(value) for out,value in zip(outs, values)]).end(i)

  digits = _digits(keys, plan)
  call = target.call("radix", body, serial_scatter(target, _histogram(digits, plan)), digits, *payloads)
  return [written_by(out, call).reshape(keys.shape) for out in outs]

def _start_counters(k:Builder, counters:UOp, counts:UOp, lane:UOp, own_chunk:UOp) -> UOp:
  total, first = k.scratch((1,), dtypes.int32), UOp.const(0)
  cleared = total.after(*UOp.sink(lane, own_chunk).ranges).index(first).store(0)
  digit, chunk = loops = k.loops(counts.shape[2], counts.shape[1])
  before, counter = total.after(cleared, *loops).index(first), counters.after(*loops).index(digit)
  noted = counter.store((chunk > own_chunk).where(counter, before))
  return total.after(noted).index(first).store(before + k.read((lane, chunk, digit), counts)[0]).end(*loops)

def _ranked_pass(target:Target, plan:plans.Radix, keys:UOp, *payloads:UOp) -> list[UOp]:
  """A work item takes one key, and counts those before it in its short chunk that have the same digit."""
  digits = _digits(keys, plan)
  by_digit = (counts:=target.stored(one_hot(_histogram(digits, plan)))).transpose(1, 2)
  starts = target.stored(by_digit.flatten(1).cumsum(1).reshape(by_digit.shape).transpose(1, 2) - counts)
  slots = target.stored(one_hot(gather(starts, digits, 2)) + earlier_ties(digits, 2).sum(3)).flatten(1)
  return [place(target, new_buffer(x, slots.shape, target.device), slots, x.flatten(1), 1).reshape(keys.shape) for x in payloads]
