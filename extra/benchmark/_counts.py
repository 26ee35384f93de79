"""What the programs for a GPU would do, counted without running them. DEV is NULL:CUDA:sm_90, which needs NVRTC, or NULL:METAL."""
import collections, functools, math, os, re, subprocess, sys, tempfile, types
from typing import NamedTuple
from tinygrad import Tensor
from tinygrad.device import Compiler
from tinygrad.dtype import AddrSpace
from tinygrad.engine.realize import compile_linear, estimate_uop
from tinygrad.engine.repeat import calls_in_order
from tinygrad.runtime.support.compiler_cuda import NVRTCCompiler
from tinygrad.uop.ops import Ops, UOp
from extra.benchmark._cases import Case, inputs
from extra.benchmark._tinygrad import _program, _results

# Metal's source can be rendered anywhere, and only a Mac compiles it
if os.environ.get("DEV", "").startswith("NULL:METAL"):
  sys.modules["tinygrad.runtime.ops_metal"] = types.SimpleNamespace(MetalCompiler=Compiler)  # type: ignore[assignment]

OPS_PER_CELL = {"delta": 7, "rwkv7": 9}  # that a step needs: a gate, a product to recall, one or two to write, and one to read

class Counts:
  def __init__(self, case:Case):
    xs = [Tensor.empty(a.shape, dtype=str(a.dtype)) for a in inputs(case)]
    ys = _results(_program(case), case.grad, *xs)
    self.case, self.least_bytes = case, sum(x.nbytes() for x in xs + ys)
    self.calls = collections.Counter(calls_in_order(compile_linear(Tensor.linear_with_vars(*ys)[0]).src, lambda call: list(call.src[1:])))
    self.programs = list(dict.fromkeys(call.src[0] for call in self.calls))
    self.ours = [program for program in self.programs if program.src[0].arg.name.startswith(("scan", "radix", "place"))]

  @property
  def launches(self) -> int: return self.calls.total()

  @property
  def launches_per_step(self) -> float: return sum(n for n in self.calls.values() if n >= self.case.shape[1]) / self.case.shape[1]

  @property
  def ops_over_needed(self) -> float:
    needed = OPS_PER_CELL[self.case.kind] * math.prod(self.case.shape) * self.case.shape[-1]
    return sum(n * int(estimate_uop(call).ops) for call, n in self.calls.items()) / needed

  @property
  def bytes_over_least(self) -> float:
    """A launch counts each byte of its arguments once, however often it reads it."""
    return sum(n * int(estimate_uop(call).mem) for call, n in self.calls.items()) / self.least_bytes

  @property
  def barriers(self) -> int:
    """That a work item meets."""
    trips, total = [1], 0
    for u in (u for program in self.programs for u in program.src[1].src):
      if u.op is Ops.RANGE: trips.append(trips[-1] * (int(u.vmax) + 1))
      if u.op is Ops.END: trips.pop()
      if u.op is Ops.BARRIER: total += trips[-1]
    return total

  @property
  def states_per_item(self) -> float:
    items = min(math.prod(program.arg.global_size) * math.prod(program.arg.local_size) for program in self.ours)
    return self.case.shape[0] * self.case.shape[-1] / items

  @property
  def local_bytes(self) -> int:
    return max(sum(u.nbytes() for u in p.src[1].src if u.op is Ops.BUFFER and u.addrspace is AddrSpace.LOCAL) for p in self.programs)

  @property
  def registers(self) -> "Registers":
    """The most of any kernel of ours."""
    return Registers(*map(max, zip(*map(_registers, self.ours))))

class Registers(NamedTuple):
  used: int
  spilled: int  # bytes
  stack: int    # bytes of arrays that are indexed at run time

@functools.cache
def _registers(program:UOp) -> Registers:
  with tempfile.NamedTemporaryFile(suffix=".ptx") as ptx:
    ptx.write(NVRTCCompiler("sm_90", ptx=True).compile(next(u.arg for u in program.src if u.op is Ops.SOURCE)).rstrip(b"\0"))
    ptx.flush()
    log = subprocess.check_output(["ptxas", "-v", "-arch=sm_90", ptx.name, "-o", os.devnull], stderr=subprocess.STDOUT, text=True)
  return Registers(*[max(map(int, re.findall(rf"(\d+) {words}", log))) for words in ("registers", "bytes spill stores", "bytes stack frame")])

ROWS = {
  "ops_over_needed": [Case(kind, (4, 16, 2048, size)) for kind in ("delta", "rwkv7") for size in (64, 128)],
  "launches": [*[Case(kind, (1, 16, 2048, 128), grad=True) for kind in ("delta", "rwkv7")],
               *[Case(kind, (16, 100, 96), grad=True) for kind in ("gru", "lstm")]],
  "launches_per_step": [Case("gru", (16, 100, 256), grad=True), Case("lstm", (16, 100, 1024), grad=True)],
  "barriers": [Case("cumsum", (1024, 4096), 1)],
  "states_per_item": [Case("hmm", (32, 4096, 8))],
  "bytes_over_least": [*[Case("gla", (4, 16, 2048, size), grad=True) for size in (64, 128)], Case("scatter_reduce", (2**24,), bins=4096),
                       Case("argsort", (2**24,))],
}

if __name__ == "__main__":
  for name, case in ((name, case) for name, cases in ROWS.items() for case in cases):
    counts = Counts(case)
    print(case, name.replace("_", " "), f"{getattr(counts, name):.3g}", *(counts.registers if "CUDA" in os.environ["DEV"] else ()), sep="|")
