# A scan along a sharded axis. Each device scans its part, and only the parts' totals are exchanged.
from tinygrad.uop.axis import delay, head, is_head
from tinygrad.uop.ops import UOp
from tinygrad.uop.scan_tree import Combine, scratch

def _scan(xs:list[UOp], fn:Combine, axis:int, reverse:bool, initial:list[UOp]|None=None, exclusive:bool=False) -> list[UOp]:
  return UOp._scan(xs, fn, axis, reverse, initial, exclusive)

def _on_split_axis(fn:Combine, axis:int) -> Combine:
  """Lets `fn` take operands whose `axis` is split in two."""
  def combine(left:list[UOp], right:list[UOp]) -> list[UOp]:
    ys = fn(*([x.flatten(axis, axis+1) for x in side] for side in (left, right)))
    return [y.reshape(x.shape) for y,x in zip(ys, right)]
  return combine

def _pair(first:UOp, second:UOp, axis:int) -> UOp:
  """Stacks the two. `stack` itself cannot mix a replicated tensor with a sharded one."""
  both = second.unsqueeze(axis).expand((*second.shape[:axis], 2, *second.shape[axis:]))
  return is_head(both, axis).where(first.unsqueeze(axis), both)

def scan_across_devices(xs:list[UOp], fn:Combine, axis:int, reverse:bool, initial:list[UOp]|None, exclusive:bool) -> list[UOp]:
  devices = next(x.device for x in xs if isinstance(x.device, tuple))
  def split(ys:list[UOp]) -> list[UOp]: return [y.unflatten(axis, (len(devices), int(y.shape[axis]) // len(devices))) for y in ys]
  def merge(ys:list[UOp]) -> list[UOp]: return [y.flatten(axis, axis+1) for y in ys]

  # from here on, `axis` counts the parts, and the axis after it runs along each part
  local = _scan(split(xs), _on_split_axis(fn, axis), axis+1, reverse)
  totals = [scratch(y).copy_to_device(devices) for y in merge([head(y, axis+1, not reverse) for y in local])]
  # this copy is free, and it gathers the sharded gradient on the way back
  bases = [base.copy_to_device(devices).unsqueeze(axis+1).expand(y.shape) for base,y in zip(_bases(totals, fn, axis, reverse, initial), local)]

  ys = split(_join(merge(bases), merge(local), fn, axis))
  if initial is None: ys = [is_head(y, axis, reverse).where(first, y) for first,y in zip(local, ys)]
  if exclusive: ys = [is_head(y, axis+1, reverse).where(base, delay(y, axis+1, reverse)) for base,y in zip(bases, ys)]
  return merge(ys)

def _bases(totals:list[UOp], fn:Combine, axis:int, reverse:bool, initial:list[UOp]|None) -> list[UOp]:
  """All that comes before each part. With no `initial` the first has none, and gets its own total, whose result is dropped."""
  if initial is not None: return _scan(totals, fn, axis, reverse, initial, exclusive=True)
  return [is_head(y, axis, reverse).where(y.detach(), delay(y, axis, reverse)) for y in _scan(totals, fn, axis, reverse)]

def _join(left:list[UOp], right:list[UOp], fn:Combine, axis:int) -> list[UOp]:
  """fn(left, right) as a scan of two, whose gradient keeps a NaN away from results that have none."""
  pairs = [_pair(first, second, axis) for first,second in zip(left, right)]
  return [head(y, axis, reverse=True).squeeze(axis) for y in _scan(pairs, _on_split_axis(fn, axis), axis, False)]
