"""For each patch, the edits that take its hooks back out of the files of earlier patches. They are applied from the last patch to the first."""
from extra._edits import Edit

_PASS = "schedule/scan/__init__.py"

UNHOOKS = {
  "overlap": (
    Edit("schedule/scan/builder.py", "Builder.call", "Call KernelInfo", "swap", 'KernelInfo(name=f"{name}_{sink.key.hex()[:8]}")'),
    Edit("mixin/compact.py", "_move", "Call KernelInfo", "swap", "KernelInfo()"),
  ),
  "cumulative": (
    Edit("schedule/scan/loop.py", "Loop.__init__", "If SumCarry", "replace", ""),
    Edit("schedule/scan/plan.py", "choose", "If is_sum", "replace", ""),
    Edit("schedule/scan/plan.py", "Plan", "AnnAssign block", "replace", ""),
    Edit("schedule/scan/chunks.py", "_totals_kernel", "Call _replace", "swap", "plan"),
  ),
  "sharded": (
    Edit("mixin/scan_graph.py", "scan", "If devices_along", "replace", ""),
  ),
  "slices": (
    Edit("mixin/scan_trace.py", "traced_scan", "If can_batch", "replace", ""),
    Edit("schedule/scan/kernels.py", "_calls", "If slice_kernel", "replace", ""),
  ),
  "inline": (
    Edit(_PASS, "lower_scans", "Assign place_scans", "replace", ""),
    Edit(_PASS, "lower_scans", "Assign Inliner", "replace", ""),
    Edit(_PASS, "lower_scans", "BoolOp inliner", "swap", "kernels.lower(old, scan) or graph.results(old, pointwise_tree(scan))"),
    Edit("schedule/scan/kernels.py", "Kernels._lower", "Assign device arg", "replace", "if (device:=scan.device) is None: return None"),
    Edit("uop/scan.py", "ScanInfo", "AnnAssign device", "replace", ""),
  ),
  "gpu": (
    Edit("schedule/scan/kernels.py", "Kernels._lower", "If device scan None return is", "after", "if plans.renderer(device).has_local: return None"),
    Edit("schedule/scan/kernels.py", "_calls", "If group", "replace", ""),
    Edit("schedule/scan/loop.py", "Loop.run", "Assign workgroup_turn", "replace", ""),
    Edit("schedule/scan/loop.py", "Loop.run", "Name take", "swap", "serial_turn"),
    Edit("schedule/scan/loop.py", "Loop._store", "IfExp only_if", "swap", "store"),
    Edit("schedule/scan/chunks.py", "_totals_kernel", "If only_if", "replace", ""),
    Edit("schedule/scan/chunks.py", "chunk_bases", "Call one_lane_each", "swap", "Plan()"),
    Edit("schedule/scan/tiles.py", "tile_lanes", "IfExp grid_launch", "swap", "k.loops(workers, kind=AxisType.THREAD) + k.loops(rounds)"),
    Edit("schedule/scan/plan.py", "choose", "IfExp _gpu_plan", "swap", "_cpu_plan(scan, p, ren, costly)"),
    *[Edit("schedule/scan/plan.py", "Plan", f"AnnAssign {field}", "replace", "") for field in ("grid", "group", "once")],
  ),
  "epilogues": (
    Edit("schedule/scan/kernels.py", "Kernels.__init__", "", "body", "self.graph, self.max_bufs = graph, max_bufs"),
    Edit("schedule/scan/kernels.py", "Kernels._lower", "Call epilogues", "swap", "list(self.graph.users[old])"),
  ),
  "tiles": (
    Edit(_PASS, "lower_scans", "Assign Kernels", "replace", ""),
    Edit(_PASS, "lower_scans", "AugAssign pointwise_tree", "replace",
         "graph.replaced |= graph.results(old, _loop(scan, [u.arg for u in graph.users[old]], max_bufs) or pointwise_tree(scan))"),
    Edit(_PASS, "", "ImportFrom Graph", "before", "from tinygrad.schedule.scan.builder import Builder"),
    Edit(_PASS, "", "ImportFrom Graph", "after", "from tinygrad.schedule.scan.serial import serial_kernel\nfrom tinygrad.uop.axis import put"),
    Edit(_PASS, "_find", "", "before", """
      def _loop(scan:UOp, wanted:list[int], max_bufs:dict[str, int]) -> dict[int, UOp]|None:
        if not isinstance(scan.device, str) or not scan.device.startswith("CPU"): return None
        k = Builder(fuse=True)
        call, results = serial_kernel(k, scan, wanted, k.loops(*put(scan.src[0].shape, scan.arg.axis, 1)))
        return results if len(call.src[1:]) <= max_bufs["CPU"] else None

      """),
  ),
  "fusion": (
    Edit(_PASS, "lower_scans", "Call copy_overwritten", "swap", "store_arguments(lowered, ours)"),
    Edit(_PASS, "_loop", "Assign Builder", "replace", """
      k, scan = Builder(), scan.replace(src=tuple(x.copy_to_device(scan.device) if x.device is None else x for x in scan.src))"""),
    Edit("schedule/scan/builder.py", "Builder.__init__", "", "replace", """
      def __init__(self):
        self.ids = itertools.count()
        self.args: dict[UOp, UOp] = {}  # the PARAM of each tensor"""),
    Edit("schedule/scan/builder.py", "Builder.read", "", "body", "return tuple(self.element(x, index) for x in tensors)"),
    Edit("mixin/scan_trace.py", "", "ImportFrom dedup", "append", ", all_int"),
    Edit("mixin/scan_trace.py", "", "ImportFrom UOp", "append", ", GroupOp"),
    Edit("mixin/scan_trace.py", "", "ImportFrom Body", "append", ", params, ScanInfo"),
    Edit("mixin/scan_trace.py", "traced_scan", "If is_pointwise", "replace", """
      plain = all(x.shape == xs[0].shape and all_int(x.shape) and isinstance(x.device, str) for x in xs)
      if plain and all(u.op in GroupOp.ALU for u in ops) and not trace.constants:
        carry, inputs = params("carry", xs, scalar=True), params("input", xs, scalar=True)
        body = Body(carry, inputs, tuple(trace(carry, inputs)))
        if all(y.shape == () for y in body.results): return ScanInfo(body, axis, reverse)(*xs)"""),
  ),
  "loop": (
    Edit("mixin/scan_graph.py", "scan", "Name traced_scan", "swap", "tree"),
    Edit("mixin/scan_graph.py", "", "ImportFrom Combine", "append", ", tree"),
  ),
}
