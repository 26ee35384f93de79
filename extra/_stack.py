"""
The ordered patches that the change reaches a reviewer in: fixes that stand alone, and then layers. Each adds whole files of ours, and the
edits of upstream's files that _edits.py has under its name.
"""
import inspect
from typing import NamedTuple
from extra._edits import Edit

SPARE_LINES = 412  # in 0.14.0, under upstream's cap of 26,000

class Patch(NamedTuple):
  name: str
  message: str
  files: tuple[str, ...] = ()            # under tinygrad/. these and the tests may be glob patterns
  tests: tuple[str, ...] = ()
  value_tests: tuple[str, ...] = ()      # these go to upstream's test/backend, which its CI runs on every back end
  upstream_tests: tuple[Edit, ...] = ()  # applied if the checkout has them
  budget: int = 0                        # the most lines that it may add
  aliases: tuple[str, ...] = ()          # earlier names of what it holds

  def commit_message(self, over_cap:bool) -> str:
    note = "\n\nThe cap on lines in tinygrad/ has to rise for this." if over_cap else ""
    return inspect.cleandoc(self.message) + note + "\n\nAn AI model wrote this patch."

def _fix(name:str) -> tuple[str, ...]: return (f"test/unit/fixes/test_{name}.py",)
def _unit(folder:str, *names:str) -> tuple[str, ...]: return tuple(f"test/unit/{folder}/test_{name}.py" for name in names)

