# The kernel of a body on slices: one serial loop, with the carry and the step's larger values on the stack.
from tinygrad.schedule.scan.builder import Builder, Output
from tinygrad.schedule.scan.plan import COSTLY
from tinygrad.uop.axis import cut
from tinygrad.uop.ops import Ops, UOp, consumer_map_from_toposort

def slice_kernel(k:Builder, scan:UOp, leaves:list[int], outputs:list[Output]) -> UOp:
  body, axis = scan.arg.body, scan.arg.axis
  carry = {i: k.scratch(body.carry[i].max_shape, body.carry[i].dtype) for i in leaves}
  ready = [_assign(k, r, r.const_like(1)) for r in carry.values()]

  t, = k.loops(n:=scan.src[0].shape[axis])
  def current(x:UOp) -> UOp: return cut(x, axis, n-1-t if scan.arg.reverse else t, 1)
  k.held = {body.carry[i]: r.after(t, *ready) for i,r in carry.items()} | dict(zip(body.inputs, map(current, scan.src)))
  results = {i: (t > 0).where(body.results[i], body.inputs[i]) for i in leaves}
  done = t
  for u in _worth_holding(list(results.values())):
    registers = k.scratch(u.max_shape, u.dtype)
    done = _assign(k, registers.after(done, t), u)
    k.held[u] = registers.after(done)

  k.held |= {scan.gettuple(i): y.expand(scan.src[i].shape) for i,y in results.items()}
  kept = [_assign(k, r.after(done), results[i]) for i,r in carry.items()]
  stored = [_assign(k, current(out.dest), current(out.value)) for out in outputs]
  return k.call("scan_slices", UOp.group(*kept, *stored).end(t))

def _assign(k:Builder, dest:UOp, value:UOp) -> UOp:
  index = k.loops(*dest.shape)
  return UOp.store(*k.read(index, dest, value)).end(*index)

def _worth_holding(results:list[UOp]) -> list[UOp]:
  """The results, the reduces and what is used twice. Also a costly op, which vectorizes in a loop of its own."""
  def is_computed(u:UOp) -> bool: return u.base.op is not Ops.PARAM and u.op_in_backward_slice_with_self(Ops.PARAM)
  users = consumer_map_from_toposort(UOp.sink(*results).toposort())
  return [u for u in users if u in results or u.op in COSTLY|{Ops.REDUCE} or (len(users[u]) > 1 and is_computed(u))]
