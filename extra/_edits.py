"""Our changes to upstream's files. An edit names its place and holds only the new text."""
import posixpath
from typing import Literal, NamedTuple

class Edit(NamedTuple):
  file: str   # under tinygrad/
  scope: str  # dotted path of a class, function or assignment, or "" for the module
  node: str   # an ast node type and words that single it out within the scope, or "" for the scope itself
  # these work on whole lines, and body keeps the docstring. the others work within a line, and argument goes inside a closing bracket
  action: Literal["before", "after", "replace", "body"] | Literal["append", "argument", "swap"]
  text: str

  @property
  def path(self) -> str: return posixpath.normpath(f"tinygrad/{self.file}")

# ***** fixes that stand alone *****

VARIABLE_ORDER = (
  Edit("codegen/late/linearizer.py", "linearize", "Match op PARAM", "after", """
    # variables are passed last. if a buffer was optimized out, their slots alone would put them among the buffers
    if u.op is Ops.PARAM and u.addrspace is AddrSpace.ALU: priority = -19"""),
)

UNALIGNED = (
  Edit("renderer/cstyle.py", "ClangRenderer.render_vector_prefix", "Call ALIGNED", "append", ' and self.target.device != "CPU"'),
)

VARIABLE_GATE = (
  Edit("codegen/simplify.py", "mark_gated", "Attribute ctx val", "swap", "ctx[r].vmax"),
)

# the scans' kernels set this, with or without the threads. it is applied once
INDEPENDENT = Edit("uop/ops.py", "KernelInfo", "AnnAssign beam", "after",
                   "independent: bool = False     # launches may overlap: none reads what another writes, or writes another value there")

THREADS = (
  INDEPENDENT,
  Edit("codegen/__init__.py", "", "ImportFrom pm_add_gpudims", "after", "from tinygrad.codegen.independence import mark_independent"),
  Edit("codegen/__init__.py", "full_rewrite_to_sink", "Assign postopt symbolic", "after",
       "if ren.has_threads and ast.arg is not None: sink = mark_independent(sink, promised=ast.arg.independent)"),
  Edit("device.py", "TinyELF", "AnnAssign profile_key", "after",
       "independent_outs: tuple[int, ...]|None = None  # the buffers that are written, if the launches may overlap"),
  Edit("uop/ops.py", "UOp.to_elf", "Return TinyELF", "before",
       "outs = tuple(map(self.arg.globals.index, self.arg.outs)) if getattr(self.src[0].arg, \"independent\", False) else None"),
  Edit("uop/ops.py", "UOp.to_elf", "Call TinyELF", "argument", ", outs"),
  Edit("runtime/ops_cpu.py", "", "ImportFrom jit_loader", "after", "from tinygrad.runtime.support.threads import aliased, launch"),
  Edit("runtime/ops_cpu.py", "CPUProgram.__init__", "Assign lvp LVP", "after",
       "self.core, self.outs, self.worth_threads = self.runtimevars.get('core_id'), obj.independent_outs, True"),
  Edit("runtime/ops_cpu.py", "CPUProgram.__call__", "For tid", "replace", """
    def run(tid:int): self.fxn(*[ctypes.c_uint64(tid if i == self.core else x) for i,x in enumerate(args)])
    overlap = self.worth_threads and global_size[0] > 1 and self.outs is not None and not aliased(bufs, self.outs)
    self.worth_threads = launch(run, global_size[0], overlap)"""),
)

SHARDED_COPY = (
  Edit("tensor.py", "contiguous_mops_to_view", "UnaryOp isinstance device str", "append", " and c.op is not Ops.COPY"),
)

ASSIGNED_VIEW = (
  Edit("tensor.py", "contiguous_mops_to_view", "If buf BUFFER UNSHARD None return not in", "after", """
    # the scheduler would not know that the view and the assigned buffer share memory
    if c.op is Ops.CONTIGUOUS and any(u.op is Ops.AFTER and u.src[0].base is buf for u in ctx.uop_list): return None"""),
)

DEVICE_NUM = (
  Edit("engine/realize.py", "unwrap_multi", "Assign has_dnum", "after", """
    # instruction selection can take the PARAM out of the graph
    if call.src[0].op is Ops.PROGRAM: has_dnum |= any(v.expr == '_device_num' for v in call.src[0].arg.vars)"""),
)

GRID = (
  Edit("codegen/__init__.py", "", "ImportFrom pm_add_gpudims", "after", "from tinygrad.codegen.grid import pad_to_grid"),
  Edit("codegen/__init__.py", "full_rewrite_to_sink", "If optimize", "after",
       "if ren.has_local and ren.global_max is not None: sink = pad_to_grid(sink, ren.global_max)"),
)

FUNCTION_KERNEL = (
  Edit("mixin/gradient.py", "_compact_params", "Call toposort", "argument", "enter_calls=False"),
)

SCHEDULE_SETTINGS = (
  Edit("schedule/__init__.py", "", "ImportFrom CAPTURING", "append", ", DEV, MAX_KERNEL_BUFFERS, NUM_CPU_THREADS, VALIDATE_WITH_CPU"),
  Edit("schedule/__init__.py", "lower_sink_to_linear", "Attribute function key", "append",
       " + str([x.value for x in (DEV, MAX_KERNEL_BUFFERS, NUM_CPU_THREADS, VALIDATE_WITH_CPU)]).encode()"),
)

STACK_PROBES = (
  Edit("runtime/support/compiler_cpu.py", "ClangCompiler.__init__", "Match arch", "after", """
    # Windows grows a stack by one guard page at a time, so a larger frame has to touch its pages in order
    if self.arch == "x86_64": self.args += ["-Xclang", "-fstack-clash-protection"]"""),
  Edit("runtime/support/compiler_cpu.py", "ClangCompiler.__init__", "JoinedStr cachekey", "append", ' + "_probed"'),
)

VARIABLE_BOUND = (
  Edit("uop/symbolic.py", "uop_given_valid", "Assign expr is_upper res", "after", """
    # simplifying the bound of a loop would make it a second loop, which nothing ends
    if any(expr in r.backward_slice for r in uop.ranges): continue"""),
)

ZERO_DIVIDEND = (
  Edit("uop/divandmod.py", "fold_divmod_general", "If ZeroDivisionError", "after", """
    # the divisor may be zero too, so the quotient's bounds do not show this
    if x.vmin == x.vmax == 0: return d.const_like(0)"""),
)

