# With too few lanes for its threads, each would stream all of a step's weights. So the threads share each matmul, as a kernel that is
# repeated. What lies between the matmuls is a loop of one step, which runs in vectors.
from tinygrad.helpers import ceildiv, dedup, prod
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.loop.cost import Work
from tinygrad.schedule.loop.wide import may_repeat, weight_bytes, weight_of
from tinygrad.schedule.matmul import is_enabled
from tinygrad.uop.loop import Input, Keep, Loop, Output
from tinygrad.uop.ops import UOp
from tinygrad.uop.product import product_of
from tinygrad.uop.scan import stand_in

SHARED_BYTES = 2**20  # of weights, from which sharing pays with one lane to a thread. with n lanes it takes n*n times as many

def should_share(loop:Loop) -> bool:
  if (nbytes:=weight_bytes(loop)) < SHARED_BYTES or not may_repeat(loop): return False
  if not is_enabled() or isinstance(loop.device, tuple) or not (machine:=Machine(loop.device)).has_vectors: return False
  if (threads:=machine.threads(nbytes)) == 1: return False
  return nbytes >= SHARED_BYTES * ceildiv(prod(Work(loop).sizes), threads)**2

def in_stages(loop:Loop) -> Loop:
  """A value's stage is the most matmuls on a path to it."""
  products = {u: product for u in loop.varying if weight_of(loop, u) is not None and (product:=product_of(u)) is not None}
  stages: dict[UOp, int] = {}
  for u in loop.varying: stages[u] = max((stages.get(s, 0) for s in u.src), default=0) + (u in products)
  needed = dedup(x.base for x in (*[s for product in products.values() for s in product.src], *loop.values) if x.base in loop.varying)
  ready = {p: p for p in loop.params}
  for stage in range(max(stages.values()) + 1):
    ready |= {u: u.substitute(ready, walk=True) for u in products if stages[u] == stage}
    ready |= _one_step(loop, [u for u in needed if stages[u] == stage and u not in ready], ready)
  return loop.substitute(ready)

def _one_step(loop:Loop, values:list[UOp], ready:dict[UOp, UOp]) -> dict[UOp, UOp]:
  params = {u: stand_in(u, loop.device) for u in ready}
  inputs = tuple(Input(param, ready[u].unsqueeze(0)) for u,param in params.items())
  step = Loop((), inputs, tuple(Output(Keep.EVERY, y) for y in values), 1, False, loop.device, outside=loop.outside).substitute(params).pruned()
  return {u: y.squeeze(0) for u,y in zip(values, step.results())} if values else {}
