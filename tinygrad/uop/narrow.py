# The first few of a sort, by sorts of far fewer keys. The `count` lowest keys lie in the `count` blocks with the lowest minima.
from tinygrad.dtype import dtypes
from tinygrad.helpers import ceildiv
from tinygrad.uop.axis import cut, put
from tinygrad.uop.index import argsort, gather, positions
from tinygrad.uop.ops import UOp
from tinygrad.uop.scan_tree import scratch

NARROWED_FROM = 16  # times the keys that are wanted
SHORT = 64

def is_worth_narrowing(node:UOp) -> bool:
  return isinstance(length:=node.src[0].shape[node.arg.axis], int) and length > max(SHORT, NARROWED_FROM * node.arg.count)

def narrowed(node:UOp) -> UOp:
  """`node` is an ARGSORT with a count. The sorts in the result are shorter, or have none."""
  (keys,), axis, bits, count = node.src, node.arg.axis, node.arg.bits, node.arg.count
  if not is_worth_narrowing(node): return cut(argsort(keys, axis, bits), axis, 0, count)
  length, highest = int(keys.shape[axis]), 2**bits - 1
  blocks = ceildiv(length, size:=2 ** ((length // count).bit_length() // 2))
  minima = (keys ^ highest).pad_to(put(keys.shape, axis, blocks * size)).unflatten(axis, (blocks, size)).max(axis + 1) ^ highest
  best = scratch(argsort(scratch(minima), axis, bits, count))

  # in rising order, the earlier key still wins a tie. a candidate past the end gets the highest key
  rising = (gather(best, argsort(best.cast(dtypes.uint32), axis, blocks.bit_length()), axis) if count > 1 else best).unsqueeze(axis + 1)
  candidates = (scratch(rising) * size + positions(put(rising.shape, axis + 1, size), axis + 1)).flatten(axis, axis + 1)
  return gather(candidates, argsort(scratch(gather(keys ^ highest, candidates, axis) ^ highest), axis, bits, count), axis)