EMULATED_AFTER = (
  Edit("codegen/decomp/dtype.py", "", "Tuple f2f_load UPat", "before", """
    # an AFTER stands for its buffer, so it is not a value to convert
    (UPat(Ops.AFTER, dtypes.floats, name="x"), lambda ctx,x:
     graph_rewrite(x.src[0], pm_float_decomp, ctx=ctx, bottom_up=True).after(*x.src[1:]) if x.dtype == ctx[0] else None),"""),
  Edit("uop/ops.py", "identity_element", "", "before", """
    # these have no infinity. a large number saturates to their lowest, where -inf would be NaN
    def _lowest(dt:DType) -> PyConst: return -1e9 if dt in (dtypes.fp8e4m3, *dtypes.fp8_fnuz) else dt.min"""),
  Edit("uop/ops.py", "identity_element", "Attribute dt min", "swap", "_lowest(dt)"),
)

EXP2 = (
  Edit("codegen/decomp/transcendental.py", "", "ImportFrom polyN", "after", "from tinygrad.codegen.decomp.exp2 import exp2_float32"),
  Edit("codegen/decomp/transcendental.py", "xexp2", "Assert", "after", "if d.dtype == dtypes.float32: return exp2_float32(d)"),
)

DROPPED_STORE = (
  Edit("uop/symbolic.py", "fold_const_where", "", "before", """
    def dropped_store(index:UOp) -> UOp:
      \"""What waits for a store that does nothing still has to wait for what that store did, such as the start of its accumulator.\"""
      waits = [u for u in index.src[0].src[1:] if u.op in (Ops.STORE, Ops.END, Ops.GROUP)] if index.src[0].op is Ops.AFTER else []
      return UOp.group(*waits) if waits else UOp(Ops.NOOP)

    """),
  Edit("uop/symbolic.py", "pm_data_invalid", "Tuple STORE NOOP", "before",
       '(UPat(Ops.INDEX, src=(UPat(), invalid_pat), name="index").store(UPat()), lambda index,i: dropped_store(index)),'),
  Edit("uop/symbolic.py", "sym", "Lambda index NOOP", "swap", "dropped_store"),
)

MERGED_RANGES = (
  Edit("codegen/simplify.py", "simplify_merge_adjacent", "If r0 r1 arg", "before", """
    # an earlier merge may have taken either of them
    if not {r0, r1} <= set(u.ended_ranges): continue"""),
)

LOG_OF_ZERO = (
  Edit("mixin/elementwise.py", "ElementwiseMixin.logaddexp", "", "before", """
    def _finite_shift(self) -> Self: return self.isinf().where(0, self).detach()

    # the log of a sum that is zero has no gradient, where 0/0 would be NaN
    def _log_of_sum(self) -> Self: return self.eq(0).where(self.detach(), self).log()

    """),
  Edit("mixin/elementwise.py", "ElementwiseMixin.logaddexp", "Call maximum", "append", "._finite_shift()"),
  Edit("mixin/elementwise.py", "ElementwiseMixin.logaddexp", "Return", "replace", """
    total = (a - m).exp() + (b - m).exp()
    return m + total._log_of_sum()"""),
  Edit("mixin/op.py", "OpMixin.logsumexp", "", "body", """
    shift = self.max(axis, keepdim=True)._finite_shift()
    logs = (self - shift).exp().sum(axis, keepdim)._log_of_sum()
    return logs + shift.reshape(logs.shape)"""),
)

WIDE_CDF = (
  Edit("mixin/rand.py", "RandMixin.multinomial", "If replacement num_samples", "before", """
    # a narrow float cannot tell the sums of many weights apart
    if weight.is_floating_point() and weight.element_size() < 4: weight = weight.float()"""),
  Edit("mixin/rand.py", "RandMixin.multinomial", "Call rand num_samples", "argument", ", dtype=dtypes.float32"),
)

TINY_WEIGHTS = (
  Edit("mixin/rand.py", "RandMixin.multinomial", "Assign topk", "replace", """
    # Efraimidis-Spirakis keys, as logs: the quotient for a tiny weight would overflow, and tie with those of zero
    waits = -weight.rand_like(dtype=dtypes.float32).maximum(2**-24).log2()
    keys = weight.cast(least_upper_dtype(weight.dtype, dtypes.float32)).log2() - waits.log2()
    indices = keys.topk(num_samples, dim=1)[1]"""),
)

LLVM_VIEWS = (
  Edit("renderer/llvmir.py", "LLVMRenderer._render_fn", "Assign sargs", "after", """
    # but a view may start at any element, and a CPU faults on a vector that is not where it was promised
    if not self.has_local: sargs = sargs.replace(" align 32", "")"""),
  Edit("renderer/llvmir.py", "CPULLVMRenderer", "Assign string_rewrite", "replace", """
    string_rewrite = PatternMatcher([
      (UPat((Ops.LOAD, Ops.STORE), src=(UPat(Ops.SHRINK, name="vector"),), allow_any_len=True, name="x"), lambda ctx,x,vector:
       base_rewrite.rewrite(x, ctx).replace(f"* {ctx[vector]}", f"* {ctx[vector]}, align {vector.dtype.itemsize}")),
    ]) + base_rewrite"""),
)

AMD_ARRAYS = (
  Edit("renderer/llvmir.py", "LLVMRenderer._render_kernel", "Assign size max_numel", "after", """
    # an AMD GPU has its stack in address space 5, which shows once an array is indexed at run time
    if u.addrspace is AddrSpace.REG and self.has_local:
      array = f"[{size} x {ldt(u.dtype)}]"
      kernel.append(f"  {r[u]}_stack = alloca {array}, addrspace(5)")
      kernel.append(f"  {r[u]} = addrspacecast {array} addrspace(5)* {r[u]}_stack to {array}*")
      continue"""),
)

PTX_ARRAYS = (
  Edit("renderer/ptx.py", "", "ImportFrom CUDARenderer", "after",
       "from tinygrad.renderer.ptx_private import is_private, private_arrays, render_private"),
  Edit("renderer/ptx.py", "PTXRenderer.render", "Assign self uops", "after", "private = private_arrays(uops)"),
  Edit("renderer/ptx.py", "PTXRenderer.render", "If STACK continue", "after", """
    if is_private(u, private):
      kernel += render_private(self, u, ssa)
      continue"""),
)