FIXES = [
  Patch("variable-order", """declare a kernel's variables after its buffers

    If a buffer was optimized out, a variable took a place among the others.""", tests=_fix("variable_order")),
  Patch("unaligned", """promise clang no alignment on a CPU

    A view may start at any element, and an aligned vector load of it faults.""", tests=_fix("unaligned")),
  Patch("variable-gate", """take the bound of a gate from its range

    Under two gates, a loop of Variable length raised an AttributeError.""", tests=_fix("variable_gate")),
  Patch("threads", """overlap a CPU kernel's launches when they are independent

    THREAD launches ran one after another. They now share a pool, if no launch
    touches an element that another one writes and no output aliases an input.""",
        ("codegen/independence.py", "runtime/support/threads.py"), _fix("threads")),
  Patch("sharded-copy", """gather a copied view of a sharded buffer

    The COPY was turned into the view itself, so each device kept only its shard.""", tests=_fix("sharded_copy")),
  Patch("assigned-view", """copy a contiguous slice of a buffer that is being assigned

    As a view it became a separate argument, and the scheduler could not see
    that x[1:] = x[:-1].contiguous() reads what it writes.""", tests=_fix("assigned_view")),
  Patch("device-num", """bind _device_num for a kernel that went through instruction selection

    On CPU:X86 a sharded kernel with many arguments raised "unbound Variable".""", tests=_fix("device_num")),
  Patch("grid", """round up a launch whose length has no factors that fit the grid

    On WebGPU, an elementwise op on 65,537 elements raised "cannot limit dim".""", ("codegen/grid.py",), value_tests=_fix("grid")),
  Patch("function-kernel", """keep a custom kernel's PARAMs out of a function's arguments

    The gradient of a @function that held a kernel with more arguments than the
    function itself raised an IndexError.""", tests=_fix("function_kernel")),
  Patch("schedule-settings", """key the schedule cache by the settings that a schedule depends on

    MAX_KERNEL_BUFFERS had no effect on a graph that was scheduled before. The
    key also takes the thread count, DEV and VALIDATE_WITH_CPU, so that a
    scheduler may build kernels that depend on them.""", tests=_fix("schedule_settings")),
  Patch("stack-probes", """probe large stack frames in clang's x86 kernels

    Windows faults on a frame that skips its 4 KB guard page.""", tests=_fix("stack_probes")),
  Patch("variable-bound", """leave a loop's bound alone when simplifying under a valid

    Under the valid 1 < n, a Variable n of at most 2 became a constant inside
    its RANGE. The kernel then had a loop with no end, and did not compile.""", tests=_fix("variable_bound")),
  Patch("emulated-after", """let a kernel keep an emulated float in a register

    The AFTER of such a register was cast like a value, so a long max of fp8
    failed verification. The max also has to start from a finite value where
    the type has no infinity.""", tests=_fix("emulated_after")),
  Patch("exp2", """halve the ops of the float32 exp2

    Gates are exponentials, and exp2 was most of a Mamba step on a CPU. Results
    are still within 1 ulp, but some differ in the last bit.""", ("codegen/decomp/exp2.py",), _fix("exp2")),
  Patch("dropped-store", """keep what a store waited for when it folds away

    A reduce whose terms folded to zero late lost the start of its accumulator,
    and gave whatever the stack held.""", value_tests=_fix("dropped_store")),
  Patch("merged-ranges", """merge two loops only while both are still there

    After one merge, a loop that was gone could be merged again. A reduce then
    counted each term several times.""", value_tests=_fix("merged_ranges")),
  Patch("log-of-zero", """make logsumexp and logaddexp right at infinities

    They were NaN where the maximum is infinite, which breaks a textbook CTC.
    A sum of nothing but -inf is now -inf, and has no gradient.""", value_tests=_fix("log_of_zero")),
  Patch("wide-cdf", """build multinomial's CDF in float32

    In bfloat16 it had so few distinct values that most weights were never drawn.""", value_tests=_fix("wide_cdf")),
  Patch("tiny-weights", """draw no zero weight in multinomial while a positive one is left

    The key of a tiny weight overflowed to -inf, which is that of a zero. Keys
    are now logs, in the same order, so a seed draws what it did.""", value_tests=_fix("tiny_weights")),
  Patch("llvm-views", """promise LLVM no alignment on a CPU

    A view may start at any element, and an aligned vector load of it faults.""", tests=_fix("llvm_views")),
  Patch("amd-arrays", """allocate AMDLLVM's arrays in address space 5

    LLVM aborted the process on an array that it could not turn into registers.""", tests=_fix("amd_arrays")),
  Patch("ptx-arrays", """keep an array in .local memory if PTX indexes it at run time

    That raised "dynamic register indexing", and the gate of a load from a
    register was ignored.""", ("renderer/ptx_private.py",), _fix("ptx_arrays")),
  Patch("bf16-registers", """keep the bits of a bfloat16 in a CPU kernel's registers

    LLVM 19 moves a bfloat16 through a loop or a branch by calling __truncsfbf2,
    which the libgcc of Debian 12 lacks.""", ("renderer/bf16_registers.py",), _fix("bf16_registers"),
        upstream_tests=(Edit("../test/backend/test_linearizer.py", "TestLinearizer.test_arg_acc_dtype.helper_arg_acc_dtype", "Assign local", "after",
                             """
          holds_bits = type(Device.default.renderer).__name__ in ("ClangRenderer", "CPULLVMRenderer")
          if holds_bits and expected_dtype == dtypes.bfloat16: expected_dtype = dtypes.uint16"""),)),
  Patch("loop-idioms", """keep clang from searching a kernel's loops for a CRC

    In clang 22 that search is exponential in the depth of a loop's body, and a
    bfloat16 pow in one never finished compiling.""", ("runtime/support/loop_idioms.py",), _fix("loop_idioms")),
  Patch("integer-gradient", """stop a gradient at integer divisions and bitwise ops

    They had no rule, so a float that was scaled by one could not be differentiated.""", value_tests=_fix("integer_gradient")),
  Patch("estimates", """simplify a kernel's symbolic estimates

    They had a term for each op, and hashing a few hundred overflowed the stack.""", tests=_fix("estimates")),
  Patch("prune", """keep the kernel that fills a buffer which a pruned jit then updates

    It depends on no input, so it ran once, and each call went on from what the
    last one had left.""", tests=_fix("prune")),
  Patch("lookups", """mend the rewrite of a lookup to one load

    A table that is masked, as in c.where(0, x)[ids], was summed over for each
    index. An index that was cast from a uint64 failed verification. A row of a
    table that compares its own flat positions was rewritten without end. A sum
    over the places where ids == arange was taken for a lookup, and raised.""", tests=_fix("lookups")),
  Patch("constant-condition", """leave a constant condition alone in fold_where_closure

    contiguous_view simplifies tensors too, where a constant is expanded.
    Replacing one by its opposite never ended.""", tests=_fix("constant_condition")),
  Patch("loop-labels", """keep the labels of nested loops apart on CPU:X86

    Once the outer counter was spilled, two loops could have the same key.""", tests=_fix("loop_labels")),
  Patch("loop-bounds", """let a loop's bound or condition depend on an outer loop

    Ending the inner loop ended the outer one too. And a loop of one pass or
    none could swallow what belongs outside it.""", value_tests=_fix("loop_bounds")),
  Patch("long-chains", """schedule a chain of results in new buffers in linear time

    Each STORE walked all that came before it to look for its own buffer, and
    each long reduce rewrote all of that to find its expanded axes.""", tests=_fix("long_chains")),
  Patch("divergent-loops", """let each work item leave a loop by itself on PYTHON

    The whole warp followed the condition of its first item.""", tests=_fix("divergent_loops")),
  Patch("unsigned-index", """keep index arithmetic in integers when it is cast to uint64

    It was done in float32, which rounded it or failed verification.""", tests=_fix("unsigned_index")),
  Patch("gated-index", """keep an access's gate out of the loads in its index

    They were simplified as if it held, and could leave their buffer. So were the
    stores that they waited for, which then ran a second time with no gate.""", tests=_fix("gated_index")),
  Patch("constant-nan", """fold a comparison of constant NaNs as IEEE 754 has it

    They were equal, so Tensor(math.nan).isnan() was False.""", tests=_fix("constant_nan")),
  Patch("jit-inputs", """describe a TinyJit's whole-buffer inputs without a rewrite

    That was half the time of a small call.""", tests=_fix("jit_inputs")),
  Patch("zero-dividend", """fold an index of zero that is divided by a Variable

    If that could be zero too, padding a matmul raised a ZeroDivisionError.""", tests=_fix("zero_dividend")),
  Patch("packed-fallback", """shift the fallback of a gated load of a narrow type on WGSL

    It took the place of the whole word, so three fields in four read as zero.""", tests=_fix("packed_fallback")),
  Patch("buffer-gaps", """number a program's buffers as they are passed

    A buffer that was optimized out left a gap, which OpenCL read as a variable.""", tests=_fix("buffer_gaps")),
  Patch("amd-emulator", """keep inactive lanes from loading local memory in the AMD emulator

    Their addresses can be anything, so a load under a branch could crash it.""",
        upstream_tests=(Edit("../test/mockgpu/amd/emu.py", "_compile_mem_op.make_srcs", "Dict vgpr_a", "argument",
                             ",\n              '_active': _lane_active(exec_mask, lane)"),)),
]

