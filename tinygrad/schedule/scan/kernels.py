from tinygrad.schedule.scan import plan as plans
from tinygrad.schedule.scan.builder import Builder, Output, new_buffer
from tinygrad.schedule.scan.chunks import chunk_bases
from tinygrad.schedule.scan.epilogues import Epilogues
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.loop import Loop
from tinygrad.uop.ops import Ops, UOp

class Kernels:
  """Lowers scans to kernels of their own, with as much fused into them as a kernel's arguments allow."""
  def __init__(self, graph:Graph, max_bufs:dict[str, int]):
    self.graph, self.max_bufs, self.epilogues = graph, max_bufs, Epilogues(graph)

  def lower(self, old:UOp, scan:UOp) -> dict[UOp, UOp]|None:
    """The replacements in the graph, or None if even the leaves alone are more buffers than a kernel may take."""
    return self._lower(old, scan, fuse=True) or self._lower(old, scan, fuse=False)

  def _lower(self, old:UOp, scan:UOp, fuse:bool) -> dict[UOp, UOp]|None:
    device = scan.device or scan.arg.device
    region = self.graph.rebuild_region(self.epilogues.region(old, fuse), old, scan)
    outputs = {u: _output(new, device) for u,new in region.items() if any(user not in region for user in self.graph.users[u])}
    calls = _calls(scan, self.graph.carried(old), list(outputs.values()), device, fuse)

    if not all(plans.fits_arguments(call, device, self.max_bufs) for call in calls): return None
    return {u: calls[-1] if u.op is Ops.STORE else out.after(calls[-1]) for u,out in outputs.items()}

def _output(u:UOp, device:str|tuple[str, ...]) -> Output:
  if u.op is Ops.STORE: return Output(*u.src)
  return Output(new_buffer(u, u.shape, device), u)

def _calls(scan:UOp, leaves:list[int], outputs:list[Output], device:str|tuple[str, ...], fuse:bool) -> list[UOp]:
  """The calls that it takes to write `outputs`, in the order in which they run."""
  k, body = Builder(fuse), scan.arg.body
  plan = plans.choose(scan, plans.renderer(device), plans.is_costly(*body.results, *scan.src, *[out.value for out in outputs]))
  if plan.group or plan.simd: leaves = body.regrouped(leaves)
  calls: list[UOp] = []
  bases: dict[int, UOp] = {}
  if plan.chunk: calls, bases = chunk_bases(scan, leaves, plan, fuse, device)
  return [*calls, k.call("scan", Loop(k, scan, leaves, plan, bases).run(outputs))]
