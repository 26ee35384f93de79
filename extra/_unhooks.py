"""For each patch, the edits that take its hooks back out of the files of earlier patches. They are applied from the last patch to the first."""
from extra._edits import Edit

def _remove(file:str, scope:str, node:str) -> Edit: return Edit(file, scope, node, "replace", "")

PASS, KERNELS, BUILDER, LOOP, PLAN, CHUNKS = (f"schedule/scan/{name}.py" for name in ("__init__", "kernels", "builder", "loop", "plan", "chunks"))
TILES, LANES, TURN = (f"schedule/scan/{name}.py" for name in ("tiles", "lanes", "turn"))
READOUT, JOB, JOBS, ORDER, PROBLEM, READOUT_PLAN, READOUT_KERNEL = (
  f"schedule/scan/readout/{name}.py" for name in ("__init__", "job", "jobs", "order", "problem", "plan", "kernel"))
RECURRENCE, STEP_KERNEL = (f"schedule/scan/recurrence/{name}.py" for name in ("__init__", "kernel"))
TRACE, INDEX_PASS = "mixin/scan_trace.py", "schedule/index/__init__.py"
NO_PROMISE = Edit(BUILDER, "Builder.call", "Assign KernelInfo", "replace", 'info = KernelInfo(name=f"{name}_{sink.key.hex()[:8]}", aligned=False)')

