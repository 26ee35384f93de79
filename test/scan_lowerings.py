"""Sends scans to one lowering, and checks that they went there."""
import contextlib
from unittest import mock
from tinygrad import Context, Device
from tinygrad.helpers import all_int
from tinygrad.mixin import scan_trace
from tinygrad.schedule.scan import batch, chunks, inline, loop, plan as plans, readout, recurrence
from tinygrad.schedule.scan.plan import Plan
from tinygrad.schedule.scan.recurrence.associative import Lowering
from tinygrad.uop.ops import Ops
from test.scan_helpers import has_local

# the sizes are tiny so that short inputs cross every tile, turn, block and chunk
PLANS = {
  "loop": Plan(),
  "tiled": Plan(block=6, rows=2, turn=3, width=8, workers=2),
  "chunked": Plan(chunk=6, block=6, rows=2, turn=3, width=8, workers=2),
  "simd": Plan(block=8, turn=4, workers=2, simd=True),
  "chunked simd": Plan(chunk=16, block=16, turn=8, workers=2, simd=True),
  "strided": Plan(block=6, rows=3, turn=2, width=2, workers=2, strided=True),
  "chunked strided": Plan(chunk=6, block=6, rows=8, turn=2, width=8, workers=2, strided=True),
  "workgroup": Plan(block=8, turn=4, group=1),
  "chunked workgroup": Plan(chunk=8, block=8, turn=4, workers=6, group=3),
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

def fitted(plan, scan, ren):
  """Keeps to what every plan must."""
  x = scan.src[0]
  if not (scan.arg.body.is_lone(Ops.ADD) and x.is_floating_point()): plan = plan._replace(block=0)
  if ren.has_local: plan = plan._replace(rows=1, width=1, grid=True, once=True)
  elif not ren.has_threads: plan = plan._replace(workers=1)
  # the length is a number if steps are unrolled, and the shortest chunk holds a whole turn
  n = x.shape[scan.arg.axis]
  if plan.simd and x.max_shape[scan.arg.axis] < plan.turn: plan = plan._replace(turn=2)
  fits = plan.group or (isinstance(n, int) and not 0 < n % (plan.chunk or n+1) < plan.turn)
  return plan if fits else plan._replace(turn=1, simd=False)

# the function that builds each lowering, under the name that its caller looks up
BUILDERS = {
  "pooled": (inline, "pooled"), "unrolled": (inline, "unrolled"), "unpooled": (loop, "tile_lanes"),
  "loop": (loop, "serial_turn"), "tiled": (loop, "serial_turn"), "chunked": (chunks, "_totals_kernel"),
  "workgroup": (loop, "workgroup_turn"), "chunked workgroup": (chunks, "_totals_kernel"),
  "simd": (loop, "simd_turn"), "chunked simd": (chunks, "_totals_kernel"),
  "strided": (loop, "through_arrays"), "chunked strided": (chunks, "_totals_kernel"),
  "slices": (recurrence, "one_kernel"), "chunked slices": (batch, "chunk_length"), "batched": (batch, "tree"), "tree": (scan_trace, "tree"),
}

@contextlib.contextmanager
def forced(lowering):
  """Sends every scan that can take `lowering` to it, and fails if none did. "unpooled" is any loop that the rules plan."""
  with contextlib.ExitStack() as stack:
    def patch(module, name, fn): return stack.enter_context(mock.patch.object(module, name, side_effect=fn))
    stack.enter_context(Context(SCACHE=0))
    patch(plans, "pools", lambda scan, _: lowering == "pooled" and any(map(scan.arg.body.is_lone, (Ops.ADD, Ops.MUL))))
    patch(plans, "unrolls", lambda scan, *_: lowering == "unrolled" and scan.arg.body.pointwise and all_int(scan.src[0].shape))
    patch(readout, "reads_out", lambda scan, is_compared: False)
    if lowering in PLANS: patch(plans, "choose", lambda scan, ren, _: fitted(PLANS[lowering], scan, ren))
    if lowering in lowerings("slices"): patch(scan_trace, "is_pointwise", lambda _: False)
    if lowering in OF_SLICES: patch(batch, "choose", lambda _, __, for_gradient: OF_SLICES[lowering][for_gradient])
    if lowering == "tree": patch(scan_trace, "can_batch", lambda *_: False)
    builder = patch(*BUILDERS[lowering], getattr(*BUILDERS[lowering]))
    repeated = patch(recurrence, "repeated", recurrence.repeated)
    yield
    # a gradient can need more than WebGPU's 8 buffers
    assert not repeated.called or Device.DEFAULT == "WEBGPU", "a scan fell back to repeated kernels"
    assert builder.called, f"no scan took the lowering {lowering!r}"
