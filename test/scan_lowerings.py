"""Sends scans to one lowering, and checks that they went there."""
import contextlib
from unittest import mock
from tinygrad import Context, Device
from tinygrad.helpers import all_int
from tinygrad.mixin.scan import slices as slice_trace, trace
from tinygrad.schedule import loop
from tinygrad.schedule.loop import slices
from tinygrad.schedule.loop.slices import Lowering
from tinygrad.schedule.readout import plan as readout_plan
from tinygrad.schedule.scan import inline, kernel, plan, tile
from tinygrad.schedule.scan.plan import ScanSchedule, Vectors
from tinygrad.uop.ops import Ops
from test.scan_helpers import has_local

# the sizes are tiny so that short inputs cross every tile, turn, block and chunk
SCHEDULES = {
  "loop": ScanSchedule(),
  "tiled": ScanSchedule(block=6, rows=2, turn=3, width=8, workers=2),
  "chunked": ScanSchedule(chunk=6, block=6, rows=2, turn=3, width=8, workers=2),
  "simd": ScanSchedule(block=8, turn=4, workers=2, vectors=Vectors.STEPS),
  "chunked simd": ScanSchedule(chunk=16, block=16, turn=8, workers=2, vectors=Vectors.STEPS),
  "strided": ScanSchedule(block=6, rows=3, turn=2, width=2, workers=2, vectors=Vectors.STRIDED),
  "chunked strided": ScanSchedule(chunk=6, block=6, rows=8, turn=2, width=8, workers=2, vectors=Vectors.STRIDED),
  "workgroup": ScanSchedule(block=16, turn=16, group=1, run=2),
  "chunked workgroup": ScanSchedule(chunk=12, block=12, turn=6, workers=6, group=3, run=3),
}
# of a scan, and of its gradient
OF_SLICES = {"slices": (Lowering.LOOP,) * 2, "chunked slices": (Lowering.CHUNKS, Lowering.LOOP), "batched": (Lowering.TREE,) * 2}
FIXED_LENGTH = ("unrolled", "simd", "chunked simd", "strided", "chunked strided", "chunked slices")  # these take no Variable length

def lowerings(body="pointwise"):
  """Those that take a body that is a "lone" add or mul, any "pointwise" one, or one on "slices"."""
  general = ["slices", "chunked slices", "batched", "tree"]
  if body == "slices": return general
  on_cpu = ["tiled", "simd", "chunked simd", "strided", "chunked strided"]
  loops = ["loop", "chunked", *(["workgroup", "chunked workgroup"] if has_local() else on_cpu)]
  return ["pooled"] * (body == "lone") + ["unrolled", *loops, *general]

def fitted(schedule, scan, machine):
  """Keeps to what every schedule must."""
  x = scan.src[0]
  if not plan.is_sum(scan): schedule = schedule._replace(block=0)
  if machine.is_gpu: schedule = schedule._replace(rows=1, width=1)
  elif not machine.renderer.has_threads: schedule = schedule._replace(workers=1)
  # the length is a number if steps are unrolled, and the shortest chunk holds a whole turn
  n, along_steps = x.shape[scan.arg.axis], schedule.vectors is Vectors.STEPS
  if along_steps and x.max_shape[scan.arg.axis] < schedule.turn: schedule = schedule._replace(turn=2)
  fits = schedule.group or (isinstance(n, int) and not 0 < n % (schedule.chunk or n+1) < schedule.turn)
  return schedule if fits else schedule._replace(turn=1, vectors=Vectors.NONE if along_steps else schedule.vectors)

# the function that builds each lowering, under the name that its caller looks up
BUILDERS = {
  "pooled": (inline, "pooled"), "unrolled": (inline, "unrolled"), "unpooled": (tile, "spread_tiles"),
  "loop": (kernel, "serial_turn"), "tiled": (kernel, "serial_turn"), "chunked": (kernel, "_totals_kernel"),
  "workgroup": (kernel, "workgroup_turn"), "chunked workgroup": (kernel, "_totals_kernel"),
  "simd": (kernel, "simd_turn"), "chunked simd": (kernel, "_totals_kernel"),
  "strided": (tile, "through_arrays"), "chunked strided": (kernel, "_totals_kernel"),
  "slices": (loop, "one_kernel"), "chunked slices": (slices, "chunk_length"), "batched": (slices, "tree"), "tree": (trace, "tree"),
}

@contextlib.contextmanager
def forced(lowering):
  """Sends every scan that can take `lowering` to it, and fails if none did. "unpooled" is any loop that the rules plan."""
  with contextlib.ExitStack() as stack:
    def patch(module, name, fn): return stack.enter_context(mock.patch.object(module, name, side_effect=fn))
    stack.enter_context(Context(SCACHE=0))
    patch(plan, "pools", lambda scan, _: lowering == "pooled" and any(map(scan.arg.body.is_lone, (Ops.ADD, Ops.MUL))))
    patch(plan, "unrolls", lambda scan, *_: lowering == "unrolled" and scan.arg.body.pointwise and all_int(scan.src[0].shape))
    patch(readout_plan, "reads_out", lambda scan, is_compared: False)
    if lowering in SCHEDULES: patch(plan, "choose", lambda scan, machine, _: fitted(SCHEDULES[lowering], scan, machine))
    if lowering in lowerings("slices"): patch(trace, "is_pointwise", lambda _: False)
    if lowering in OF_SLICES: patch(slices, "choose_lowering", lambda _, __, for_gradient: OF_SLICES[lowering][for_gradient])
    if lowering == "tree": patch(slice_trace, "can_batch", lambda *_: False)
    builder = patch(*BUILDERS[lowering], getattr(*BUILDERS[lowering]))
    repeated = patch(loop, "repeated", loop.repeated)
    yield
    # a gradient can need more than WebGPU's 8 buffers
    assert not repeated.called or Device.DEFAULT == "WEBGPU", "a scan fell back to repeated kernels"
    assert builder.called, f"no scan took the lowering {lowering!r}"
