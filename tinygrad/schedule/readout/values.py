# Rewrites what a pointwise scan reads and what reads it as values of one step, which have the scan's own axes. A value has size 1 along an
# axis that it is only broadcast along. Along the scan axis it has one element for each chunk.
import functools
from dataclasses import replace
from typing import Iterable, Sequence
from tinygrad.dtype import strong_dtype
from tinygrad.helpers import argsort, ceildiv, flatten, prod
from tinygrad.schedule.kernel.builder import combined
from tinygrad.schedule.kernel.machine import COSTLY
from tinygrad.schedule.scan import plain_body
from tinygrad.schedule.scan.plan import is_sum
from tinygrad.uop.axis import cut, delay, extend, is_head, put
from tinygrad.uop.lanes import same_size
from tinygrad.uop.loop import SUM_INTERVAL, Carry, Input, Keep, Loop, Output, Role, steps_first
from tinygrad.uop.ops import GroupOp, Ops, UOp, _broadcast_shape, identity_element, sint
from tinygrad.uop.scan import is_const, stand_in

Layout = tuple[tuple[int, ...], ...]  # for each axis of a tensor, the scan's axes that it is made of

def own_layout(shape:Sequence[sint]) -> Layout: return tuple(() if same_size(n, 1) else (d,) for d,n in enumerate(shape))

def regrouped(layout:Layout, shape:Sequence[sint], scan_shape:Sequence[sint]) -> Layout|None:
  """After a reshape to `shape`, unless that splits one of the scan's axes."""
  rest, groups = flatten(layout), []
  for size in shape:
    count = next((i for i in range(len(rest) + 1) if same_size(prod(scan_shape[d] for d in rest[:i]), size)), None)
    if count is None: return None
    groups.append(tuple(rest[:count]))
    rest = rest[count:]
  return tuple(groups)

def from_scan_axes(x:UOp, layout:Layout, shape:tuple[sint, ...]) -> UOp:
  order = flatten(layout)
  return x.reshape(tuple(x.shape[d] for d in sorted(order))).permute(argsort(argsort(order))).reshape(shape)