BF16_REGISTERS = (
  Edit("renderer/cstyle.py", "", "ImportFrom Renderer", "after",
       "from tinygrad.renderer.bf16_registers import bf16_string_rewrite, pm_bf16_registers"),
  Edit("renderer/cstyle.py", "ClangRenderer.__init__", "Assign compiler", "after", "self.string_rewrite = bf16_string_rewrite + self.string_rewrite"),
  Edit("renderer/cstyle.py", "ClangRenderer.extra_matcher", "Name pm_manual_bf16_cast", "append", " + pm_bf16_registers"),
  Edit("renderer/llvmir.py", "", "ImportFrom Renderer", "after", "from tinygrad.renderer.bf16_registers import pm_bf16_registers"),
  Edit("renderer/llvmir.py", "CPULLVMRenderer", "Assign abi", "after", "extra_matcher = LLVMRenderer.extra_matcher + pm_bf16_registers"),
)

LOOP_IDIOMS = (
  Edit("runtime/support/compiler_cpu.py", "", "ImportFrom getenv", "after", "from tinygrad.runtime.support.loop_idioms import loop_idiom_flags"),
  Edit("runtime/support/compiler_cpu.py", "ClangCompiler.compile", "Constant nostdlib", "append", ",\n" + " " * 36 + "*loop_idiom_flags()"),
)

INTEGER_GRADIENT = (
  Edit("mixin/gradient.py", "pm_gradient", "Tuple CMPLT None", "after",
       "(UPat((Ops.FLOORDIV, Ops.FLOORMOD, Ops.CDIV, Ops.CMOD, Ops.SHL, Ops.SHR, Ops.AND, Ops.OR, Ops.XOR)), lambda: (None, None)),"),
)

ESTIMATES = (
  Edit("codegen/__init__.py", "do_estimates", "Call from_uops", "append", ".simplify()"),
)

PRUNE = (
  Edit("engine/jit.py", "prune_linear", "", "before", """
    def _written_bufs(call:UOp) -> set[UOp]:
      stores = [u for u in call.src[0].toposort() if u.op is Ops.STORE] if call.src[0].op is Ops.SINK else []
      slots = [dest.arg.slot for u in stores if (dest:=u.src[0].buf_uop).op is Ops.PARAM]
      return {b for slot in slots or get_call_outs_ins(call)[0] for b in _collect_bufs(call.src[1+slot])}

    """),
  Edit("engine/jit.py", "prune_linear", "Assign kept onetime", "before", "roots = set(needed)"),
  Edit("engine/jit.py", "prune_linear", "Return onetime", "before", """
    # what a kept kernel overwrites has to be filled again on every call
    overwritten = {b for si in kept for b in _written_bufs(si)}
    if refilled := {b for si in onetime for b in _written_bufs(si) & overwritten}: return prune_linear(linear, roots | refilled)"""),
)

LOOKUPS = (
  # an unsigned index and an int offset would be added as longs or as floats
  Edit("uop/symbolic.py", "symbolic", "Compare x vmax a dtype max", "append",
       "\n    and not (b.dtype is dtypes.weakint and dtypes.is_unsigned(x.dtype))"),
  Edit("codegen/simplify.py", "pm_reduce_load_collapse", "", "before", """
    def collapse_masked_load(red:UOp, r:UOp, cond:UOp, expr:UOp) -> UOp|None:
      \"""Symbolic merges the mask of a table with the misses of the index. This takes them apart again.\"""
      for miss in (terms:=list(cond.split_uop(Ops.OR))):
        if miss.op is not Ops.CMPNE or not (masks:=[t for t in terms if t is not miss]): continue
        apart = red.replace(src=(miss.where(0, UOp.usum(*masks).where(0, expr)), r))
        if (load:=pm_reduce_load_collapse.rewrite(apart)) is not None: return load
      return None
    """),
  Edit("codegen/simplify.py", "pm_reduce_load_collapse", "Tuple substitute valid", "after", """
    (UPat(Ops.OR, name="cond").where(0, UPat.var("expr")).reduce(UPat.var("r"), arg=Ops.ADD, name="red"), collapse_masked_load),"""),
  # with no range on either side, a term would be moved back and forth for ever
  Edit("codegen/simplify.py", "pm_reduce_load_collapse", "BoolOp no_range", "append", "\n   and not no_range(x)"),
  # an index that itself depends on the range can match at any number of places
  Edit("codegen/simplify.py", "pm_reduce_load_collapse", "Call where substitute", "append", "\n   if no_range(idx) else None"),
)

CONSTANT_CONDITION = (
  Edit("uop/symbolic.py", "fold_where_closure", "If bool_slice", "before", """
    # contiguous_view simplifies tensors too, where a constant is expanded. replacing one by its opposite may never end
    if cond.base.op is Ops.CONST: return None"""),
)

LOOP_LABELS = (
  # two nested loops can look the same to CPU:X86 once the outer counter is spilled, so their labels need a stack
  Edit("codegen/late/regalloc.py", "LinearScanRegallocContext.__init__", "AnnAssign loop_label", "replace",
       "self.loop_label: dict[UOp, list[str]] = {}"),
  Edit("renderer/isa/x86.py", "lower_range", "Assign ctx loop_label acc", "replace", "ctx.loop_label.setdefault(acc, []).append(loop_label)"),
  Edit("renderer/isa/x86.py", "lower_end", "Assign end_label", "before", "loop_label = ctx.loop_label[x.src[1]].pop()"),
  Edit("renderer/isa/x86.py", "lower_end", "JoinedStr LOOP_OUT_", "swap", 'f".LOOP_OUT_{loop_label}"'),
  Edit("renderer/isa/x86.py", "lower_end", "JoinedStr ctx", "swap", 'f".LOOP_{loop_label}"'),
)