UNHOOKS = {
  "index-gpu": (
    Edit(INDEX_PASS, "_scatter", "Call scatter_by_runs", "swap", "one_hot(fixed)"),
    Edit(INDEX_PASS, "", "ImportFrom with_one_pick_axis", "after", "from tinygrad.uop.one_hot import one_hot"),
  ),
  "sort": (
    _remove(INDEX_PASS, "pm_lower", "Tuple ARGSORT"),
    _remove("schedule/index/plan.py", "fuses", "If ARGSORT"),
    _remove("schedule/multi_index.py", "_sharded", "If ARGSORT"),
    _remove("uop/one_hot.py", "one_hot", "If ARGSORT"),
    _remove("uop/index.py", "IndexInfo.shard_axis", "If ARGSORT"),
    _remove("uop/index.py", "IndexInfo", "AnnAssign bits"),
  ),
  "index-in-place": (
    Edit(INDEX_PASS, "lower_index_ops", "Call write_in_place", "swap", "lowered"),
  ),
  "index": (
    _remove("mixin/scan_operands.py", "unshield", "If in_a_step"),
    _remove("schedule/scan/recurrence/prepare.py", "pm_plain", "Tuple in_a_step"),
  ),
  "slices": (
    _remove(TRACE, "traced_scan", "If can_batch"),
  ),
  "stretches": (
    _remove("mixin/recurrence_gradient.py", "_backward", "If in_stretches"),
  ),
  "step-simd": (
    _remove(STEP_KERNEL, "_Kernel.__init__", "Assign Vectorizer"),
    _remove(STEP_KERNEL, "_Kernel._fit", "If vectorizer"),
    _remove(STEP_KERNEL, "_Kernel.call", "Assign prologue"),
  ),
  "step-kernel": (
    _remove(RECURRENCE, "lower_recurrence", "For one_kernel"),
    _remove(RECURRENCE, "_Destination.given", ""),
  ),
  "batch-axes": (
    Edit("uop/recurrence.py", "RecurrenceInfo.shard_axis", "", "body", "return None"),
  ),
  "sequential": (
    _remove(PASS, "lower_scans", "Assign blank_unused_sources"),
    _remove(PASS, "lower_scans", "If lower_recurrence"),
  ),
  "replay": (
    Edit(READOUT, "fuse_readouts", "NamedExpr unsliced pm_unslice", "swap", "sink"),
    Edit(READOUT, "fuse_readouts", "Attribute unsliced substitute", "swap", "sink.substitute"),
    _remove(READOUT, "_Lowering.__init__", "Assign saving"),
    Edit(READOUT, "_Lowering.replacements", "", "body",
         "return {old: new for job in self.jobs if (built:=self._build(job)) for old,new in built.replaced.items()}"),
    Edit(READOUT, "_Lowering._build", "IfExp _build_in_halves", "swap", "None"),
    *[_remove(JOB, "Job", f"AnnAssign {field}") for field in ("replays", "saves", "checkpoints", "replay_vector")],
    Edit(JOB, "Job.scans", "IfExp", "swap", "[self.scan]"),
    Edit(ORDER, "Order.made_by", "BinOp saves", "swap", "_union(self.bit[r.node] for r in job.readouts)"),
    _remove(JOBS, "Jobs.add", "If _add_replayed"),
    _remove(PROBLEM, "Problem.__init__", "If replays"),
    _remove(READOUT_PLAN, "_cpu_cells", "If replays"),
    _remove(READOUT_PLAN, "_gpu_plan", "If replays"),
    _remove(READOUT_PLAN, "_gpu_plan", "If saves"),
    Edit(READOUT_PLAN, "_merit", "Tuple replay_vector", "swap", "suits_streams, fills_a_register, is_contiguous, -folds, p.sizes[d]"),
    _remove(READOUT_KERNEL, "Built", "AnnAssign checkpoints"),
    _remove(READOUT_KERNEL, "_Kernel.__init__", "Assign Replay"),
    _remove(READOUT_KERNEL, "_Kernel.build", "If replay"),
    _remove(READOUT_KERNEL, "_Kernel.build", "Assign saves"),
    Edit(READOUT_KERNEL, "_Kernel.build", "Call Built", "swap", "Built([*calls, call], replaced)"),
    Edit(READOUT_KERNEL, "_Kernel._reader", "", "body", "return self.reader.but({self.scan.gettuple(i): {0: y} for i,y in results.items()})"),
  ),
  "readout-epilogues": (
    Edit(READOUT, "_Lowering.__init__", "Call with_epilogues", "swap", "[*jobs.first.values(), *jobs.second]"),
  ),
  "staging": (
    _remove(READOUT_KERNEL, "_Kernel.__init__", "Assign Stager"),
    *[_remove(READOUT_KERNEL, "_Kernel.build", node) for node in ("Assign stage", "AugAssign staged", "AugAssign prologue")],
  ),
  "maxima": (
    _remove(PASS, "lower_scans", "Assign store_maximized"),
  ),
  "readout": (
    _remove(PASS, "lower_scans", "Assign fuse_readouts"),
  ),
  "strided": (
    _remove(LOOP, "Loop._turn", "If strided"),
    _remove(LOOP, "Loop.__init__", "Assign StridedTiling"),
    Edit(LOOP, "Loop.__init__", "Assign tile_lanes", "replace", "self.tiling = tile_lanes(k, scan.src[0].shape, scan.arg.axis, plan)"),
    _remove(PLAN, "_cpu_plan", "If _strided_plan"),
    _remove(PLAN, "Plan", "AnnAssign strided"),
  ),
  "simd": (
    _remove(BUILDER, "Builder.call", "Assign guard_divisions"),
    _remove(LOOP, "Loop._take", "If simd"),
    _remove(LOOP, "Loop._turn", "If simd"),
    _remove(TURN, "Step", "AnnAssign loops"),
    Edit(KERNELS, "_calls", "BoolOp simd", "swap", "plan.group"),
    _remove(LANES, "Tiling", "AnnAssign vectorize"),
    Edit(LANES, "Tiling.each_lane", "", "body", """
      loops = k.loops(*map(smin, self.lanes, self.tile))
      return Lane(loops, tuple(map(UOp.add, self.corner, loops)), after)"""),
    Edit(TILES, "tile_lanes", "Call vectorize", "swap", "spread_tiles(k, lanes, tile, plan)"),
    _remove(PLAN, "_cpu_plan", "If _simd_plan"),
    Edit(PLAN, "_cpu_plan", "Call _replace", "swap", "plan"),
    Edit(PLAN, "_in_blocks", "IfExp simd BLOCK max turn", "swap", "max(1, BLOCK // plan.turn)"),
    *[_remove(PLAN, "Plan", f"AnnAssign {field}") for field in ("simd", "vectorize")],
  ),
  "sums": (
    _remove(LOOP, "Loop.run", "If _run_blocks"),
    _remove(LOOP, "Loop.__init__", "If SumCarry"),
    Edit(LOOP, "Loop._stores", "Call carry results", "swap", "step.state"),
    _remove("schedule/scan/carry.py", "Carry.results", ""),
    _remove(PLAN, "choose", "Assign plan costly"),
    Edit(PLAN, "choose", "IfExp is_sum", "swap", "_gpu_plan(scan, p, ren) if ren.has_local else _cpu_plan(scan, p, ren, costly)"),
    _remove(PLAN, "Plan", "AnnAssign block"),
    Edit(CHUNKS, "_totals_kernel", "Call carry results", "swap", "loop.carry.load(lane)"),
    _remove(CHUNKS, "chunk_bases", "If with_errors"),
  ),
  "sharded": (
    _remove("mixin/scan_graph.py", "scan", "If scan_across_devices"),
  ),
  "placement": (
    _remove(PASS, "lower_scans", "Assign place_scans"),
    Edit(KERNELS, "Kernels._lower", "Assign device arg", "replace", "if (device:=scan.device) is None: return None"),
    _remove("uop/scan.py", "ScanInfo", "AnnAssign device"),
  ),
  "inline": (
    _remove(PASS, "lower_scans", "Assign Inliner"),
    Edit(PASS, "lower_scans", "BoolOp inliner", "swap", "kernels.lower(old, scan) or graph.results(old, pointwise_tree(scan))"),
  ),
  "gpu": (
    Edit(KERNELS, "Kernels._lower", "If device scan None return is", "after", "if plans.renderer(device).has_local: return None"),
    _remove(KERNELS, "_calls", "If group"),
    Edit(LOOP, "Loop._turn", "Attribute _take", "swap", "serial_turn"),
    _remove(LOOP, "Loop._stores", "Return only_if"),
    Edit(LOOP, "Loop._stores", "Assign stores", "replace",
         "return [UOp.store(*turn.read(step.position, out.dest, out.value)).substitute(results, walk=True) for out in outputs]"),
    _remove(TURN, "Step", "AnnAssign owned"),
    Edit(TURN, "serial_turn", "Call Step", "swap", "Step(position, state)"),
    _remove(LANES, "Tiling", "AnnAssign owned"),
    Edit(TILES, "spread_tiles", "Call Tiling", "swap", "Tiling(lanes, tile, launch.loops, tuple(map(_unsigned, corner)))"),
    Edit(TILES, "spread_tiles", "IfExp grid_launch", "swap", "thread_launch(k, rounds, workers)"),
    _remove(CHUNKS, "_totals_kernel", "If only_if"),
    Edit(CHUNKS, "chunk_bases", "Call one_lane_each", "swap", "Plan()"),
    Edit(CHUNKS, "chunk_bases", "Call tuple owned", "swap", "tiling.corner"),
    Edit(PLAN, "choose", "IfExp _gpu_plan", "swap", "_cpu_plan(scan, p, ren, costly)"),
    *[_remove(PLAN, "Plan", f"AnnAssign {field}") for field in ("grid", "group", "once")],
  ),
  "epilogues": (
    Edit(KERNELS, "Kernels.__init__", "", "body", "self.graph, self.max_bufs = graph, max_bufs"),
    Edit(KERNELS, "Kernels._lower", "Call epilogues", "swap", "list(self.graph.users[old])"),
    Edit(KERNELS, "Kernels._lower", "IfExp STORE", "swap", "out.after(calls[-1])"),
    _remove(KERNELS, "_output", "If STORE"),
  ),
  "tiles": (
    NO_PROMISE,
    _remove(PASS, "lower_scans", "Assign Kernels"),
    Edit(PASS, "lower_scans", "BoolOp kernels", "swap",
         "graph.results(old, _loop(scan, [u.arg for u in graph.users[old]], max_bufs) or pointwise_tree(scan))"),
    Edit(PASS, "", "ImportFrom Graph", "before", "from tinygrad.schedule.scan.builder import Builder"),
    Edit(PASS, "", "ImportFrom UPat", "before", "from tinygrad.schedule.scan.serial import serial_kernel\nfrom tinygrad.uop.axis import put"),
    Edit(PASS, "_find", "", "before", """
      def _loop(scan:UOp, wanted:list[int], max_bufs:dict[str, int]) -> dict[int, UOp]|None:
        if not isinstance(scan.device, str) or not scan.device.startswith("CPU"): return None
        k = Builder(fuse=True)
        call, results = serial_kernel(k, scan, wanted, k.loops(*put(scan.src[0].shape, scan.arg.axis, 1)))
        return results if len(call.src[1:]) <= max_bufs["CPU"] else None

      """),
  ),
  "broadcast": (
    Edit(TRACE, "", "ImportFrom dedup", "append", ", all_int"),
    Edit(TRACE, "", "ImportFrom UOp", "append", ", GroupOp"),
    Edit(TRACE, "", "ImportFrom Body", "append", ", params, ScanInfo"),
    Edit(TRACE, "traced_scan", "If is_pointwise", "replace", """
      plain = all(x.shape == xs[0].shape and all_int(x.shape) and isinstance(x.device, str) for x in xs)
      if plain and all(u.op in GroupOp.ALU for u in ops) and not trace.constants:
        carry, inputs = params("carry", xs, scalar=True), params("input", xs, scalar=True)
        body = Body(carry, inputs, tuple(trace(carry, inputs)))
        if all(y.shape == () for y in body.results): return ScanInfo(body, axis, reverse)(*xs)"""),
  ),
  "fusion": (
    Edit(PASS, "lower_scans", "Call copy_overwritten", "swap", "store_arguments(lowered, ours)"),
    Edit(PASS, "_loop", "Assign Builder", "replace", """
      k = Builder()
      scan = scan.replace(src=tuple(x.copy_to_device(scan.device) if x.device is None else x for x in scan.src))"""),
    Edit(BUILDER, "Builder.__init__", "", "replace", """
      def __init__(self):
        self.ids = itertools.count()
        self.args: dict[UOp, UOp] = {}  # the PARAM of each tensor"""),
    Edit(BUILDER, "Builder.read", "", "body", "return tuple(self.element(x, index) for x in tensors)"),
  ),
  "in-place": (
    Edit("mixin/scan_operands.py", "on_uops", "Call immutable", "swap", "t"),
  ),
  "threads": (
    NO_PROMISE,
  ),
  "loop": (
    Edit("mixin/scan_graph.py", "scan", "Name traced_scan", "swap", "tree"),
    Edit("mixin/scan_graph.py", "", "ImportFrom Combine", "append", ", tree"),
  ),
}
