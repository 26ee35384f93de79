"""The ordered patches that the change reaches a reviewer in. Their edits of upstream's files are in _edits.py, under the same names."""
import inspect
from typing import NamedTuple
from extra._edits import Edit
from extra._unhooks import UNHOOKS

SPARE_LINES = 412  # in 0.14.0, under upstream's cap of 26,000

class Patch(NamedTuple):
  name: str
  message: str
  files: tuple[str, ...] = ()            # under tinygrad/
  tests: tuple[str, ...] = ()
  value_tests: tuple[str, ...] = ()      # these go to upstream's test/backend, which its CI runs on every back end
  upstream_tests: tuple[Edit, ...] = ()  # applied if the checkout has them
  budget: int = 0                        # the most lines that the stack may have added up to here
  alone: bool = False                    # applies to stock by itself

  @property
  def unhook(self) -> tuple[Edit, ...]: return UNHOOKS.get(self.name, ())

  def commit_message(self, over_cap:bool) -> str:
    note = "\n\nThe cap on lines in tinygrad/ has to rise for this." if over_cap else ""
    return inspect.cleandoc(self.message) + note + "\n\nAn AI model wrote this patch."

def _unit(*names:str) -> tuple[str, ...]: return tuple(f"test/unit/test_{name}.py" for name in names)
def _scheduler(*names:str) -> tuple[str, ...]: return tuple(f"schedule/scan/{name}.py" for name in names)
def _readout(*names:str) -> tuple[str, ...]: return _scheduler(*[f"readout/{name}" for name in names])
def _recurrence(*names:str) -> tuple[str, ...]: return _scheduler(*[f"recurrence/{name}" for name in names])
def _index(*names:str) -> tuple[str, ...]: return tuple(f"schedule/index/{name}.py" for name in names)