LOOP_BOUNDS = (
  Edit("uop/ops.py", "consumer_map_from_toposort", "", "before", """
    def closed_ranges(srcs:Iterable[UOp]) -> dict[UOp, None]:
      \"""The loops that an END or a REDUCE closes. The bound of one may depend on an outer loop, which stays open.\"""
      sink = UOp.sink(*srcs)
      named = {s for u in sink.toposort(lambda u: u.op is not Ops.RANGE) for s in u.src}
      return {r: None for r in sink.ranges if r in named}

    """),
  Edit("codegen/simplify.py", "", "alias range_start", "append", ", closed_ranges"),
  Edit("codegen/simplify.py", "flatten_range", "Attribute sink ranges", "swap", "closed_ranges(x for x in rngs if x not in backedge)"),
  Edit("codegen/late/linearizer.py", "", "alias multirange_str", "append", ", closed_ranges"),
  Edit("codegen/late/linearizer.py", "do_split_ends", "Attribute sink ranges", "swap", "closed_ranges(x for x in e.src[1:] if x not in backedge)"),
  Edit("uop/ops.py", "UOp.ended_ranges", "If range_start", "before",
       "if self.op is Ops.END: return tuple(x for x in self.src[1:] if x.dtype is not dtypes.bool)  # a condition may read outer loops"),
  # a loop of at most one pass has to count too, or what is outside it could be placed inside
  Edit("codegen/late/linearizer.py", "linearize", "BinOp int vmax 1", "swap", "max(int(r.vmax)+1, 2)"),
  Edit("renderer/__init__.py", "Estimates.from_uops", "If dtype void", "before", """
    if u.src[0].ranges or any(v.expr == "core_id" for v in u.src[0].variables()):  # the bound depends on an outer loop, or on the thread
      mults *= int(u.vmax) + 1
      continue"""),
)

LONG_CHAINS = (
  Edit("uop/ops.py", "UOp.op_in_backward_slice_with_self", "", "after", """

    @recursive_property
    def _slot_bits(self) -> int:
      # slots that are 2048 apart share a bit, which keeps this within 256 bytes
      own = 1 << (self.arg.slot % 2048) if self.op in (Ops.PARAM, Ops.BUFFER) and isinstance(self.arg, ParamArg) else 0
      return functools.reduce(operator.or_, [s._slot_bits for s in self.src], own)

    def is_made_of(self, x:UOp) -> bool:
      \"""The bits rule out most buffers without a walk over the graph.\"""
      return x._slot_bits & ~self._slot_bits == 0 and x in self.toposort(enter_calls=False)"""),
  Edit("schedule/rangeify.py", "fix_store_hazard", "Compare toposort", "swap", "not src.is_made_of(base:=target.base)"),
  Edit("schedule/indexing.py", "realize_store_after_src", "Compare toposort", "swap", "src.is_made_of(dest.base)"),
  Edit("schedule/rangeify.py", "split_reduceop", "Attribute x index", "swap", "views.index"),
  Edit("schedule/rangeify.py", "split_reduceop", "Assign indexed enumerate", "before",
       "views = x.substitute({x.base: UOp.param(0, x.dtype, x.base.shape)}, walk=True)  # the rewrite below would go on through an AFTER"),
)

DIVERGENT_LOOPS = (
  Edit("runtime/ops_python.py", "PythonProgram.__call__", "If values uop_to_index 0 2", "replace", """
    exec_masks[-1] = [x and y for x,y in zip(exec_masks[-1], values[u.src[2]])]
    if any(exec_masks[-1]): i = self.uop_to_index[u.src[1]]
    else: exec_masks.pop()
    i += 1"""),
  Edit("runtime/ops_python.py", "PythonProgram.__call__", "If BARRIER GROUP", "before",
       "if u.op is Ops.RANGE and u.dtype == dtypes.void: exec_masks.append(exec_masks[-1])  # each work item leaves such a loop by itself"),
)

UNSIGNED_INDEX = (
  # no integer holds both an int and a uint64, so their bound is a float
  Edit("uop/weak.py", "cast_weak_srcs", "Call least_upper_dtype", "swap",
       "dtypes.int64 if c.dtype is dtypes.uint64 else least_upper_dtype(c.dtype, default_dtype(u))"),
)

PACKED_FALLBACK = (
  Edit("renderer/wgsl.py", "packed_load", "Call cast uint32 alt", "append", " << shift_am"),
)

BUFFER_GAPS = (
  Edit("uop/ops.py", "UOp.to_elf", "Attribute slot", "swap",
       "u.arg.slot if u.addrspace is AddrSpace.ALU else self.arg.globals.index(u.arg.slot)"),
)

GATED_INDEX = (
  Edit("uop/symbolic.py", "uop_given_valid", "For stmt split_uop", "before", """
    # a load runs whether or not valid holds, and so did the stores that it waited for
    behind_loads = UOp.sink(*[s for u in uop.backward_slice_with_self if u.op is Ops.INDEX for s in u.src]).backward_slice
    if behind_loads: try_simplex = False"""),
  Edit("uop/symbolic.py", "uop_given_valid", "Assign expr is_upper res", "after", "if expr in behind_loads: continue"),
)

CONSTANT_NAN = (
  Edit("uop/ops.py", "exec_alu", "Assign python_alu", "before", """
    # as a ConstFloat, a NaN equals itself
    if op in GroupOp.Comparison: operands = [float(x) if isinstance(x, float) else x for x in operands]"""),
)

JIT_INPUTS = (
  Edit("engine/jit.py", "_prepare_jit_inputs", "", "before", """
    def _unbound_view(u:UOp) -> tuple[UOp, dict[Variable, int]]:
      \"""Most inputs are a whole buffer. For those, the two rewrites would take longer than the rest of a call.\"""
      blank = UOp(Ops.NOOP)
      if u.op is Ops.BUFFER: return blank, {}
      is_whole = u.op is Ops.RESHAPE and u.src[0].op is Ops.BUFFER and all(isinstance(size, int) for size in u.shape)
      if is_whole: return u.replace(src=(blank, *u.src[1:])), {}
      view = u.substitute({u.base: blank}, extra_pm=mop_cleanup)
      return view.unbind_all()

    """),
  Edit("engine/jit.py", "_prepare_jit_inputs", "Call unbind_all substitute", "swap", "_unbound_view(u)"),
)

# ***** layers *****

TREE = (
  Edit("mixin/op.py", "", "ImportFrom ReduceMixin", "after", "from tinygrad.mixin.scan import ScanMixin"),
  Edit("mixin/op.py", "OpMixin", "Name ReduceMixin", "append", ", ScanMixin"),
  Edit("tensor.py", "", "ImportFrom RandMixin", "after", "from tinygrad.uop.scan_tree import refuse_placeholder"),
  Edit("tensor.py", "add_tags", "Tuple disk_copy_is_buffer", "before", '(UPat(Ops.PARAM, name="param"), refuse_placeholder),'),
)