class StepValues:
  def __init__(self, scan:UOp, chunk:int):
    self.shape, self.axis, self.device = scan.src[0].shape, scan.arg.axis, scan.device
    self.length = self.shape[self.axis]
    self.chunk_length: sint = chunk or self.length
    self.chunks: int = ceildiv(int(self.length), chunk) if chunk else 1
    self.step_shape = put(self.shape, self.axis, self.chunks)
    self.inputs: dict[UOp, UOp] = {}   # the param for each tensor of steps
    self.captured: set[UOp] = set()
    self.states: dict[UOp, Carry] = {}  # by result of a scan
    self.costly: dict[tuple[UOp, Layout, int], UOp] = {}
    self.of = functools.cache(self._of)

  def loop(self, carry:Iterable[Carry], outputs:Iterable[Output], reverse:bool, interval:int=0) -> Loop:
    inputs = tuple(Input(param, steps) for steps,param in self.inputs.items())
    loop = Loop(tuple(carry), inputs, tuple(outputs), self.chunk_length, reverse, self.device, self.axis, interval, outside=frozenset(self.captured))
    return loop.pruned()

  # ***** values *****

  def _of(self, u:UOp, layout:Layout, shift:int) -> UOp:
    """`u` at the position that is `shift` further along the axis."""
    if is_const(u): return self.of(u.src[0], (), 0).cast(u.dtype) if u.src else u
    if u in self.states and layout == own_layout(self.shape):
      if shift in (0, 1 if u.src[0].arg.reverse else -1): return self.states[u].param if shift else self.states[u].result
    if u.op is Ops.PERMUTE: return self.of(u.src[0], tuple(layout[d] for d in argsort(u.marg)), shift)
    if u.op is Ops.EXPAND: return self.of(u.src[0], layout[len(u.marg):], shift)
    if u.op is Ops.RESHAPE and (inner:=regrouped(layout, u.src[0].shape, self.shape)) is not None: return self.of(u.src[0], inner, shift)
    if self.axis not in flatten(layout): return self._leaf(u, layout, 0)
    if (self.axis,) in layout and (moved:=self._moved(u, layout, shift)) is not None: return moved
    if u.op not in GroupOp.Elementwise or (u.op is Ops.BITCAST and u.shape != u.src[0].shape): return self._leaf(u, layout, shift)
    def operand(s:UOp) -> UOp: return self.of(s, tuple(() if same_size(n, 1) else axes for n,axes in zip(s.shape, layout[u.ndim-s.ndim:])), shift)
    value = u.replace(src=tuple(map(operand, u.src)))
    if u.op is Ops.WHERE and value.src[1] is value.src[2]: return value.src[1]
    if u.op in COSTLY: self.costly[u, layout, shift] = value
    return value

  def _moved(self, u:UOp, layout:Layout, shift:int) -> UOp|None:
    """A tensor that is delayed along the axis, or one step that is padded to its length."""
    d, pad = layout.index((self.axis,)), u.src[0] if u.op is Ops.SHRINK else u
    if pad.op is not Ops.PAD or len({put(x.shape, d, 0) for x in (u, pad, pad.src[0])}) > 1: return None
    x, (padded, size), skipped = pad.src[0], pad.marg[d], 0 if u is pad else u.marg[d][0]
    if u is pad and same_size(x.shape[d], 1) and not is_const(x): value = self.of(x, put(layout, d, ()), 0)
    elif x.shape == u.shape and isinstance(delayed:=padded - skipped, int): value = self.of(x, layout, shift - delayed)
    else: return None
    present = cut(UOp.const(True).expand(x.shape[d:d+1])._mop(Ops.PAD, ((padded, size),)), 0, skipped, self.length)
    return self.along_axis(present, shift).where(value, UOp.const(0, u.dtype))

  def along_axis(self, x:UOp, shift:int=0) -> UOp: return self._leaf(x, ((self.axis,),), shift)

  def _leaf(self, u:UOp, layout:Layout, shift:int) -> UOp:
    order = flatten(layout)
    x = u.reshape(tuple(self.shape[d] for d in order)).permute(argsort(order))
    x = x.reshape(tuple(n if d in order else 1 for d,n in enumerate(self.shape)))
    if self.axis not in order:
      self.captured.add(u)
      return x
    if shift: x = cut(extend(x, self.axis, abs(shift), front=shift < 0), self.axis, max(shift, 0), self.length)
    x = x.pad_to(put(x.shape, self.axis, self.chunks * self.chunk_length)) if self.chunks > 1 else x
    in_chunks = (*x.shape[:self.axis], self.chunks, self.chunk_length, *x.shape[self.axis+1:])
    steps = steps_first(x.cast(strong_dtype(x.dtype)).reshape(in_chunks), self.axis + 1)
    return self.inputs.setdefault(steps, stand_in(x, self.device, steps.shape[1:])).cast(u.dtype)

  def unless_idle(self, value:UOp, otherwise:UOp|int) -> UOp:
    """The steps that fill up the last chunk are idle."""
    if self.chunks == 1 or self.length % self.chunk_length == 0: return value
    return self.along_axis(UOp.const(True).expand((self.length,))).where(value, otherwise)

  def stacked(self, every:UOp) -> UOp:
    """An output that has its steps after the chunks, with one axis for both."""
    return cut(every.flatten(self.axis, self.axis + 1), self.axis, 0, self.length)

  # ***** carries *****

  def add_states(self, scan:UOp, leaves:list[int]) -> None:
    carry = self._carry(scan, leaves, self._head(scan))
    if self.chunks > 1:
      bases = self._bases(scan, leaves)
      carry = {i: c._replace(initial=bases[i].shrink_to(c.param.shape)) for i,c in carry.items()}
    self.states |= {scan.gettuple(i): c for i,c in carry.items()}

  def _head(self, scan:UOp) -> UOp: return self.along_axis(is_head(UOp.const(0).expand((self.length,)), 0, scan.arg.reverse))

  def _carry(self, scan:UOp, leaves:list[int], starts:UOp) -> dict[int, Carry]:
    """Where `starts`, a step is its own result. Its inputs are rounded, as they would be if they were stored."""
    body, needed = plain_body(scan), scan.arg.body.regrouped(leaves)
    inputs = [self.of(x, own_layout(self.shape), 0) if i in needed else p for i,(x,p) in enumerate(zip(scan.src, body.inputs))]
    inputs = [x.detach() if x.op in GroupOp.ALU else x for x in inputs]
    shapes = {i: _broadcast_shape(starts.shape, *[inputs[j].shape for j in body.regrouped([i])]) for i in leaves}
    before = {i: stand_in(scan.src[i], self.device, shape) for i,shape in shapes.items()}
    if is_sum(scan): return {0: self.total(before[0], inputs[0])}
    results = body([before.get(i, p) for i,p in enumerate(body.carry)], inputs)
    # the head's step is computed and thrown away, and ones are the least likely to trap in it
    return {i: Carry(p, UOp.const(1, p.dtype).expand(p.shape), starts.where(inputs[i], results[i]).expand(p.shape)) for i,p in before.items()}

  def total(self, param:UOp, term:UOp, op:Ops=Ops.ADD) -> Carry:
    identity = UOp.const(identity_element(op, param.dtype), param.dtype)
    role = Role.COMPENSATED if op is Ops.ADD and param.is_floating_point() else Role.STATE
    return Carry(param, identity.expand(param.shape), combined(op, param, self.unless_idle(term, identity)), role)

  def _bases(self, scan:UOp, leaves:list[int]) -> list[UOp]:
    """What comes before each chunk, by a loop over all chunks and a scan of their totals."""
    grid = UOp.const(0).expand((self.chunks, self.chunk_length))
    firsts = is_head(grid, 1, scan.arg.reverse).expand(grid.shape)
    carry = self._carry(scan, scan.arg.body.regrouped(leaves), self._head(scan) | self.along_axis(cut(firsts.flatten(), 0, 0, self.length)))
    loop = self.loop(carry.values(), [Output(Keep.LAST, c.param) for c in carry.values()], scan.arg.reverse, SUM_INTERVAL * is_sum(scan))
    totals = dict(zip(carry, loop.results()))
    ys = scan.arg(*[totals.get(i, UOp.const(0, x.dtype)).expand(self.step_shape) for i,x in enumerate(scan.src)])
    return [delay(y, self.axis, scan.arg.reverse) for y in ys]

  def retimed(self, loop:Loop) -> Loop:
    """A costly value that is needed of this step and of the one before it is carried, and not computed twice."""
    back = 1 if loop.reverse else -1
    pairs = {value: now for (u, layout, shift),value in self.costly.items()
             if shift == back and value in loop.varying and (now:=self.costly.get((u, layout, 0))) in loop.varying}
    if not pairs or self.chunks > 1: return loop
    carry = {value: Carry(p:=stand_in(value, self.device), UOp.const(0, p.dtype).expand(p.shape), now) for value,now in pairs.items()}
    new = loop.substitute({value: c.param for value,c in carry.items()})
    own = [c for c in new.carry if c.role is not Role.REPLAYED]
    return replace(new, carry=(*own, *loop.replayed, *carry.values())).pruned()
