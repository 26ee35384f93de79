import functools, itertools
from dataclasses import replace
from tinygrad.codegen.opt.scan import Plan, is_costly
from tinygrad.codegen.simplify import pm_flatten_range, pm_reduce_simplify, symbolic
from tinygrad.dtype import AddrSpace, DType, dtypes
from tinygrad.helpers import ceildiv, prod, round_up
from tinygrad.schedule.indexing import apply_movement_op, broadcast_rngs
from tinygrad.uop.ops import AxisType, GroupOp, KernelInfo, Ops, UOp, consumer_map_from_toposort, graph_rewrite, sint, smin, ssimplify, to_max_shape
from tinygrad.uop.scan import apply, cut, is_lone, operands, params, put

State = dict[int, UOp]  # by leaf

def _simplify(u:UOp) -> UOp: return graph_rewrite(u, symbolic+pm_flatten_range+pm_reduce_simplify)

class Builder:
  """Builds one kernel. Reading a tensor pulls in the views, and with `fuse` the elementwise ops, that make it."""
  def __init__(self, fuse:bool): self.fuse, self.ids, self.args, self.held = fuse, itertools.count(), dict[UOp, UOp](), dict[UOp, UOp]()

  def loops(self, *sizes:sint, kind:AxisType=AxisType.LOOP) -> tuple[UOp, ...]: return tuple(UOp.range(n, next(self.ids), kind) for n in sizes)
  def scratch(self, shape:tuple[int, ...], dtype:DType, space:AddrSpace=AddrSpace.REG) -> UOp:
    return UOp.placeholder(shape, dtype, 10000+next(self.ids), space).reshape(shape)  # the low slots belong to reduces
  # through a register, or the rewrites would regroup what is fused into an input with the carry: total+(x-c) is not total+x-c
  def pin(self, u:UOp) -> UOp: return (r:=self.scratch((1,), u.dtype)).after(r.index(0).store(u)).index(0) if u.op in GroupOp.ALU else u

  def read(self, position:tuple[UOp, ...], *tensors:UOp) -> tuple[UOp, ...]:
    bare, visits = self.loops(*tensors[0].shape), list[UOp]()
    @functools.cache
    def at(u:UOp, idx:tuple[UOp, ...]) -> UOp:
      if (u:=self.held.get(u, u)).op in (Ops.CONST, Ops.RANGE) or (u.op is Ops.PARAM and u.addrspace is AddrSpace.ALU): return u
      if u.op in GroupOp.Movement:
        value = at(u.src[0], idx:=apply_movement_op(u.op, u.src[0].shape, u.marg, idx))
        return UOp.uprod(*[i.get_valid() for i in idx]).where(value, UOp.const(0, u.dtype)) if u.op is Ops.PAD else value
      # what is read at many indices, or is costly and then broadcast, gets a kernel of its own
      visits.append(u)
      if u.is_virtual or (self.fuse and visits.count(u) <= 4 and not (u.max_numel() < tensors[0].max_numel() and is_costly(u))):
        if u.op in GroupOp.Elementwise: return u.replace(src=tuple(at(s, broadcast_rngs(u, s, idx)) for s in u.src))
        if u.op is Ops.STACK: return functools.reduce(lambda y,i: (idx[0] < i).where(y, at(u.src[i], idx[1:])), range(len(u.src)), UOp.const(False))
      if u.op is Ops.REDUCE and u.is_virtual:
        return at(u.src[0], (over:=self.loops(*u.src[0].shape[:u.arg[1]], kind=AxisType.REDUCE)) + idx).reduce(*over, arg=u.arg[0])
      if u.op in (Ops.BUFFER, Ops.AFTER) and u.addrspace is AddrSpace.REG: return u.index(*idx)
      arg = self.args.setdefault(u, UOp.placeholder((u.max_numel(),), u.dtype, len(self.args), device=u.device))
      return arg.index(UOp.const(0).usum([i * prod(u.max_shape[d+1:]) for d,i in enumerate(idx)]))
    # views simplify better on bare ranges than on tile arithmetic
    return _simplify(UOp.sink(*[at(x, bare) for x in tensors])).substitute(dict(zip(bare, position))).src

  def call(self, name:str, done:UOp) -> UOp:
    used = (done:=_simplify(done)).toposort()
    args = {u: p for u,p in self.args.items() if p in used}
    slots = {p: i for i,p in enumerate(args.values())} | {v: -1 for v in used if v.op is Ops.PARAM and v.addrspace is AddrSpace.ALU}
    # the tag keeps every optimizer away from the serial loops. listing the PARAMs keeps their slots dense
    sink = done.sink(*args.values(), arg=KernelInfo(name=name), tag=1)
    return sink.substitute({p: p.replace(arg=replace(p.arg, slot=i)) for p,i in slots.items()}, walk=True).call(*args)

