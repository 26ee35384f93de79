# What a device offers a kernel, and what its ops cost.
import functools
from tinygrad.device import Device
from tinygrad.helpers import MAX_KERNEL_BUFFERS, NUM_CPU_THREADS, VALIDATE_WITH_CPU, WIN, to_tuple
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.uop.ops import GroupOp, Ops, UOp
from tinygrad.uop.scan import Devices

VECTOR_FLOATS = 8
LINE_FLOATS = 16  # of a cache line
STACK_BYTES, SMALL_STACK_BYTES = 2**16, 2**10  # of a task's arrays. a thread on musl has 128 KB in all
WORK_PER_THREAD = 2**17  # elements
LAUNCH_WORK = 2**18      # ops that cost less than a launch
MAX_BUFFERS = 64         # of a kernel, on a device that names no limit

WARP = 32
MAX_GRID = 65535      # workgroups along one axis
TASKS_PER_GROUP = 128
FULL_ITEMS, FULL_GROUPS = 2**14, 512  # either fills a GPU
LOCAL_ALIGNMENT = 16  # bytes

COSTLY = {Ops.EXP2, Ops.LOG2, Ops.SIN, Ops.POW}
INT_DIVISIONS = {Ops.CDIV, Ops.CMOD, Ops.FLOORDIV, Ops.FLOORMOD}

OP_COSTS = dict.fromkeys(COSTLY, 16) | {Ops.RECIPROCAL: 4, Ops.SQRT: 4, Ops.THREEFRY: 96}

def op_cost(u:UOp) -> int: return OP_COSTS.get(u.op, 1)

def is_costly(*xs:UOp) -> bool:
  return any(u.op in COSTLY for u in UOp.sink(*xs).toposort(lambda u: u.op in GroupOp.Elementwise|GroupOp.Movement|{Ops.SINK}))

@functools.cache
def _has_avx512(arch:str) -> bool:
  return b"is wide" in ClangCompiler(arch.split(",")).compile_cached('#ifdef __AVX512F__\nchar answer[] = "is wide";\n#endif')

class Machine:
  def __init__(self, device:Devices):
    assert device is not None
    self.device, self.renderer = device, Device[to_tuple(device)[0]].renderer
    self.is_gpu = self.renderer.has_local
    self.has_grid = self.is_gpu and not VALIDATE_WITH_CPU  # a kernel that is validated runs on a CPU as well
    self.has_vectors = self._renders("Clang") or self._renders("CPULLVM")
    self.has_while = not self._renders("X86")  # its registers are not restored at the end of a pass
    self.is_webgpu = self.renderer.target.device == "WEBGPU"

  def _renders(self, name:str) -> bool: return type(self.renderer).__name__ == f"{name}Renderer"

  def threads(self, elements:int) -> int:
    return max(1, min(NUM_CPU_THREADS.value, elements // WORK_PER_THREAD)) if self.renderer.has_threads else 1

  @property
  def has_graphs(self) -> bool:
    """Without those, each launch takes Python's time."""
    return Device[to_tuple(self.device)[0]].graph is not None

  @property
  def register_bytes(self) -> int:
    """Of a CPU. ARM has twice as many as AVX2, of half the width, so a pair counts as one."""
    return 64 if _has_avx512(self.renderer.target.arch) else 32

  @property
  def small_stack(self) -> bool:
    """Windows needs probes in a stack frame of over 4 KB, and only clang for x86 emits them."""
    return WIN and not (self._renders("Clang") and self.renderer.target.arch.startswith("x86_64"))

  @property
  def stack_bytes(self) -> int: return SMALL_STACK_BYTES if self.small_stack else STACK_BYTES

  @property
  def local_bytes(self) -> int:
    """Of a workgroup. WebGPU promises less than its renderer says."""
    return min(self.renderer.shared_max, 2**14) if self._renders("WGSL") else self.renderer.shared_max

  def takes(self, buffers:int, variables:int=0) -> bool:
    """Whether a kernel may have so many arguments. A Variable takes a buffer's slot, as on Metal, but for WebGPU's uniforms."""
    from tinygrad.schedule.rangeify import DEVICE_MAX_BUFS
    most = MAX_KERNEL_BUFFERS.value or DEVICE_MAX_BUFS.get(self.renderer.target.device, MAX_BUFFERS)
    return buffers + (0 if self.is_webgpu else variables) <= most

  def can_call(self, call:UOp) -> bool: return self.takes(len(call.src[1:]), len(call.src[0].variables()))