STACK = [
  Patch("tree", """add Tensor.associative_scan

    An odd/even tree of ordinary ops scans any associative function of nested
    tensors in 2n combines, on any device, and autograd gives its gradient.

    Long cumprods and integer cumsums of 2^16 elements or more go through it. They
    then run far faster on a CPU, but take about 3*log2(n) kernels in place of 3,
    and longer to compile. A float cumsum stays as it is, since multinomial needs
    a sum that never falls.

    Three one-line fixes keep the tree's kernels from faults that were there
    before: an aligned load of a view at an odd offset, a variable declared among
    the buffers, and a gate on a loop of Variable length.""",
        ("uop/axis.py", "uop/scan_tree.py", "mixin/nested.py", "mixin/scan.py", "mixin/scan_operands.py", "mixin/scan_graph.py"),
        ("test/scan_helpers.py", "test/scan_cases.py", *_unit("unaligned", "variable_order")),
        ("test/test_ops.py", *_unit("scan_api")), budget=200),
  Patch("loop", """run a pointwise scan as one loop on a CPU

    Ops.SCAN holds the traced function, and the scheduler lowers it to one
    kernel in place of the tree's 3*log2(n). Its inputs and its result are still
    stored by kernels of their own. Its gradient is another SCAN.""",
        ("uop/scan.py", "mixin/scan_trace.py", "mixin/scan_gradient.py",
         *_scheduler("__init__", "graph", "builder", "serial", "arguments")), _unit("scan_loop"), budget=SPARE_LINES),

  Patch("threads", """overlap a CPU kernel's launches when they are independent

    THREAD launches ran one after another. They now share a pool, if no launch
    touches an element that another one writes and no output aliases an input.""",
        ("codegen/independence.py", "runtime/support/threads.py"), _unit("cpu_threads"), alone=True),
  Patch("sharded-copy", """gather a copied view of a sharded buffer

    The COPY was turned into the view itself, so each device kept only its shard.""", tests=_unit("sharded_copy"), alone=True),
  Patch("assigned-view", """copy a contiguous slice of a buffer that is being assigned

    As a view it became a separate argument, and the scheduler could not see
    that x[1:] = x[:-1].contiguous() reads what it writes.""", tests=_unit("assigned_view"), alone=True),
  Patch("device-num", """bind _device_num for a kernel that went through instruction selection

    On CPU:X86 a sharded kernel with many arguments raised "unbound Variable".""", tests=_unit("device_num"), alone=True),
  Patch("grid", """round up a launch whose length has no factors that fit the grid

    On WebGPU, an elementwise op on 65,537 elements raised "cannot limit dim".""", ("codegen/grid.py",), value_tests=_unit("grid"), alone=True),
  Patch("function-kernel", """keep a custom kernel's PARAMs out of a function's arguments

    The gradient of a @function that held a kernel with more arguments than the
    function itself raised an IndexError.""", tests=_unit("function_kernel"), alone=True),
  Patch("schedule-settings", """key the schedule cache by the settings that a schedule depends on

    MAX_KERNEL_BUFFERS had no effect on a graph that was scheduled before. The
    key also takes the thread count, DEV and VALIDATE_WITH_CPU, so that a
    scheduler may build kernels that depend on them.""", tests=_unit("schedule_settings"), alone=True),
  Patch("stack-probes", """probe large stack frames in clang's x86 kernels

    Windows faults on a frame that skips its 4 KB guard page.""", tests=_unit("stack_probes"), alone=True),
  Patch("variable-bound", """leave a loop's bound alone when simplifying under a valid

    Under the valid 1 < n, a Variable n of at most 2 became a constant inside
    its RANGE. The kernel then had a loop with no end, and did not compile.""", tests=_unit("variable_bound"), alone=True),
  Patch("emulated-after", """let a kernel keep an emulated float in a register

    The AFTER of such a register was cast like a value, so a long max of fp8
    failed verification. The max also has to start from a finite value where
    the type has no infinity.""", tests=_unit("emulated_after"), alone=True),
  Patch("exp2", """halve the ops of the float32 exp2

    Gates are exponentials, and exp2 was most of a Mamba step on a CPU. Results
    are still within 1 ulp, but some differ in the last bit.""", ("codegen/decomp/exp2.py",), _unit("exp2"), alone=True),
  Patch("dropped-store", """keep what a store waited for when it folds away

    A reduce whose terms folded to zero late lost the start of its accumulator,
    and gave whatever the stack held.""", value_tests=_unit("dropped_store"), alone=True),
  Patch("merged-ranges", """merge two loops only while both are still there

    After one merge, a loop that was gone could be merged again. A reduce then
    counted each term several times.""", value_tests=_unit("merged_ranges"), alone=True),
  Patch("log-of-zero", """make logsumexp and logaddexp right at infinities

    They were NaN where the maximum is infinite, which breaks a textbook CTC.
    A sum of nothing but -inf is now -inf, and has no gradient.""", value_tests=_unit("log_of_zero"), alone=True),
  Patch("wide-cdf", """build multinomial's CDF in float32

    In bfloat16 it had so few distinct values that most weights were never drawn.""", value_tests=_unit("wide_cdf"), alone=True),
  Patch("tiny-weights", """draw no zero weight in multinomial while a positive one is left

    The key of a tiny weight overflowed to -inf, which is that of a zero. Keys
    are now logs, in the same order, so a seed draws what it did.""", value_tests=_unit("tiny_weights"), alone=True),
  Patch("llvm-views", """promise LLVM no alignment on a CPU

    A view may start at any element, and an aligned vector load of it faults.""", tests=_unit("llvm_views"), alone=True),
  Patch("amd-arrays", """allocate AMDLLVM's arrays in address space 5

    LLVM aborted the process on an array that it could not turn into registers.""", tests=_unit("amd_arrays"), alone=True),
  Patch("ptx-arrays", """keep an array in .local memory if PTX indexes it at run time

    That raised "dynamic register indexing", and the gate of a load from a
    register was ignored.""", ("renderer/ptx_private.py",), _unit("ptx_arrays"), alone=True),
  Patch("bf16-registers", """keep the bits of a bfloat16 in a CPU kernel's registers

    LLVM 19 moves a bfloat16 through a loop or a branch by calling __truncsfbf2,
    which the libgcc of Debian 12 lacks.""", ("renderer/bf16_registers.py",), _unit("bf16_registers"), alone=True,
        upstream_tests=(Edit("../test/backend/test_linearizer.py", "TestLinearizer.test_arg_acc_dtype.helper_arg_acc_dtype", "Assign local", "after",
                             """
          holds_bits = type(Device.default.renderer).__name__ in ("ClangRenderer", "CPULLVMRenderer")
          if holds_bits and expected_dtype == dtypes.bfloat16: expected_dtype = dtypes.uint16"""),)),
  Patch("loop-idioms", """keep clang from searching a kernel's loops for a CRC

    In clang 22 that search is exponential in the depth of a loop's body, and a
    bfloat16 pow in one never finished compiling.""", ("runtime/support/loop_idioms.py",), _unit("loop_idioms"), alone=True),
  Patch("integer-gradient", """stop a gradient at integer divisions and bitwise ops

    They had no rule, so a float that was scaled by one could not be differentiated.""", value_tests=_unit("integer_gradient"), alone=True),
  Patch("estimates", """simplify a kernel's symbolic estimates

    They had a term for each op, and hashing a few hundred overflowed the stack.""", tests=_unit("estimates"), alone=True),

  Patch("in-place", """make `a += b` on a scan's operand mean `a = a + b`

    It changed no input before either, but it did change the operand for the
    rest of the function, and it could not broadcast.""", ("mixin/immutable.py",), _unit("scan_in_place")),
  Patch("fusion", """compute a scan's input inside its kernel

    Views and elementwise ops are read through, so a Mamba layer never stores
    its gates. That can put a read of a buffer in a kernel that has to run after
    an assign to it, so a pass over graphs with scans copies such buffers first.""", _scheduler("reader", "plan", "hazards"), _unit("scan_fusion")),
  Patch("broadcast", """run every pointwise function as a SCAN

    Leaves that broadcast, have a Variable size or are sharded on another axis
    went to the tree, as did a function that captures a tensor.""", ("mixin/scan_pointwise.py", "schedule/multi_scan.py"), _unit("scan_broadcast")),
  Patch("tiles", """scan tiles of lanes, and chunks of long ones

    Tiles vectorize, hide the latency of the carry and go to threads. An axis
    with too few lanes for that is reduced in chunks and then rescanned.""",
        _scheduler("kernels", "lanes", "tiles", "turn", "carry", "loop", "chunks"), _unit("scan_tiles")),
  Patch("epilogues", """run the elementwise ops and the store after a scan in its kernel

    This saves a pass over the result, and its buffer.""", _scheduler("epilogues"), _unit("scan_epilogues")),
  Patch("gpu", """run scan kernels on GPUs

    A work item takes a lane. With few lanes after the axis, a workgroup takes a
    stretch of memory, and scans it in local memory. Either way, neighbouring
    items touch neighbouring elements. No element is stored twice.""", _scheduler("gpu"), _unit("scan_compile")),
  Patch("inline", """keep short and constant scans as ordinary ops

    They fuse and fold as _cumalu does, so a short axis that is then reduced
    takes no buffer.""", _scheduler("inline"), _unit("scan_inline")),
  Patch("placement", """run a deviceless scan on the device that uses it

    It went to the tree, which has nowhere to store its levels.""", _scheduler("placement"), _unit("scan_placement")),
  Patch("sharded", """scan along a sharded axis

    Each device scans its part, and only the totals of the parts are copied.
    Deciding whether such a copy is of a view could loop in fold_where_closure,
    which now leaves a constant condition alone.""", ("mixin/scan_sharded.py",), value_tests=_unit("scan_sharded")),
  Patch("sums", """make up for the rounding of a scan's float sum

    Each block's rounding error is carried into the next, so a float32 sum stays
    within 4 ulp at any length. A sum of non-negative terms never falls,
    which multinomial needs.""", _scheduler("sums"), value_tests=_unit("scan_sums")),
  Patch("simd", """scan the contiguous axis in SIMD registers

    A light body takes 8 steps at a time, so one thread scans a long lane in one
    pass, as fast as it copies it. A heavier body gains too, on one or two lanes.
    A loop of the new SIMD axis is written with vector types and shuffles, so its
    speed does not depend on clang's version.""",
        ("renderer/simd.py", *_scheduler("simd", "division")), _unit("simd_loops", "scan_simd")),
  Patch("strided", """vectorize a costly step across rows

    Rows are copied into an array and back, a turn at a time. clang's own
    gathers made logcumsumexp along the last axis twice as slow on Intel CPUs.""", _scheduler("strided"), _unit("scan_strided")),
  Patch("readout", """reduce a scan's states inside its kernel

    If the states are only summed, maximized or cut to the last step, they stay
    in the cache and are never stored.""",
        _readout("__init__", "cone", "job", "order", "jobs", "problem", "plan", "kernel", "program", "tile", "step", "states", "outputs",
                 "destinations", "checkpoints") + _scheduler("spill"), ("test/scan_models.py",), _unit("scan_readout")),
  Patch("maxima", """compute once what is searched for its maximum after a scan

    argmax and the gradient of a maximum look for the elements that equal it,
    and two kernels need not round those alike.""", ("mixin/scan_maxima.py", *_scheduler("maxima")), value_tests=_unit("scan_maxima")),
  Patch("staging", """compute what a tile shares ahead of its step

    A gate's exp then runs once for each key and not for each state, and the
    loop over the tile reads its operands in order.""", _readout("staging"), _unit("scan_staging")),
  Patch("readout-epilogues", """run the elementwise ops after a readout in its kernel

    Mamba and linear attention are then one kernel each.""", _readout("epilogues"), _unit("scan_readout_epilogues")),
  Patch("step-views", """realize a small view of a scan's result without the rest

    Realizing S[:, -1] stored all of S. It now gets a buffer of its own, unless
    a live tensor could tell.""", ("mixin/scan_views.py",), _unit("scan_step_views")),
  Patch("replay", """recompute a scan's states in the kernel of its gradient

    The forward kernel keeps one state in 16, and the backward one runs each
    stretch again just before it walks it back. A gradient of second order, or
    through a maximum or an exclusive scan, still stores the states.

    These kernels nest loops deeply enough for CPU:X86 to mix up their labels,
    which this mends.""", _readout("replay", "heads"), value_tests=_unit("scan_replay")),
  Patch("sequential", """add Tensor.scan

    A step that is not associative is traced once and scheduled once, and its
    kernels are called for each step, so compile time does not grow with the
    length. Its gradient is the same node the other way, which sums the
    gradients of what the step captures.""",
        ("uop/recurrence.py", "mixin/recurrence.py", "mixin/recurrence_trace.py", "mixin/recurrence_gradient.py", *_scheduler("batched"),
         *_recurrence("__init__", "prepare", "repeat")), ("test/recurrence_helpers.py",), _unit("recurrence")),
  Patch("batch-axes", """find the batch axes of a scan's step

    No op mixes along such an axis, so a device that holds a shard of it runs
    its own lanes, and only the gradients of weights are reduced.""",
        ("uop/recurrence_lanes.py", "schedule/multi_recurrence.py"), value_tests=_unit("recurrence_sharded")),
  Patch("step-kernel", """run all steps of Tensor.scan in one kernel

    Tiles of lanes go to threads, work items or workgroups. The carry and the
    step's values stay in arrays, and a lookup by a tensor is a load.""",
        _recurrence("plan", "tiles", "held", "program", "kernel", "epilogues"), _unit("recurrence_kernels")),
  Patch("step-simd", """vectorize the statements of a step

    A matmul keeps a block of its results in registers. Small matrices are
    vectorized across their lanes.""", _recurrence("vector"), ("test/recurrence_plans.py",), _unit("recurrence_plans")),
  Patch("stretches", """recompute a large carry in the gradient of Tensor.scan

    The scan becomes one over stretches of steps, whose gradient runs each
    stretch again.""", ("mixin/recurrence_stretches.py",), value_tests=_unit("recurrence_stretches")),
  Patch("slices", """run an associative scan of matrices as a recurrence

    A body that is not pointwise took the tree, which does twice the work in
    3*log2(n) kernels. The scheduler now picks a loop, loops over chunks or the
    tree, for the gradient too.""",
        ("mixin/scan_slices.py", *_scheduler("batch"), *_recurrence("associative")), _unit("scan_slices")),
  Patch("cumulative", """route every cumulative op, and ONNX's CumSum, through associative_scan

    cummax, cummin and logcumsumexp go from quadratic time to linear, and are
    right on NaN and infinities. Narrow floats are accumulated in float32 at any
    length, so a half cumprod no longer overflows on its way to a small result.
    Two tests that pinned 3 kernels now pin fewer.""",
        ("mixin/cumulative.py",), ("test/scan_lowerings.py", *_unit("cumulative_schedule", "cumulative_long")),
        _unit("cumulative", "scan_lowerings", "scan_properties", "scan_contexts"),
        upstream_tests=(Edit("../test/null/test_schedule.py", "TestSchedule.test_simplify_padded_const", "Constant 3", "swap", "1"),
                        Edit("../test/null/test_schedule.py", "TestSchedule.test_logcumsumexp_backward", "Constant 3", "swap", "2"))),
  Patch("prune", """keep the kernel that fills a buffer which a pruned jit then updates

    It depends on no input, so it ran once, and each call went on from what the
    last one had left.""", tests=_unit("prune"), alone=True),
  Patch("lookups", """make two more kinds of lookup one load

    A table that is masked, as in c.where(0, x)[ids], was summed over for each
    index. An index that was cast from a uint64 failed verification.""", tests=_unit("lookups"), alone=True),
  Patch("index", """make scatter, x[ids] = v and the gradient of gather linear

    Ops.GATHER and Ops.SCATTER move elements along an axis, and each is the
    other's gradient. A gather, and a small scatter, become the one-hot forms
    that they were, so they fuse. A large scatter gets a kernel, whose threads
    take lanes, ranges of the bins, or bins of their own. No atomics are used.""",
        ("uop/index.py", "uop/one_hot.py", "mixin/index.py", "mixin/index_gradient.py", "schedule/multi_index.py",
         *_index("__init__", "plan", "target", "serial")),
        ("test/index_helpers.py", *_unit("index_kernels")), _unit("index", "index_contexts")),
  Patch("index-in-place", """scatter straight into the buffer that keeps the result

    This saves a copy of the table, and x[ids] = v touches only its rows.""", _index("destinations"), _unit("index_in_place")),
  Patch("sort", """sort by radix

    Ops.ARGSORT orders unsigned keys, and a gather moves the values. Its passes
    share their kernels, so compile time does not grow with the length. A short
    axis counts ranks, in ordinary ops. NaN sorts as the largest value.""",
        ("mixin/sort.py", *_index("radix")), value_tests=_unit("sort"),
        upstream_tests=(Edit("../test/backend/test_edgecases.py", "TestNaNEdgeCases.test_sort_with_nan", "Attribute expectedFailure",
                             "replace", ""),)),
  Patch("index-gpu", """scatter in linear time on GPUs

    Sorted by index, the elements of a bin form a run, which a scan joins. The
    result is the same on every run, as it would not be with atomics.""", _index("runs"), _unit("index_compile"),
        _unit("index_backends", "index_properties")),
  Patch("compact", """make masked_select and nonzero linear

    A cumsum of the mask gives each kept element its slot, and a scatter moves it.
    Input that is short, symbolic or deviceless keeps the one-hot form.""", ("mixin/compact.py",),
        tests=_unit("scan_limits"), value_tests=_unit("compact", "scan_backends", "scan_order")),
]

PARTS = {patch.name: [patch] for patch in STACK if patch.alone} | {"scan": [patch for patch in STACK if patch.name != "threads"]}