VECTORS = (
  Edit("uop/ops.py", "AxisType", "Assign UNROLL", "after", """
    SIMD = auto()  # an innermost LOOP whose iterations may run side by side
    SCALAR = auto()  # a LOOP that a compiler should not vectorize: it would use gathers, which are slower"""),
  Edit("uop/ops.py", "axis_to_pos", "", "after", """
    axis_letters[AxisType.SIMD], axis_colors[AxisType.SIMD], axis_to_pos[AxisType.SIMD] = "S", "WHITE", -1
    axis_letters[AxisType.SCALAR], axis_colors[AxisType.SCALAR], axis_to_pos[AxisType.SCALAR] = "C", "WHITE", -1"""),
  Edit("renderer/cstyle.py", "", "ImportFrom Renderer", "after", """
    from tinygrad.renderer.simd import with_simd_loops
    from tinygrad.renderer.simd.clang import render_address, render_counter, render_simd_loop, simd_alignment, simd_prelude"""),
  Edit("renderer/cstyle.py", "ClangRenderer", "Assign extra_matcher", "after", """

    string_rewrite = PatternMatcher([
      (UPat(Ops.LINEAR, name="x"), lambda ctx,x: render_simd_loop(ctx, x)),
      (UPat(Ops.RANGE, name="x"), lambda ctx,x: render_counter(ctx, x)),
      (UPat(Ops.INDEX, src=(UPat.var("array"), UPat.var("index"))), lambda ctx,array,index: render_address(ctx, array, index)),
      (UPat(Ops.BUFFER, name="x"), lambda ctx,x: simd_alignment(x) + ctx.render_buffer(x)),
    ]) + base_rewrite

    def render(self, uops:list[UOp]) -> str: return super().render(with_simd_loops(uops))"""),
  Edit("renderer/cstyle.py", "ClangRenderer.render_kernel", "Call join", "append", " + simd_prelude(self, uops)"),
  Edit("renderer/llvmir.py", "", "ImportFrom HIPRenderer", "after", "from tinygrad.renderer.simd import with_simd_loops"),
  Edit("renderer/llvmir.py", "LLVMRenderer", "", "before", """
    def _simd_loop(ctx, x:UOp) -> str:
      from tinygrad.renderer.simd.llvm import render_simd_loop
      return render_simd_loop(ctx, x)

    """),
  Edit("renderer/llvmir.py", "CPULLVMRenderer.string_rewrite", "Tuple vector SHRINK LOAD lambda", "after",
       '(UPat(Ops.LINEAR, name="x"), _simd_loop),'),
  Edit("renderer/llvmir.py", "CPULLVMRenderer.render", "Call _render_kernel", "swap", "self._render_kernel(with_simd_loops(uops))"),
)

SCAN = (
  # the op goes last, so that pickled graphs keep their numbering
  Edit("uop/__init__.py", "Ops.PYLITERAL", "", "after", """

    # ** 8 -- scans along an axis, read with GETTUPLE and lowered by the scheduler **
    SCAN = auto()
    SCAN_GRAD = auto()"""),
  Edit("uop/__init__.py", "GroupOp.Movement", "", "after", "Scan = {Ops.SCAN, Ops.SCAN_GRAD}"),
  Edit("uop/ops.py", "dtype_from_uop", "MatchValue REWRITE_ERROR", "append", " | Ops.SCAN | Ops.SCAN_GRAD"),
  Edit("uop/ops.py", "UOp._shape", "MatchValue SOURCE", "append", " | Ops.SCAN | Ops.SCAN_GRAD"),
  Edit("uop/ops.py", "UOp.gettuple", "", "after", """
    @functools.cached_property
    def results_like(self) -> Sequence[UOp]:
      \"""For each result of a scan, something of its shape and dtype.\"""
      return self.arg.results_like(self.src)"""),
  Edit("uop/ops.py", "dtype_from_uop", "Assign in_tuple", "before", "if src[0].op in GroupOp.Scan: return src[0].results_like[arg].dtype"),
  Edit("uop/ops.py", "UOp._shape", "Assign in_tuple FUNCTION", "before",
       "if self.src[0].op in GroupOp.Scan: return self.src[0].results_like[self.arg]._shape"),
  Edit("uop/ops.py", "UOp.gettuple", "Compare in_tuple TUPLE", "append", " or self.op in GroupOp.Scan"),
  Edit("uop/spec.py", "spec_tensor", "Tuple valid_gettuple FUNCTION", "after", """
    (UPat(Ops.GETTUPLE, src=(UPat(GroupOp.Scan, name="t"),), name="g"), lambda g,t: 0 <= g.arg < len(t.results_like)),
    (UPat(Ops.SCAN_GRAD, dtypes.void, name="x"), lambda x: len(x.arg.seeded) < len(x.src)),
    (UPat(Ops.SCAN, dtypes.void, name="x"), lambda x: all(s.dtype == y.dtype for s,y in zip(x.src, x.arg.body.results))),"""),
  Edit("uop/render.py", "pyrender", "If NotImplementedError FUNCTION", "after",
       """if u.op in GroupOp.Scan: raise NotImplementedError("a scan's body can't be pyrendered")"""),
  Edit("mixin/gradient.py", "", "ImportFrom renumber_invalid_outputs", "after",
       "from tinygrad.mixin.scan.gradient import deferred_gradient, own_maximum, scan_gradient"),
  Edit("mixin/gradient.py", "pm_gradient", "Tuple UNSHARD", "after", """
    (UPat(Ops.SCAN, name="scan"), scan_gradient),
    (UPat(Ops.SCAN_GRAD, name="node"), deferred_gradient),"""),
  Edit("mixin/gradient.py", "compute_gradient", "BoolOp k FUNCTION TUPLE", "append", " or k.op in GroupOp.Scan"),
  Edit("mixin/gradient.py", "compute_gradient", "Call len k src", "append", " if k.op is Ops.FUNCTION else len(k.results_like)"),
  Edit("mixin/gradient.py", "", "alias broadcast_axes", "append", ", GroupOp"),
  Edit("schedule/rangeify.py", "", "ImportFrom multi_pm", "after", """
    from tinygrad.schedule.fuse import with_kernels
    from tinygrad.schedule.scan import lower_scans, prepare_scans"""),
  Edit("schedule/rangeify.py", "get_kernel_graph", "Assign earliest_rewrites", "after", """
    if (lowered:=with_kernels(tsink, GroupOp.Scan, prepare_scans, lower_scans)) is not tsink:
      tsink = graph_rewrite(lowered, pm_mops+earliest_rewrites, bottom_up=True, name="earliest rewrites of lowered scans")"""),
  Edit("uop/ops.py", "KernelInfo", "AnnAssign beam", "after",
       "aligned: bool|None = True     # vector loads and stores may take the arguments to be aligned. None leaves it to each call's views"),
  Edit("engine/realize.py", "", "ImportFrom to_program", "after", "from tinygrad.engine.alignment import with_alignment"),
  Edit("engine/realize.py", "compile_linear", "If validate pm_validate", "before", "linear = with_alignment(linear)"),
  Edit("codegen/late/coalesce.py", "memory_coalescing", "Call DMC", "append", " or (sink.arg is not None and not sink.arg.aligned)"),
  Edit("mixin/op.py", "OpMixin.cumsum", "", "before", """
    @staticmethod
    def _scan(*args):
      from tinygrad.mixin.scan.trace import pointwise_scan, traced_scan
      return traced_scan(*args, forms=[pointwise_scan])

    """),
  Edit("mixin/gradient.py", "reduce_gradient", "If MAX", "before", "if op == Ops.MAX: ret = own_maximum(ret)"),
  Edit("uop/ops.py", "UOp.axis", "Assign in_tuple", "after", "if in_tuple.op is Ops.SCAN: return in_tuple.arg.shard_axis(in_tuple.src, self.arg)"),
  Edit("schedule/multi.py", "", "ImportFrom handle_allreduce", "after", "from tinygrad.schedule.scan import scan_multi"),
  Edit("schedule/multi.py", "multi_pm", "Tuple stack_multi", "after", '(UPat(Ops.SCAN, name="root"), scan_multi),'),
  Edit("tensor.py", "", "ImportFrom RandMixin", "after", "from tinygrad.mixin.scan.views import store_steps_alone"),
  Edit("tensor.py", "Tensor.linear_with_vars", "Assign transform_to_call", "before", "store_steps_alone((self,)+lst, all_tensors)"),
)

