# Gives each large matmul on a CPU a kernel of ours, with the ops that follow it.
import functools
from dataclasses import replace
from typing import NamedTuple
from tinygrad.dtype import dtypes
from tinygrad.helpers import BEAM, NOOPT, getenv, prod, to_tuple
from tinygrad.renderer import Estimates
from tinygrad.schedule.fuse.graph import Graph, find
from tinygrad.schedule.kernel.builder import Builder, Index, Reader, new_buffer, simplify, written_by
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.matmul import CPU_MATMUL, Matmul
from tinygrad.schedule.kernel.statements import Assign, emit
from tinygrad.schedule.kernel.tasks import Workers, spilled, spread_tiles
from tinygrad.schedule.kernel.vector import length_of, loads, stride, trips
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.product import product_of

READ_COST = 16         # of an element of an operand, in multiply-adds
LARGE = 2**20          # multiply-adds
SHORTEST = 8           # of the depth, and of the longer side
GROWTH = 4             # beyond which a value is far larger than what it is made of
MOST_PADDED = 1.5      # times its tensor. an operand that is larger repeats elements
USES_OF_A_COPY, USES_OF_A_GATHER = 8, 64  # of each element of an operand, that pay for storing it, or for packing it out of order
HUGE = 2**24           # elements
MULTIPLY_ADDS_PER_ELEMENT = 8  # that take as long as an element of a pointwise scan
ORDINARY = "ordinary"  # the tag of one that was left to stock, which may then split it
VIEWS = {Ops.RESHAPE, Ops.PERMUTE, Ops.SHRINK}

class _Kernel(NamedTuple):
  call: UOp
  tensors: list[UOp]  # that it was built for. any other argument is its scratch

def is_enabled() -> bool: return bool(CPU_MATMUL and not (BEAM or NOOPT or getenv("JITBEAM")))

def matmul_settings() -> bytes:
  """What a step's matmuls depend on, and what the others do."""
  return bytes([bool(CPU_MATMUL), is_enabled()])

def is_large_matmul(reduce:UOp) -> bool:
  if product_of(reduce) is None or reduce.tag == ORDINARY or reduce.src[0].max_numel() * (1 + READ_COST) < LARGE or not is_enabled(): return False
  if reduce.device is None or not to_tuple(reduce.device)[0].startswith("CPU") or not Machine(reduce.device).has_vectors: return False
  return _MatmulCall(reduce, reduce, new_buffer(reduce, reduce.shape, reduce.device)).is_large()

def lower_matmuls(sink:UOp) -> UOp:
  if not (matmuls:=set(filter(is_large_matmul, find(sink, {Ops.REDUCE})))): return sink
  graph = Graph(sink, anchors=matmuls)
  needed, built = _needed(graph), dict[Assign, _Kernel]()
  for reduce in graph.in_order(Ops.REDUCE): graph.replaced |= _lower(graph, reduce, needed, built) or {reduce: graph.rebuild(reduce).rtag(ORDINARY)}
  return graph.rebuild(sink)

def _lower(graph:Graph, reduce:UOp, needed:dict[UOp, int], built:dict[Assign, _Kernel]) -> dict[UOp, UOp]:
  """Takes the longest epilogue that leaves it a matmul. Nothing, if stock would compute or store far less."""
  region, ends = _epilogue(graph, reduce)
  if _is_reduced_unstored(graph, reduce, region[-1]): return {}
  new = graph.rebuild_region(region[1:], reduce, reduce.replace(src=tuple(map(graph.rebuild, reduce.src))))
  for end in reversed(ends):
    value = new[end].src[-1] if end.op in (Ops.STORE, Ops.CONTIGUOUS) else new[end]
    if end.op is not Ops.STORE and needed[end] * GROWTH < end.max_numel(): return {}
    dest = new[end].src[0] if end.op is Ops.STORE else new_buffer(value, value.shape, reduce.device)
    if (call:=_MatmulCall(new[reduce], value, dest).call(built)) is None: continue
    return {end: call if end.op is Ops.STORE else written_by(dest, call)}
  return {}

# ***** what follows a matmul *****

def _epilogue(graph:Graph, reduce:UOp) -> tuple[list[UOp], list[UOp]]:
  """The nodes that can run in its kernel, and those of them that the kernel could end with."""
  region, ends = [reduce], [reduce]
  while region[-1].op not in (Ops.STORE, Ops.CONTIGUOUS):
    user, *others = graph.users[end:=region[-1]]
    is_last = user.op is Ops.CONTIGUOUS or (user.op is Ops.STORE and user.src[1] is end and graph.joins(user, {end}, reduce, fuse=False))
    if not (more:=[user] if not others and (user.op in VIEWS or is_last) else graph.elementwise_after(reduce, end)): break
    region += more
    if more[-1].op not in (Ops.RESHAPE, Ops.PERMUTE): ends.append(more[-1])
  return region, ends

def _needed(graph:Graph) -> dict[UOp, int]:
  """At most how many elements of each value are used. Stock's kernels compute no others."""
  def read_by(user:UOp, u:UOp) -> int:
    if user.op is Ops.REDUCE: return needed[user] * prod(u.max_shape[:user.arg[1]])
    return needed[user] if user.op in GroupOp.Elementwise|GroupOp.Movement else u.max_numel()
  needed: dict[UOp, int] = {}
  for u,users in reversed(graph.users.items()):
    if u._shape is None: continue
    needed[u] = min(sum(read_by(v, u) for v in users), u.max_numel())
  return needed