def _tile(lanes:tuple[int, ...], budget:int, multiple:int=1) -> tuple[int, ...]:
  """Sizes that cover about `budget` lanes, innermost first, and divide each axis as evenly as they can."""
  if not lanes: return ()
  size = min(lanes[-1], round_up(ceildiv(lanes[-1], ceildiv(lanes[-1], budget)), min(budget, multiple)))
  return (*_tile(lanes[:-1], max(1, budget // size)), size)

def pointwise_kernel(k:Builder, scan:UOp, state:list[int], writes:dict[UOp, UOp], plan:Plan, gpu:bool, bases:State, totals:bool=False) -> UOp:
  """Scans each chunk of each lane, from the previous chunk's entry in `bases` if given. Each destination in `writes` gets
  its tensor at every step, or with `totals` its leaf at the last."""
  (body, axis, reverse), shape, is_sum = scan.arg, scan.src[0].shape, is_lone(scan.arg[0], Ops.ADD) and scan.src[0].is_floating_point()

  # chunks count as lanes, and a task scans one tile of lanes. spare workers repeat the last task, and a last tile overlaps its neighbour
  lanes = put(shape, axis, ssimplify(ceildiv(shape[axis], plan.chunk)) if plan.chunk else 1)
  tile = _tile(to_max_shape(lanes[:axis+1]), plan.rows) + _tile(to_max_shape(lanes[axis+1:]), plan.width, 8)
  counts = tuple(ssimplify(ceildiv(s, t)) for s,t in zip(lanes, tile))
  rounds = ssimplify(ceildiv(prod(counts), workers:=min(plan.workers, prod(to_max_shape(counts)))))
  if gpu: launch = k.loops(rounds, kind=AxisType.GLOBAL) + k.loops(workers, kind=AxisType.LOCAL)
  else: launch = k.loops(workers, kind=AxisType.THREAD) + k.loops(rounds)
  task = (launch[0] * launch[1].src[0] + launch[1]).minimum(prod(counts)-1)
  corner = [(task // prod(counts[d+1:]) % counts[d] * tile[d]).minimum(lanes[d]-tile[d]).maximum(0) for d in range(len(shape))]
  corner = [c & (2**int(c.vmax).bit_length()-1) for c in corner]  # changes nothing, but shows clang that an index needs no sign extension
  carry = {i: k.scratch(tile, scan.src[max(i, 0)].dtype) for i in ([0, -1] if is_sum else state)}
  def each_lane(*deps:UOp) -> tuple[tuple[UOp, ...], tuple[UOp, ...], State]:
    lane = k.loops(*map(smin, lanes, tile))
    return lane, tuple(map(UOp.add, corner, lane)), {i: r.after(*deps, *lane).index(*lane) for i,r in carry.items()}

  # a carry starts from its base. a float sum keeps the base apart, in carry[-1], and counts from zero
  lane, idx, cells = each_lane(*launch)
  firsts = {i: k.read(put(idx, axis, (idx[axis]-1).maximum(0)), base)[0] for i,base in bases.items()}
  if is_sum and bases: firsts = {-1: (idx[axis] > 0).where(firsts[0], 0)}
  ready = UOp.group(*[cell.store(firsts.get(i, int(not is_sum))) for i,cell in cells.items()]).end(*lane)

  # the turns are aligned with the end of the axis, so the first ones may start before its head
  turn, = k.loops(turns:=ssimplify(ceildiv(plan.chunk or shape[axis], plan.turn)))
  lane, idx, cells = each_lane(ready, turn)
  start = ((idx[axis] - lanes[axis]) * turns + turn) * plan.turn + shape[axis]
  restarts = turn % (plan.block // plan.turn) < 1 if is_sum and plan.block and not plan.chunk else (turn < 1) & (is_sum or totals)
  follows, kept = (start > 0) & ~restarts, {-1: cells[-1] + ((start > 0) & restarts).where(cells[0], 0)} if is_sum else {}
  def read(t:UOp, *tensors:UOp) -> tuple[UOp, ...]: return k.read(put(idx, axis, shape[axis]-1-t if reverse else t), *tensors)
  def join(left:State, right:State, cond:UOp) -> State:
    ys = apply(body, [side.get(i, y.const_like(0)) for i,y in enumerate(body.src) for side in (left, right)])
    return {i: cond.where(ys[i], right[i]) for i in state}
  if plan.group:
    # Sklansky's network in local memory: at each level the upper half of a span joins the last value of the lower half
    item, level = k.loops(plan.turn, kind=AxisType.LOCAL) + k.loops(plan.turn.bit_length()-1)
    shared, xs = {i: k.scratch((plan.turn,), scan.src[i].dtype, AddrSpace.LOCAL) for i in state}, read(t:=(start+item).maximum(0), *scan.src)
    def local(at:UOp, *deps:UOp) -> State: return {i: r.after(*deps).index(at) for i,r in shared.items()}
    filled = UOp.group(*[cell.store(xs[i]) for i,cell in local(item, ready, turn).items()])
    middle = item // (half:=UOp.const(1, dtypes.int) << level.cast(dtypes.int)) * half
    ys = join(local((middle-1).clamp(0, plan.turn-1), filled, level), local(item, filled, level), start + middle > 0)
    scanned = UOp.group(*[cell.store(ys[i]) for i,cell in local(item.valid((item & half) > 0), filled, level).items()]).end(level)
    steps, launch = {t: join(cells, local(item, scanned), follows)}, (*launch, item)
    kept |= join(cells, local(UOp.const(plan.turn-1), scanned), follows)
  else:
    steps, last = {}, cells
    for j in range(plan.turn):
      steps[t] = last = join(last, dict(enumerate(map(k.pin, read(t:=start.maximum(0)+j, *scan.src)))), follows | (j > 0))
    # a turn that starts before the head is moved up to it, and hands on the step at which it should have ended
    kept |= {i: (start < 0).where(list(steps.values())[scan.src[0].max_shape[axis] % plan.turn - 1][i], last[i]) for i in state}

  stores = [cells[i].store(y) for i,y in kept.items()]
  for t,ys in steps.items() if not totals else ():
    results = {read(t, scan.gettuple(i))[0]: kept[-1] + y if is_sum else y for i,y in ys.items()}
    stores += [UOp.store(*read(t, dest, y)).substitute(results, walk=True) for dest,y in writes.items()]
  done = UOp.group(*stores).end(turn, *lane)
  if totals:
    lane, idx, cells = each_lane(done)
    done = UOp.group(*[k.read(idx, dest)[0].store(cells[y.arg]) for dest,y in writes.items()]).end(*lane)
  return k.call("scan_totals" if totals else "scan", done.end(*launch))

def slice_kernel(k:Builder, scan:UOp, state:list[int], writes:dict[UOp, UOp]) -> UOp:
  """Runs a body of any shape as one serial loop, with its reduces and shared values held on the stack. So are exp and log, so that they vectorize."""
  (body, axis, reverse), n, slices = scan.arg, scan.src[0].shape[scan.arg[1]], operands(scan.src, scan.arg[1], pointwise=False)
  def assign(dest:UOp, value:UOp) -> UOp: return UOp.store(*k.read(idx:=k.loops(*dest.shape), dest, value)).end(*idx)
  def current(x:UOp) -> UOp: return cut(x, axis, n-1-t if reverse else t, 1)
  carry = {i: k.scratch(slices[2*i].max_shape, slices[2*i].dtype) for i in state}
  ready = [assign(r, r.const_like(1)) for r in carry.values()]
  done = t = k.loops(n)[0]
  k.held = {slices[2*i]: r.after(t, *ready) for i,r in carry.items()} | dict(zip(slices[1::2], map(current, scan.src)))
  ys = {i: (t > 0).where(body.src[i], slices[2*i+1]) for i in state}
  for u,users in consumer_map_from_toposort(UOp.sink(*ys.values()).toposort()).items():
    if u in ys.values() or u.op in (Ops.REDUCE, Ops.EXP2, Ops.LOG2) or (len(users) > 1 and u.base.op is not Ops.PARAM and params(u)):
      k.held[u] = (r:=k.scratch(u.max_shape, u.dtype)).after(done:=assign(r.after(done, t), u))
  k.held |= {scan.gettuple(i): y.expand(scan.src[i].shape) for i,y in ys.items()}
  ends = [assign(r.after(done), ys[i]) for i,r in carry.items()] + [assign(current(dest), current(y)) for dest,y in writes.items()]
  return k.call("scan_slices", UOp.group(*ends).end(t))
