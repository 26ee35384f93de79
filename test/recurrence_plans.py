"""Sends recurrences to one plan, and checks that they went there."""
import contextlib
from unittest import mock
from tinygrad import Context, Device
from tinygrad.schedule.scan import recurrence
from tinygrad.schedule.scan.plan import is_clang
from tinygrad.schedule.scan.recurrence import plan as plans
from test.scan_helpers import has_local

def _in_threes(plan):
  """Few sizes are multiples of 3, so tiles overlap."""
  return plan._replace(tile=tuple(min(3, size) if isinstance(size, int) else 1 for size in plan.lanes.sizes))

def _on_threads(plan): return _in_threes(plan)._replace(launch=plan.launch._replace(workers=2 if Device.default.renderer.has_threads else 1))

CHANGES = {
  "tiled": lambda plan: _on_threads(plan)._replace(vector=None),
  "across lanes": lambda plan: _on_threads(plan)._replace(vector=0 if plan.tile else None),
  "spilled": lambda plan: _on_threads(plan)._replace(private_bytes=0),
  "item": lambda plan: plan._replace(items=0, launch=plan.launch._replace(workers=4)),
  "workgroup": lambda plan: plan._replace(items=8, launch=plan.launch._replace(workers=1)),
}

def all_plans():
  on_cpu = ["tiled", "spilled", *["across lanes"] * is_clang(Device.default.renderer)]
  return ["rules", *(["item", "workgroup"] if has_local() else on_cpu), "repeated"]

@contextlib.contextmanager
def planned(name, fits_webgpu=True):
  with contextlib.ExitStack() as stack:
    def patch(module, name, fn): return stack.enter_context(mock.patch.object(module, name, side_effect=fn))
    stack.enter_context(Context(SCACHE=0))
    if name == "repeated": patch(plans, "fits_a_kernel", lambda _: False)
    if name in CHANGES: patch(plans, "choose", lambda r, ren, choose=plans.choose: CHANGES[name](choose(r, ren)))
    kernel, repeated = patch(recurrence, "one_kernel", recurrence.one_kernel), patch(recurrence, "repeated", recurrence.repeated)
    yield
    repeats = name == "repeated" or (Device.DEFAULT == "WEBGPU" and not fits_webgpu)  # whose kernels take 8 buffers
    assert kernel.called and repeated.called == repeats, f"a scan did not take the plan {name!r}"