LAYERS = [
  Patch("tree", """add Tensor.associative_scan

    An odd/even tree of ordinary ops scans any associative function of nested
    tensors in 2n combines, on any device, and autograd gives its gradient.
    No existing op changes.""",
        ("uop/axis.py", "uop/scan_tree.py", "mixin/scan/__init__.py"),
        ("test/scan_helpers.py", "test/scan_cases.py"), ("test/test_ops.py", *_unit("scan", "api", "tree")), budget=150, aliases=("in-place",)),
  Patch("pointwise", """run pointwise scans as kernels, and the cumulative ops through them

    Ops.SCAN holds the traced function, and its gradient is another SCAN. The
    scheduler lowers it to one kernel, or three for a long axis with few lanes,
    with the elementwise ops around it fused. Short scans stay ordinary ops. A
    float sum makes up for its rounding, and one of non-negative terms never falls.

    cummax, cummin and logcumsumexp go from quadratic time to linear, and are
    right on NaN and infinities. Narrow floats are accumulated in float32 at any
    length. Two tests that pinned 3 kernels now pin fewer.""",
        ("uop/scan.py", *[f"mixin/scan/{name}.py" for name in ("trace", "gradient", "sharded", "views", "cumulative")], "renderer/simd/*.py",
         "engine/alignment.py",
         *[f"schedule/kernel/{name}.py" for name in ("machine", "builder", "tasks")], "schedule/scan/*.py",
         *[f"schedule/fuse/{name}.py" for name in ("__init__", "graph", "hazards", "maxima")]),
        (*_unit("scan", "fusion", "inline", "schedules", "simd"), *_unit("kernel", "vectors"), *_unit("cumulative", "kernels")),
        (*_unit("scan", "sums", "sharded"), *_unit("cumulative", "values")),
        upstream_tests=(Edit("../test/null/test_schedule.py", "TestSchedule.test_simplify_padded_const", "Constant 3", "swap", "1"),
                        Edit("../test/null/test_schedule.py", "TestSchedule.test_logcumsumexp_backward", "Constant 3", "swap", "2")),
        aliases=("loop", "fusion", "broadcast", "tiles", "epilogues", "gpu", "inline", "placement", "sharded", "sums", "simd", "strided", "maxima",
                 "step-views", "cumulative")),
  Patch("index", """make scatter, sort, masked_select and the gradient of gather linear

    Ops.GATHER and Ops.SCATTER move elements along an axis, and each is the
    other's gradient. A gather, and a small scatter, become the one-hot forms
    that they were, so they fuse. A large scatter gets a kernel, with no atomics:
    a CPU's threads own parts of the table, and a GPU sorts the indices.

    Ops.ARGSORT is a radix sort of unsigned keys. NaN sorts as the largest value.
    With a count, as for topk, it selects.""",
        ("uop/index.py", "uop/one_hot.py", "uop/narrow.py", "mixin/index/*.py", "schedule/kernel/statements.py", "schedule/kernel/vector.py",
         "schedule/kernel/team.py", "schedule/kernel/fragments.py", "schedule/index/*.py"),
        ("test/index_helpers.py", *_unit("index", "kernels", "in_place", "gpu", "topk"), *_unit("kernel", "statements")),
        _unit("index", "values", "contexts", "properties", "backends", "sort", "compact"),
        upstream_tests=(Edit("../test/backend/test_edgecases.py", "TestNaNEdgeCases.test_sort_with_nan", "Attribute expectedFailure",
                             "replace", ""),),
        aliases=("index-in-place", "sort", "index-gpu", "compact")),
  Patch("matmul", """give large matmuls on a CPU packed panels and a block in registers

    The kernel takes any transposition, batch or Variable size, widens narrow
    operands as it packs them, and runs the elementwise ops that follow. Small
    matmuls, other devices, BEAM and CPU_MATMUL=0 keep the ordinary path.""",
        ("uop/product.py", "schedule/kernel/matmul.py", "schedule/matmul.py"), ("test/matmul_helpers.py", *_unit("matmul", "*"))),
  Patch("loops", """add Tensor.scan and while_loop, and run readouts and scans of matrices as loops

    Ops.LOOP takes its steps in order. Its batch axes go to threads, vectors and
    workgroups, and all its steps run in one kernel. Its gradient is a LOOP the
    other way, which recomputes a large carry from checkpoints. Scans, sorts and
    index ops in a step are inner loops, and writes into the carry are in place.
    Tensor.while_loop and Tensor.searchsorted are such loops too.

    A pointwise scan whose states are only reduced becomes such a loop, and
    never stores them. So does an associative scan of matrices.""",
        ("uop/loop.py", "uop/lanes.py", "uop/batch.py", "uop/writes.py", "engine/repeat.py", "mixin/loop/*.py", "mixin/scan/slices.py",
         "schedule/kernel/assign.py", "schedule/loop/*.py", "schedule/readout/*.py"),
        ("test/scan_lowerings.py", "test/scan_models.py", "test/loop_*.py",
         *_unit("loop", "kernels", "schedules", "nested", "tables", "while", "draws", "backends", "wide", "teams"), *_unit("kernel", "limits"),
         *_unit("scan", "slices", "gpu"), *_unit("cumulative", "long")),
        (*_unit("loop", "api", "checkpoints", "search"), *_unit("readout", "*"),
         *_unit("scan", "lowerings", "properties", "contexts", "backends", "order", "maxima")),
        aliases=("readout", "staging", "readout-epilogues", "replay", "sequential", "batch-axes", "step-kernel", "step-simd", "stretches", "slices")),
  Patch("tape", """launch a TinyJit's CPU kernels, and repeated ones, from a loop in C

    Python took 50 us for each, which was most of a decoded token. Threads now
    meet in about a microsecond, so they can share one step of a loop.""",
        ("engine/tape.py", "runtime/support/player.py"), _unit("loop", "tape")),
]

STACK = FIXES + LAYERS
UNTIL = {name: STACK[:count] for count, patch in enumerate(STACK, 1) for name in (patch.name, *patch.aliases)}
PARTS = {patch.name: [patch] for patch in FIXES} | {"scan": [patch for patch in STACK if patch.name not in ("threads", "tape")]}
