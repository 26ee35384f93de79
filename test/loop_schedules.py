"""Gives loops one schedule, and checks that they took it."""
import contextlib
from unittest import mock
from tinygrad import Context, Device
from tinygrad.schedule import loop
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.tasks import Workers
from tinygrad.schedule.loop import plan
from tinygrad.schedule.loop.cost import Work
from test.scan_helpers import has_local

def in_threes(of, workers, vector=None):
  """Every batch axis is split, and every reduce over one. Few sizes are multiples of 3, so tiles overlap."""
  lanes = Work(of).lanes
  tile = tuple(min(3, size) if isinstance(size, int) else 1 for size in lanes.sizes)
  return plan.LoopSchedule(lanes, tile, workers, vector if tile else None)

def _threads(): return Workers(2 if Device.default.renderer.has_threads else 1)

SCHEDULES = {
  "tiled": lambda of: in_threes(of, _threads()),
  "across lanes": lambda of: in_threes(of, _threads(), vector=0),
  "spilled": lambda of: in_threes(of, _threads()),
  "item": lambda of: in_threes(of, Workers(4)),
  "workgroup": lambda of: in_threes(of, Workers(team=8)),
}

def kernel_schedules():
  return ["item", "workgroup"] if has_local() else ["tiled", "spilled", *["across lanes"] * Machine(Device.DEFAULT).has_vectors]

def all_schedules(): return ["rules", *kernel_schedules(), "repeated"]

@contextlib.contextmanager
def scheduled(name, fits_webgpu=True):
  with contextlib.ExitStack() as stack:
    def patch(module, name, fn): return stack.enter_context(mock.patch.object(module, name, side_effect=fn))
    stack.enter_context(Context(SCACHE=0))
    if name == "repeated": patch(plan, "fits_a_kernel", lambda _: False)
    if name == "spilled": stack.enter_context(mock.patch.object(Machine, "stack_bytes", 0))
    if name in SCHEDULES: patch(plan, "choose", SCHEDULES[name])
    kernel, repeated = patch(loop, "one_kernel", loop.one_kernel), patch(loop, "repeated", loop.repeated)
    yield
    repeats = name == "repeated" or (Device.DEFAULT == "WEBGPU" and not fits_webgpu)  # whose kernels take 8 buffers
    assert kernel.called == (name != "repeated") and repeated.called == repeats, f"a loop did not take the schedule {name!r}"
