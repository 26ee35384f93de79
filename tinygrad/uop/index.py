# Ops that move elements along one axis. A table has the shape (*outer, bins, *inner), and an index (*outer, *picks, *inner).
#   GATHER(table, index)         the element that each index names, or zero if that is out of range
#   SCATTER(table, index, src)   the table, with each element of src joined in turn to the one that its index names
from dataclasses import dataclass
from tinygrad.dtype import dtypes
from tinygrad.helpers import prod
from tinygrad.uop.axis import put
from tinygrad.uop.ops import Ops, UOp, identity_element, sint, ssimplify

@dataclass(frozen=True)
class IndexInfo:
  axis: int
  op: Ops = Ops.STORE   # how a SCATTER joins. STORE overwrites. for ADD, MUL and MAX, the table holds the identity. MAX gets no NaN
  unique: bool = False  # no index that is in range occurs twice in a lane
  bits: int = 0         # of an ARGSORT's keys
  count: int = 0        # of its positions that are wanted. 0 is all

  @staticmethod
  def shard_axis(node:UOp) -> int|None:
    """A result follows the table if that is sharded, and otherwise what is picked."""
    table, *picked = node.src
    if node.op is Ops.ARGSORT: return None if table.axis == node.arg.axis else table.axis
    if node.op is Ops.GATHER: return picked[0].axis if table.axis is None else index_axis(node, table.axis)
    return table_axis(node, picked_shard_axis(node)) if table.axis is None else table.axis

def gather(table:UOp, index:UOp, axis:int, unique:bool=False) -> UOp:
  return UOp(Ops.GATHER, src=(table, index), arg=IndexInfo(axis, unique=unique))

def overwrite(table:UOp, index:UOp, src:UOp, axis:int, unique:bool=False) -> UOp:
  return UOp(Ops.SCATTER, src=(table, index, src), arg=IndexInfo(axis, unique=unique))

def accumulate(op:Ops, shape:tuple[sint, ...], index:UOp, src:UOp, axis:int) -> UOp:
  table = UOp.const(identity_element(op, src.dtype), src.dtype).expand(shape)
  return UOp(Ops.SCATTER, src=(table, index, src), arg=IndexInfo(axis, op))

def argsort(keys:UOp, axis:int, bits:int, count:int=0) -> UOp:
  """The positions that sort unsigned keys, and keep equal ones in order."""
  return UOp(Ops.ARGSORT, src=(keys,), arg=IndexInfo(axis, bits=bits, count=count))

# ***** shapes *****

def pick_axes(node:UOp) -> tuple[int, ...]:
  table, index = node.src[:2]
  return tuple(range(node.arg.axis, node.arg.axis + 1 + index.ndim - table.ndim))

def pick_count(node:UOp) -> sint: return ssimplify(prod(node.src[1].shape[d] for d in pick_axes(node)))

def with_one_pick_axis(node:UOp) -> UOp:
  table, *picked = node.src
  return node.replace(src=(table, *[x.reshape(put(table.shape, node.arg.axis, pick_count(node))) for x in picked]))

def table_axis(node:UOp, axis:int|None) -> int|None:
  """The table's axis for one of the index. A pick axis has none."""
  if axis is None or axis in (picks:=pick_axes(node)): return None
  return axis if axis < node.arg.axis else axis - len(picks) + 1

def index_axis(node:UOp, axis:int) -> int|None:
  """The index's axis for one of the table. The bins have none."""
  if axis == node.arg.axis: return None
  return axis if axis < node.arg.axis else axis + len(pick_axes(node)) - 1

def picked_shard_axis(scatter:UOp) -> int|None:
  _, index, src = scatter.src
  return index.axis if src.axis is None else src.axis

# ***** values *****

def positions(shape:tuple[sint, ...], axis:int) -> UOp:
  """Counts along `axis`, and broadcasts to `shape`."""
  return UOp.arange(shape[axis]).reshape(put((1,)*len(shape), axis, shape[axis]))

def in_range(index:UOp, bins:sint) -> UOp: return (index >= 0) & (index < bins)

def last_writers(node:UOp) -> UOp:
  """For each bin of a SCATTER with one pick axis, the position of the last index that names it. That is negative if none does."""
  table, index, _ = node.src
  return accumulate(Ops.MAX, table.shape, index, positions(index.shape, node.arg.axis).expand(index.shape), node.arg.axis)

def signed(index:UOp) -> UOp:
  """As int32 or int64. An index that is too large for those stays out of range."""
  if index.dtype == dtypes.uint64: index = index.minimum(dtypes.int64.max)
  return index.cast(dtypes.int64 if index.dtype in (dtypes.uint32, dtypes.int64, dtypes.uint64) else dtypes.int32)