CUMULATIVE = (
  Edit("mixin/op.py", "OpMixin.cumsum", "", "body", "return self.cast(self.sum().dtype).associative_scan(lambda a, b: a + b, axis)"),
  Edit("mixin/op.py", "OpMixin.cumprod", "", "body", "return self.associative_scan(lambda a, b: a * b, axis)"),
  Edit("nn/onnx.py", "get_onnx_ops.CumSum", "", "body", """
    start = 0 if exclusive else None
    return X.cast(X.sum().dtype).associative_scan(Tensor.add, _resolve_const(axis), bool(reverse), initial=start, exclusive=bool(exclusive))"""),
  Edit("mixin/op.py", "", "ImportFrom ScanMixin", "after", "from tinygrad.mixin.scan.cumulative import cummax, logcumsumexp"),
  Edit("mixin/op.py", "OpMixin._split_cumalu", "", "replace", ""),
  Edit("mixin/op.py", "OpMixin.cummax", "", "body", "return cummax(self, axis)"),
  Edit("mixin/op.py", "OpMixin.logcumsumexp", "", "body", "return logcumsumexp(self, axis)"),
)

INDEX_OPS = (
  Edit("uop/__init__.py", "Ops.SCAN_GRAD", "", "after", """

    # ** 9 -- moves along an axis by a tensor, lowered by the scheduler **
    GATHER = auto()
    SCATTER = auto()"""),
  Edit("uop/__init__.py", "GroupOp.Scan", "", "after", "Index = {Ops.GATHER, Ops.SCATTER}"),
  Edit("uop/ops.py", "dtype_from_uop", "MatchValue SPECIAL", "append", " | Ops.GATHER | Ops.SCATTER"),
  Edit("uop/ops.py", "UOp._shape", "MatchValue ALLREDUCE", "append", " | Ops.SCATTER"),
  Edit("uop/ops.py", "UOp._shape", "If Unary CAST", "before", "if self.op is Ops.GATHER: return self.src[1]._shape"),
  Edit("uop/ops.py", "UOp.axis", "If PARAM arg axis", "after", "if self.op in GroupOp.Index: return self.arg.shard_axis(self)"),
  Edit("uop/spec.py", "spec_tensor", "Tuple SCAN_GRAD seeded", "after", """
    (UPat(Ops.GATHER, src=(UPat(), UPat(dtype=dtypes.sints))), lambda: True),
    (UPat(Ops.SCATTER, src=(UPat.var("x"), UPat.var("i", dtypes.sints), UPat.var("y"))), lambda x,i,y: (x.dtype, i.shape) == (y.dtype, y.shape)),"""),
  Edit("uop/render.py", "pyrender", "If NotImplementedError Scan", "after",
       """if u.op in GroupOp.Index: raise NotImplementedError("an IndexInfo can't be pyrendered")"""),
  Edit("mixin/gradient.py", "", "ImportFrom renumber_invalid_outputs", "after",
       "from tinygrad.mixin.index.gradient import gather_gradient, scatter_gradient"),
  Edit("mixin/gradient.py", "pm_gradient", "Tuple deferred_gradient", "after", """
    (UPat(Ops.GATHER, name="node"), gather_gradient),
    (UPat(Ops.SCATTER, name="node"), scatter_gradient),"""),
  Edit("schedule/multi.py", "", "ImportFrom scan_multi", "after", "from tinygrad.schedule.index.multi import index_op_multi"),
  Edit("schedule/multi.py", "multi_pm", "Tuple scan_multi", "after", '(UPat(GroupOp.Index, name="node"), index_op_multi),'),
  Edit("schedule/rangeify.py", "", "ImportFrom lower_scans", "after", """
    from tinygrad.schedule.index import lower_index_ops
    from tinygrad.uop.one_hot import is_large_lookup"""),
  Edit("schedule/rangeify.py", "split_reduceop", "If SPLIT_REDUCEOP", "after", """
    # a lookup becomes one load, and 256 if it is split
    if is_large_lookup(reduce): return None"""),
  Edit("schedule/rangeify.py", "get_kernel_graph", "If lower_scans", "before", """
    if (lowered:=with_kernels(tsink, GroupOp.Index, lower_index_ops)) is not tsink:
      tsink = graph_rewrite(lowered, pm_mops+earliest_rewrites, bottom_up=True, name="earliest rewrites of lowered index ops")"""),
)

