from tinygrad.codegen.opt import scan as rules
from tinygrad.codegen.scan import Builder, pointwise_kernel, slice_kernel
from tinygrad.device import Device
from tinygrad.helpers import MAX_KERNEL_BUFFERS, VALIDATE_WITH_CPU, ceildiv, prod, to_tuple
from tinygrad.mixin.scan_graph import tree
from tinygrad.uop.ops import GroupOp, Ops, UOp, consumer_map_from_toposort, ssimplify, to_max_shape
from tinygrad.uop.scan import MARKERS, apply, carried, downstream, is_const, is_lone, pair, put, recurrence

def _results(scan:UOp, later:dict[UOp, None], users:dict[UOp, dict[UOp, None]], fuse:bool) -> list[UOp]:
  """What the kernel writes: the used leaves, or the elementwise ops and STOREs that follow them if that takes no more buffers."""
  # only a buffer that nothing reads can be written before the whole input has been read
  def unread(u:UOp) -> bool: return len(users[u]) == 1 and unread(u.src[0]) if u.op in GroupOp.Movement else u.op is Ops.PARAM and len(users[u]) == 2
  region = dict(users[scan])
  for u in later:
    joins = unread(u.src[0]) if u.op is Ops.STORE else fuse and u.op in GroupOp.Elementwise and not u.is_virtual
    if joins and all(s in region and s.shape == u.shape for s in u.src if s in later): region[u] = None
  results = [u for u in region if any(v not in region for v in users[u])]
  return results if sum(u.op is not Ops.STORE for u in results) <= len(users[scan]) else _results(scan, later, users, fuse=False)

def _lower(scan:UOp, sink:UOp, max_bufs:dict[str, int], fuse:bool=True) -> dict[UOp, UOp]:
  (body, axis, reverse), x, is_sum, flips = scan.arg, scan.src[0], is_lone(scan.arg[0], Ops.ADD), scan.arg[1:2] if scan.arg[2] else ()
  if markers:={u: u.src[0] for u in body.toposort() if u.op in MARKERS}: return {scan: scan.replace(arg=(body.substitute(markers), axis, reverse))}
  if (is_sum and is_const(x)) or ((is_sum or is_lone(body, Ops.MUL)) and rules.pools(x, axis) and scan.tag != "totals"):
    return {scan.gettuple(0): x.flip(flips)._cumalu(axis, body.src[0].op).flip(flips).cast(x.dtype)}

  users, later = consumer_map_from_toposort(sink.toposort(enter_calls=False)), downstream(sink, scan)
  # a deviceless scan runs where it is used, so each user takes a copy that is tagged with its device
  user, device = next((u, u.device) for u in later if u.device is not None)
  if user is not scan and not scan.tag: return {user: user.substitute({scan: scan.rtag(device)})}
  # only a CPU plan can be validated on a CPU, and it runs anywhere
  ren = Device["CPU" if VALIDATE_WITH_CPU else to_tuple(device)[0]].renderer
  def empty(shape:tuple, like:UOp) -> UOp:  # the scheduler numbers its own buffers from zero up
    return UOp.new_buffer(device, prod(most:=to_max_shape(shape)), like.dtype, -1-next(UOp.unique_num)).reshape(most).shrink_to(shape)
  def written(dest:UOp, call:UOp) -> UOp: return dest.substitute({dest.base: dest.base.after(call)}, walk=True)
  dests = {u: u.src[0] if u.op is Ops.STORE else empty(u.shape, u) for u in _results(scan, later, users, fuse)}
  writes, calls, bases = {dest: u.src[1] if u.op is Ops.STORE else u for u,dest in dests.items()}, [], {}
  state, whole = (carried(body, [u.arg for u in users[scan]], regrouped) for regrouped in (False, True))
  if pointwise:=body.src[0].shape == ():
    plan = rules.plan(scan, ren, is_sum, rules.is_costly(*body.src, *scan.src, *writes.values()))
    # totals are scanned strictly in order: unless a base equals the result just before it, a sum could fall between two chunks
    if scan.tag == "totals": plan = rules.Plan(width=plan.width, workers=plan.workers)
    if plan.chunk:
      totals = [empty(put(x.shape, axis, ssimplify(ceildiv(x.shape[axis], plan.chunk))), s) for s in scan.src]
      calls.append(pointwise_kernel(Builder(fuse), scan, whole, {totals[i]: scan.gettuple(i) for i in whole}, plan, ren.has_local, {}, totals=True))
      bases = dict(enumerate(recurrence([written(t, calls[0]) for t in totals], body.src, axis, False, tag="totals")))
    calls.append(pointwise_kernel(Builder(fuse), scan, whole if plan.group else state, writes, plan, ren.has_local, bases))
  else: calls.append(slice_kernel(Builder(fuse), scan, state, writes))

  # fusing can take more buffers than a kernel may have, or read one buffer both before and after an assign
  too_many = max(len(c.src)-1 for c in calls) > (MAX_KERNEL_BUFFERS.value or max_bufs.get(ren.target.device, 64))
  bufs = [u.buf_uop for u in calls[-1].src[1:] if u.has_buffer_identity(after_ok=True)]
  if fuse and (too_many or len(set(bufs)) < len(bufs)): return _lower(scan, sink, max_bufs, fuse=False)
  if too_many and pointwise:
    ys = tree(list(scan.src), lambda left, right: [y.expand(r.shape) for y,r in zip(apply(body, pair(left, right)), right)], axis, reverse)
    return {u: ys[u.arg] for u in users[scan]}
  return {u: calls[-1] if u.op is Ops.STORE else written(dest, calls[-1]) for u,dest in dests.items()}

def lower_scans(sink:UOp, max_bufs:dict[str, int]) -> UOp:
  while scans:=[u for u in sink.toposort(enter_calls=False) if u.op is Ops.SCAN]: sink = sink.substitute(_lower(scans[0], sink, max_bufs), walk=True)
  return sink
