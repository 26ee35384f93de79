# The index ops as ordinary ones, which compare every index with every bin. These fuse and fold. Only a GATHER's also runs in
# linear time, since codegen turns its sum into a load.
from typing import Container, Sequence
from tinygrad.dtype import dtypes
from tinygrad.uop.axis import cut, put
from tinygrad.uop.index import accumulate, gather, last_writers, pick_axes, positions, with_one_pick_axis
from tinygrad.uop.ops import GroupOp, Ops, UOp, identity_element

LONGEST_CHAIN = 32  # of wheres, one for each index of an overwrite
FEW_LOOKUPS = 64    # their sum is split like any other, as test_schedule.py expects
MAX_BODY_WORK = 2**22  # comparisons that cost about as much as launching a tree's kernels

def one_hot(node:UOp) -> UOp:
  if node.op is Ops.GATHER: return _gather(node)
  if node.op is Ops.ARGSORT: return _argsort(node.src[0], node.arg.axis).shrink_to(node.shape)
  return _overwrite(with_one_pick_axis(node)) if node.arg.op is Ops.STORE else _accumulate(node)

def one_hot_work(node:UOp) -> int: return node.src[-1].max_numel() * node.src[0].max_shape[node.arg.axis]

def in_a_body(values:Sequence[UOp], body:Container[UOp]) -> list[UOp]:
  """Gives the index ops of an associative body a form that can be batched. A large one stays, and the scan then takes the tree."""
  new: dict[UOp, UOp] = {}
  for u in (root:=UOp.maketuple(*values)).toposort(lambda u: u in body or u is root, enter_calls=False):
    new[u] = u.replace(src=tuple(new.get(s, s) for s in u.src))
    if u.op is Ops.GATHER or (u.op in GroupOp.Index and one_hot_work(u) <= MAX_BODY_WORK): new[u] = one_hot(new[u])
  return list(new[root].src)

def _gather(node:UOp) -> UOp:
  (table, index), axis, picks = node.src, node.arg.axis, len(pick_axes(node))
  # a sum of Variable length would not become a load
  table = table.pad_to(put(table.shape, axis, table.max_shape[axis]))
  rows = table.reshape((*table.shape[:axis], *(1,)*picks, *table.shape[axis:]))
  # a sum of bools is an OR, which would not become a load
  if table.dtype == dtypes.bool: rows = rows.cast(dtypes.int32)
  misses = index.unsqueeze(axis + picks).ne(positions(rows.shape, axis + picks))
  return misses.where(0, rows).sum(axis + picks, dtype=rows.dtype).cast(table.dtype)

def is_large_lookup(reduce:UOp) -> bool:
  """Whether this is the sum of a GATHER of more than a few elements."""
  if reduce.max_numel() <= FEW_LOOKUPS: return False
  if reduce.arg != (Ops.ADD, 1) or (chosen:=reduce.src[0].base).op is not Ops.WHERE: return False
  misses, missed = (_uncast(x) for x in chosen.src[:2])
  if misses.op is not Ops.CMPNE or missed.op is not Ops.CONST or missed.val != 0: return False
  return _is_arange(bins:=_uncast(misses.src[1])) and bins.max_numel() == reduce.src[0].max_shape[0]

def _is_arange(x:UOp) -> bool:
  """Its views may have been simplified. It is a cumsum of a constant, plus an offset."""
  return x.op is Ops.ADD and (sums:=x.src[0].base).op is Ops.REDUCE and sums.src[0].base.op is Ops.CONST and x.device is None

def _uncast(x:UOp) -> UOp: return _uncast(x.base.src[0]) if x.base.op is Ops.CAST else x.base

def _accumulate(node:UOp) -> UOp:
  (table, index, src), op, picks = node.src, node.arg.op, pick_axes(node)
  bin_axis = node.arg.axis + len(picks)
  hits = index.unsqueeze(bin_axis).eq(positions((*index.shape[:bin_axis], *table.shape[node.arg.axis:]), bin_axis))
  terms = hits.where(src.unsqueeze(bin_axis), identity_element(op, src.dtype))
  return terms.sum(picks).cast(src.dtype) if op is Ops.ADD else terms._reduce(op, picks)

def _overwrite(node:UOp) -> UOp:
  (table, index, src), axis = node.src, node.arg.axis
  if not isinstance(count:=index.shape[axis], int) or count > LONGEST_CHAIN:
    writers = one_hot(last_writers(node))
    return (writers < 0).where(table, one_hot(gather(src, writers, axis)))
  bins = positions(table.shape, axis)
  for i in range(count): table = cut(index, axis, i, 1).eq(bins).where(cut(src, axis, i, 1), table)
  return table

def earlier_ties(keys:UOp, axis:int) -> UOp:
  """For each key, along a new axis after `axis`: the keys that are equal to it and come before it."""
  own, other = keys.unsqueeze(axis+1), keys.unsqueeze(axis)
  return other.eq(own) & (positions(other.shape, axis+1) < positions(own.shape, axis))

def _argsort(keys:UOp, axis:int) -> UOp:
  ranks = ((keys.unsqueeze(axis) < keys.unsqueeze(axis+1)) | earlier_ties(keys, axis)).sum(axis+1)
  return one_hot(accumulate(Ops.ADD, keys.shape, ranks, positions(keys.shape, axis).expand(keys.shape), axis))