INDEX_CALLERS = (
  Edit("mixin/op.py", "", "ImportFrom _broadcast_shape", "replace", "from tinygrad.uop.ops import identity_element, resolve, smax, smin"),
  Edit("mixin/op.py", "OpMixin._getitem", "ImportFrom UOp", "after", "from tinygrad.mixin.index import Selection, as_index"),
  Edit("mixin/op.py", "OpMixin._getitem", "Assign index where size", "before", "index = as_index(index)  # a narrow one could not hold the size"),
  Edit("mixin/op.py", "OpMixin._getitem", "If tops enumerate x_dims", "body", """
    selection = Selection(x, [d for d,_ in tops], [p["index"] for _,p in tops])
    if v is None: return selection.read()
    vb = selection.write(v)
    if all(p["boundary"] == (0, n) and p["stride"] == 1 for p,n in zip(mops, self.shape)): return vb.reshape(self.shape)"""),
  Edit("mixin/op.py", "OpMixin.gather", "Assign shrink_to transpose", "replace", "from tinygrad.mixin.index import gather"),
  Edit("mixin/op.py", "OpMixin.gather", "Return", "replace", "return gather(self, dim, index)"),
  Edit("mixin/op.py", "OpMixin._pre_scatter", "Subscript tuple Self", "swap", "int"),
  *[Edit("mixin/op.py", "OpMixin._pre_scatter", f"Assign {word}", "replace", "") for word in ("shrink_to", "expand", "_one_hot_along_dim")],
  Edit("mixin/op.py", "OpMixin._pre_scatter", "Return", "replace", "return dim"),
  Edit("mixin/op.py", "OpMixin.scatter_reduce", "", "body", """
    from tinygrad.mixin.index import scatter_reduce
    dim = self._pre_scatter(dim, index, src)
    return scatter_reduce(self, dim, index, src, reduce, include_self)"""),
  Edit("mixin/op.py", "OpMixin.scatter", "Assign _pre_scatter", "replace", """
    from tinygrad.mixin.index import scatter
    dim = self._pre_scatter(dim, index, src)"""),
  Edit("mixin/op.py", "OpMixin.scatter", "Return _masked_merge", "replace", "return scatter(self, dim, index, src)"),
  Edit("mixin/op.py", "OpMixin._masked_merge", "", "replace", ""),
  Edit("nn/__init__.py", "", "ImportFrom Tensor", "after", "from tinygrad.mixin.index import Selection"),
  Edit("nn/__init__.py", "_embedding_fwd", "", "body", "return Selection(weight, [0], [idx]).read()"),
)

SORT = (
  Edit("uop/__init__.py", "Ops.SCATTER", "", "after", "ARGSORT = auto()"),
  Edit("uop/__init__.py", "GroupOp.Index", "Set", "argument", ", Ops.ARGSORT"),
  Edit("uop/ops.py", "dtype_from_uop", "Match op", "before", "if op is Ops.ARGSORT: return dtypes.int32"),
  Edit("uop/ops.py", "UOp._shape", "If Unary CAST", "before",
       "if self.op is Ops.ARGSORT: return tuple(self.arg.count or n if d == self.arg.axis else n for d,n in enumerate(self.src[0].shape))"),
  Edit("uop/spec.py", "spec_tensor", "Tuple SCATTER sints", "after", "(UPat(Ops.ARGSORT, src=(UPat(dtype=dtypes.uints),)), lambda: True),"),
  Edit("mixin/gradient.py", "pm_gradient", "Tuple scatter_gradient", "after", "(UPat(Ops.ARGSORT), lambda: (None,)),"),
  Edit("mixin/op.py", "OpMixin.sort", "", "body", """
    from tinygrad.mixin.index.sort import sort
    return sort(self, self._resolve_dim(dim), descending)"""),
  Edit("mixin/op.py", "OpMixin.topk", "Assign sort descending", "replace", """
    from tinygrad.mixin.index.sort import sort_first
    x, idx = sort_first(self, dim, largest, k)"""),
)

COMPACT = (
  Edit("mixin/op.py", "OpMixin.masked_select", "Assign mask_cumsum mask cumsum", "before", """
    from tinygrad.mixin.index import compact, should_compact
    if should_compact(x, mask, size): return compact(x, mask, size, fill_value)"""),
  Edit("mixin/op.py", "OpMixin.masked_select", "If counts size None", "replace", "if size is None: size = int(mask.sum().item())"),
)

MATMUL = (
  Edit("schedule/__init__.py", "", "ImportFrom get_kernel_graph", "after", "from tinygrad.schedule.matmul import matmul_settings"),
  Edit("schedule/__init__.py", "lower_sink_to_linear", "Assign cache_key function", "after", "cache_key += matmul_settings()"),
  Edit("schedule/rangeify.py", "", "ImportFrom lower_scans", "after", "from tinygrad.schedule.matmul import is_large_matmul, lower_matmuls"),
  Edit("schedule/rangeify.py", "split_reduceop", "If is_large_lookup", "after", "if is_large_matmul(reduce): return None"),
  Edit("schedule/rangeify.py", "get_kernel_graph", "If lower_scans", "after", """
    if (lowered:=with_kernels(tsink, {Ops.REDUCE}, lower_matmuls)) is not tsink:
      tsink = graph_rewrite(lowered, pm_mops+earliest_rewrites, bottom_up=True, name="earliest rewrites of lowered matmuls")"""),
)