def _is_reduced_unstored(graph:Graph, reduce:UOp, end:UOp) -> bool:
  """Stock's kernel never stores a product that is only reduced again, as the distances between two sets of points often are."""
  if end.max_numel() <= max(HUGE, GROWTH * _stored_elements(reduce.src[0])): return False
  while len(graph.users[end]) == 1 and (end:=next(iter(graph.users[end]))).op in GroupOp.Movement: pass
  return end.op is Ops.REDUCE and end is not reduce

def _stored_elements(x:UOp) -> int:
  """Of the buffers and reduces that `x` is made of."""
  computed = UOp.sink(x).toposort(lambda u: u.op in GroupOp.Elementwise|GroupOp.Movement|{Ops.STACK, Ops.SINK})
  return sum(s.max_numel() for s in {s for u in computed for s in u.src if s not in computed and s.device is not None})

# ***** its kernel *****

class _OperandReader(Reader):
  """Computes the product and casts. Any other op on an operand would be repeated for each tile."""
  def __init__(self, k:Builder, product:UOp|None):
    super().__init__(k, size=0)
    self.product = product

  def _fuses(self, u:UOp) -> bool: return u is self.product or (u.op is Ops.CAST and u.src[0].dtype not in dtypes.weaks)

class _ResultReader(Reader):
  def __init__(self, k:Builder, reduce:UOp, value:UOp):
    super().__init__(k, value.max_numel())
    self.reduce, self.operands = reduce, _OperandReader(k, product_of(reduce))

  def _at(self, u:UOp, index:Index) -> UOp: return self.operands._reduce(u, index) if u is self.reduce else super()._at(u, index)

class _MatmulCall:
  """Stores `value`, which is made of `reduce`, in `dest`."""
  def __init__(self, reduce:UOp, value:UOp, dest:UOp):
    self.k = Builder(Machine(reduce.device), fuse=True)
    reader, index = _ResultReader(self.k, reduce, value), self.k.loops(*dest.shape)
    target, new = simplify(UOp.sink(reader.at(dest, index), reader.at(value, index))).src
    self.assign = Assign(target, new, tuple(r for r in index if r.vmax > 0 or r in target.ranges))
    self.matmul = Matmul.of(self.k, self.assign)

  @functools.cached_property
  def work(self) -> int:
    assert self.matmul is not None
    rows, columns, depth = self.matmul.sizes
    return trips(*self.matmul.store.axes) * depth * (rows * columns + READ_COST * (rows + columns))

  def is_large(self) -> bool:
    if (m:=self.matmul) is None or self.work < LARGE: return False
    return min(m.sizes.longer, m.sizes.depth) >= SHORTEST and self._suits(m) and self._suits(m.transposed())

  def _suits(self, m:Matmul) -> bool:
    """Whether its left operand does. Stock's kernel runs its vectors along any axis, and computes on its way what this one would have to store."""
    if len(found:=loads(m.left)) != 1: return False
    tensor = next(x for x,param in self.k.args.items() if param is found[0].src[0])
    if trips(*m.left.ranges) > MOST_PADDED * tensor.max_numel(): return False
    if 1 not in (stride(found[0], m.row), stride(found[0], m.depth)) and m.sizes.columns < USES_OF_A_GATHER and m.sizes.rows > 1: return False
    if tensor.op not in GroupOp.Elementwise: return True
    return m.sizes.columns >= USES_OF_A_COPY and tensor.max_numel() <= GROWTH * _stored_elements(tensor)

  def call(self, built:dict[Assign, _Kernel]) -> UOp|None:
    """The layers of a model share what is `built`."""
    if (m:=self.matmul) is None or m.sizes.longer == 1: return None
    tensors = list(self.k.args)
    if self.assign not in built: built[self.assign] = _Kernel(self._build(m), tensors)
    if not self.k.machine.can_call(call:=built[self.assign].call): return None
    own = dict(zip(built[self.assign].tensors, tensors))
    return call.replace(src=(call.src[0], *[own[x] if x in own else new_buffer(x, x.shape, x.device).base for x in call.src[1:]]))

  def _build(self, m:Matmul) -> UOp:
    k, threads = self.k, self.k.machine.threads(self.work // MULTIPLY_ADDS_PER_ELEMENT)
    tasks = m.in_dots(k) if m.is_dots else m.in_blocks(k, threads)
    tiling = spread_tiles(k, tuple(map(length_of, tasks.counters)), (1,) * len(tasks.counters), Workers(threads))
    stored_bytes = sum(x.max_numel() * x.element_size() for x in k.args)
    done = spilled(k, emit(k, tasks.body, tiling.launch.loops), k.machine.stack_bytes, tiling.launch.loops[0])
    call = k.call("matmul", done.substitute(dict(zip(tasks.counters, tiling.corner)), walk=True))
    # counted from its loops, those that are cut short would count in full
    estimates = Estimates(ops=2 * trips(*m.store.axes) * prod(m.sizes), lds=stored_bytes, mem=stored_bytes)
    return call.replace(src=(call.src[0].replace(arg=replace(call.src[0].arg, estimates=estimates)), *call.src[1:]))
