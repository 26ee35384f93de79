# Rewrites a step to what one kernel can run: its scans and sorts become inner loops, and what it adds to a table becomes a write.
import functools
from dataclasses import replace
from tinygrad.dtype import dtypes, sum_acc_dtype
from tinygrad.helpers import ceildiv
from tinygrad.schedule.index.plan import MOST_DIGIT_BITS
from tinygrad.schedule.loop.prepare import plain
from tinygrad.schedule.loop.slices import in_order
from tinygrad.uop.index import accumulate, gather, overwrite, positions
from tinygrad.uop.loop import Carry, Keep, Loop, LoopInfo, Output
from tinygrad.uop.narrow import narrowed
from tinygrad.uop.one_hot import one_hot
from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.scan import stand_in
from tinygrad.uop.writes import LAYOUTS, unviewed

RANKED = 64  # keys, of which each counts those that come before it

def nested(loop:Loop) -> Loop:
  while any(u.op in (Ops.SCAN, Ops.SCAN_GRAD, Ops.ARGSORT) for u in loop.varying): loop = plain(loop.rewritten(_as_loops))
  return _with_inner_loops(_with_writes(_with_summed_tables(loop)).rewritten(_widened))

def _as_loops(_:UOp, u:UOp) -> UOp:
  if u.op in (Ops.SCAN, Ops.SCAN_GRAD): return UOp.maketuple(*in_order(u))
  if u.op is Ops.ARGSORT and u.arg.count: return narrowed(u)
  if u.op is Ops.ARGSORT: return one_hot(u) if u.max_shape[u.arg.axis] <= RANKED else _radix_sort(u.src[0], u.arg.axis, u.arg.bits)
  return u

def _with_inner_loops(loop:Loop) -> Loop:
  """Each is cut down to what is used of it, and is nested in turn. A gradient reads every history at first, so the last goes first."""
  done: set[LoopInfo] = set()  # a node changes when one before it does, but its arg stays
  while nodes:=[u for u in loop.varying if u.op is Ops.LOOP and u.arg not in done]:
    used = [u for u in loop.varying if u.op is Ops.GETTUPLE and u.src[0] is nodes[-1]]
    new = nested(plain(nodes[-1].arg.open(nodes[-1].src).only([u.arg for u in used]))).node()
    loop = loop.substitute({u: new.gettuple(i) for i,u in enumerate(used)})
    done.add(new.arg)
  return loop

# ***** sorts *****

def _radix_sort(keys:UOp, axis:int, bits:int) -> UOp:
  """Each pass shifts the keys down, so the passes are steps of one loop."""
  rows, passes = keys.transpose(axis, -1), ceildiv(bits, MOST_DIGIT_BITS)
  last, digit_bits = rows.ndim - 1, ceildiv(bits, passes)

  def next_slot(counters:UOp, digit:UOp) -> tuple[UOp, UOp]:
    slot = gather(counters, digit, last)
    return overwrite(counters, digit, slot + 1, last), slot

  def by_lowest_digit(carry:tuple[UOp, UOp], _:UOp) -> tuple[tuple[UOp, ...], None]:
    keys, order = carry
    digits = (keys & (2**digit_bits - 1)).cast(dtypes.int32)
    counts = accumulate(Ops.ADD, (*rows.shape[:-1], 2**digit_bits), digits, digits.const_like(1), last)
    _, slots = digits.scan(next_slot, counts.cumsum(last) - counts, last)
    return tuple(overwrite(x.const_like(0), slots, x, last) for x in (keys >> digit_bits, order)), None
  (_, order), _ = UOp.arange(passes).scan(by_lowest_digit, (rows, positions(rows.shape, last).expand(rows.shape)))
  return order.transpose(axis, -1)

# ***** sums into a few bins, which the gradient of a gather is *****

def _is_sum_into_bins(u:UOp) -> bool: return u.op is Ops.SCATTER and u.arg.op is Ops.ADD

def _uncast(u:UOp) -> UOp: return u.src[0] if u.op is Ops.CAST else u

def _with_summed_tables(loop:Loop) -> Loop:
  """A sum of those over the steps becomes a carry."""
  totals = {out: stand_in(out.value, loop.device) for out in loop.outputs if out.keep is Keep.SUM and _is_sum_into_bins(_uncast(out.value))}
  carry = [Carry(p, UOp.const(0, p.dtype).expand(p.shape), p + out.value) for out,p in totals.items()]
  outputs = [Output(Keep.LAST, totals[out]) if out in totals else out for out in loop.outputs]
  return replace(loop, carry=(*loop.carry, *carry), outputs=tuple(outputs))

def _with_writes(loop:Loop) -> Loop:
  @functools.cache
  def is_sparse(u:UOp) -> bool:
    if u.op is Ops.ADD: return all(is_sparse(s) and s.shape == u.shape for s in u.src)
    if u.op in LAYOUTS or (u.op is Ops.CAST and _is_sum_into_bins(u.src[0])): return is_sparse(u.src[0])
    return u in loop.varying and _is_sum_into_bins(u) and u.src[1].max_numel() < u.max_numel()

  def added(table:UOp, old:UOp, term:UOp) -> UOp:
    if old.op is Ops.ADD: return added(added(table, old.src[0], term.src[0]), old.src[1], term.src[1])
    if old.op in LAYOUTS: return added(unviewed(table, term), old.src[0], term.src[0])._mop(term.op, term.marg)
    index, axis = _uncast(term).src[1], _uncast(term).arg.axis
    return overwrite(table, index, gather(table, index, axis) + gather(term, index, axis), axis)

  def rule(old:UOp, new:UOp) -> UOp:
    if old.op is not Ops.ADD or is_sparse(old): return new
    if any(s not in loop.varying or (s.shape, s.dtype) != (old.shape, old.dtype) for s in old.src): return new
    return next((added(new.src[1-i], old.src[i], new.src[i]) for i in (0, 1) if is_sparse(old.src[i])), new)
  return loop.rewritten(rule)

def _widened(_:UOp, u:UOp) -> UOp:
  if u.op is not Ops.SCATTER or u.arg.op not in (Ops.ADD, Ops.MUL) or not u.is_floating_point(): return u
  return accumulate(u.arg.op, u.shape, u.src[1], u.src[2].cast(sum_acc_dtype(u.dtype)), u.arg.axis).cast(u.dtype)