LOOP = (
  Edit("uop/__init__.py", "Ops.ARGSORT", "", "after", """

    # ** 10 -- steps that are taken in order, read with GETTUPLE and lowered by the scheduler **
    LOOP = auto()"""),
  Edit("uop/__init__.py", "GroupOp.Scan", "Set", "argument", ", Ops.LOOP"),
  Edit("uop/ops.py", "dtype_from_uop", "MatchValue SCAN_GRAD", "append", " | Ops.LOOP"),
  Edit("uop/ops.py", "UOp._shape", "MatchValue SCAN_GRAD", "append", " | Ops.LOOP"),
  Edit("uop/ops.py", "UOp.axis", "Assign in_tuple", "after", """
    if in_tuple.op is Ops.LOOP:
      from tinygrad.uop.lanes import shard_axis
      return shard_axis(in_tuple, self.arg)"""),
  Edit("uop/spec.py", "spec_tensor", "Tuple SCAN_GRAD seeded", "after",
       '(UPat(Ops.LOOP, dtypes.void, name="x"), lambda x: len(x.src) == len(x.arg.step.carry + x.arg.step.inputs + x.arg.step.constants) + 1),'),
  Edit("mixin/op.py", "", "ImportFrom ScanMixin", "after", "from tinygrad.mixin.loop import LoopMixin"),
  Edit("mixin/op.py", "OpMixin", "Name ScanMixin", "append", ", LoopMixin"),
  Edit("mixin/op.py", "OpMixin._scan", "ImportFrom", "after", "from tinygrad.mixin.scan.slices import slice_scan"),
  Edit("mixin/op.py", "OpMixin._scan", "List", "argument", ", slice_scan"),
  Edit("mixin/gradient.py", "", "ImportFrom scan_gradient", "after", "from tinygrad.mixin.loop.gradient import loop_gradient"),
  Edit("mixin/gradient.py", "pm_gradient", "Tuple deferred_gradient", "after", '(UPat(Ops.LOOP, name="node"), loop_gradient),'),
  Edit("schedule/multi.py", "", "ImportFrom scan_multi", "after", "from tinygrad.schedule.loop.multi import loop_multi"),
  Edit("schedule/multi.py", "multi_pm", "Tuple scan_multi", "after", '(UPat(Ops.LOOP, name="node"), loop_multi),'),
  Edit("schedule/rangeify.py", "", "ImportFrom lower_scans", "after", """
    from tinygrad.schedule.readout import fuse_readouts
    from tinygrad.schedule.loop import lower_loops, move_out
    from tinygrad.schedule.loop.prepare import prepare_loops
    from tinygrad.schedule.loop.slices import pm_expand_slices
    from tinygrad.uop.scan import scans_read"""),
  Edit("schedule/rangeify.py", "earliest_rewrites", "Name mop_cleanup", "append", "+pm_expand_slices"),
  Edit("schedule/rangeify.py", "get_kernel_graph", "Name prepare_scans", "append", ", prepare_loops, move_out, fuse_readouts, lower_loops"),
  Edit("schedule/rangeify.py", "split_reduceop", "If SPLIT_REDUCEOP", "after", """
    # the scan's kernel may take this reduce. if not, it is split once the scan is lowered
    if scans_read(x): return None"""),
  Edit("engine/realize.py", "", "ImportFrom Estimates", "after", "from tinygrad.engine.repeat import calls_in_order"),
  Edit("engine/realize.py", "run_linear", "Attribute linear src", "swap", "calls"),
  Edit("engine/realize.py", "run_linear", "For calls", "before", "calls = calls_in_order(linear.src, lambda c: resolve_params(c, ctx.input_uops))"),
)

DRAWS = (
  Edit("mixin/rand.py", "", "ImportFrom OpMixin", "after",
       "from tinygrad.mixin.loop.draws import fresh_normal, fresh_uniform, redraws, takes_fresh_draw"),
  Edit("function.py", "", "ImportFrom get_state_dict", "after", "from tinygrad.mixin.loop.draws import redraws"),
  Edit("function.py", "_function.__call__", "Assign perf_counter", "before", """
    # a fresh draw reads the step's position, which is no argument. a loop inlines its calls anyway
    if redraws() and self.grad_fxn is None: return self.fxn(*args, **kwargs)"""),
  Edit("mixin/rand.py", "RandMixin.rand", "If all_int", "after", "if takes_fresh_draw(): return fresh_uniform(cls, shape, dt, device)"),
  Edit("mixin/rand.py", "RandMixin.randn_like", "Assign stack rand_like", "before",
       'if takes_fresh_draw(): return fresh_normal(type(self), self.shape, kwargs.get("device", self.device)).cast(dt)'),
  Edit("mixin/rand.py", "RandMixin.rand_like", "Call isinstance tuple", "append", " and not redraws()"),
  Edit("mixin/rand.py", "RandMixin.multinomial", "Assign indices unif_samples", "replace", """
    if num_samples == 1: indices = (unif_samples[0] >= cdf).sum(1, keepdim=True)
    else: indices = cdf.searchsorted(unif_samples.squeeze(2).transpose(), right=True)"""),
)

TAPE = (
  Edit("engine/realize.py", "", "ImportFrom calls_in_order", "replace", ""),
  Edit("engine/realize.py", "run_linear", "Assign calls_in_order", "replace", """
    from tinygrad.engine.tape import left_to_python
    calls = left_to_python(linear, ctx)"""),
)

# by patch, in the order of the stack
EDITS = {
  "variable-order": VARIABLE_ORDER,
  "unaligned": UNALIGNED,
  "variable-gate": VARIABLE_GATE,
  "threads": THREADS,
  "sharded-copy": SHARDED_COPY,
  "assigned-view": ASSIGNED_VIEW,
  "device-num": DEVICE_NUM,
  "grid": GRID,
  "function-kernel": FUNCTION_KERNEL,
  "schedule-settings": SCHEDULE_SETTINGS,
  "stack-probes": STACK_PROBES,
  "variable-bound": VARIABLE_BOUND,
  "emulated-after": EMULATED_AFTER,
  "exp2": EXP2,
  "dropped-store": DROPPED_STORE,
  "merged-ranges": MERGED_RANGES,
  "log-of-zero": LOG_OF_ZERO,
  "wide-cdf": WIDE_CDF,
  "tiny-weights": TINY_WEIGHTS,
  "llvm-views": LLVM_VIEWS,
  "amd-arrays": AMD_ARRAYS,
  "ptx-arrays": PTX_ARRAYS,
  "bf16-registers": BF16_REGISTERS,
  "loop-idioms": LOOP_IDIOMS,
  "integer-gradient": INTEGER_GRADIENT,
  "estimates": ESTIMATES,
  "prune": PRUNE,
  "lookups": LOOKUPS,
  "constant-condition": CONSTANT_CONDITION,
  "loop-labels": LOOP_LABELS,
  "loop-bounds": LOOP_BOUNDS,
  "long-chains": LONG_CHAINS,
  "divergent-loops": DIVERGENT_LOOPS,
  "unsigned-index": UNSIGNED_INDEX,
  "gated-index": GATED_INDEX,
  "constant-nan": CONSTANT_NAN,
  "jit-inputs": JIT_INPUTS,
  "zero-dividend": ZERO_DIVIDEND,
  "packed-fallback": PACKED_FALLBACK,
  "buffer-gaps": BUFFER_GAPS,
  "amd-emulator": (),
  "tree": TREE,
  "pointwise": (INDEPENDENT, *VECTORS, *SCAN, *CUMULATIVE),
  "index": (*INDEX_OPS, *INDEX_CALLERS, *SORT, *COMPACT),
  "matmul": MATMUL,
  "loops": (*LOOP, *DRAWS),
  "tape": TAPE,
}
