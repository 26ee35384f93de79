"""Our changes to upstream's files. An edit names its place and holds only the new text."""
from typing import Literal, NamedTuple

class Edit(NamedTuple):
  file: str   # under tinygrad/
  scope: str  # dotted path of a class, function or assignment, or "" for the module
  node: str   # an ast node type and words that single it out within the scope, or "" for the scope itself
  action: Literal["before", "after", "replace", "body", "append"]  # body keeps the docstring, append stays on the node's last line
  text: str

class Part(NamedTuple):
  """A change that can be reviewed and exported by itself."""
  new_files: tuple[str, ...]  # globs from the root
  edits: tuple[Edit, ...]

THREADS = Part(("tinygrad/runtime/support/threads.py", "test/unit/test_cpu_threads.py"), (
  Edit("runtime/ops_cpu.py", "", "ImportFrom jit_loader", "after", "from tinygrad.runtime.support.threads import launch"),
  Edit("runtime/ops_cpu.py", "CPUProgram.__init__", "Assign lvp LVP", "after",
       "self.core, self.concurrently = self.runtimevars.get('core_id'), True"),
  Edit("runtime/ops_cpu.py", "CPUProgram.__call__", "For tid", "replace", """
    def run(tid:int): self.fxn(*[ctypes.c_uint64(tid if i == self.core else x) for i,x in enumerate(args)])
    self.concurrently = launch(run, global_size[0], self.concurrently)"""),
))

SCAN = Part(("tinygrad/*/scan*.py", "tinygrad/codegen/opt/scan.py", "tinygrad/mixin/route.py",
             "test/test_ops.py", "test/scan_helpers.py", "test/unit/test_scan_*.py"), (
  # the op. it goes last so that pickled graphs keep their numbering
  Edit("uop/__init__.py", "Ops.PYLITERAL", "", "after", """

    # ** 8 -- recurrence along an axis, read with GETTUPLE and lowered by the scheduler **
    SCAN = auto()"""),
  Edit("uop/ops.py", "dtype_from_uop", "MatchValue REWRITE_ERROR", "append", " | Ops.SCAN"),
  Edit("uop/ops.py", "UOp._shape", "MatchValue SOURCE", "append", " | Ops.SCAN"),
  Edit("uop/ops.py", "UOp._shape", "Compare in_tuple TUPLE", "append", " or in_tuple.op is Ops.SCAN"),
  Edit("uop/ops.py", "UOp.gettuple", "Compare in_tuple TUPLE", "append", " or self.op is Ops.SCAN"),
  Edit("uop/ops.py", "UOp.axis", "Assign in_tuple", "after",
       "if in_tuple.op is Ops.SCAN: return next((x.axis for x in in_tuple.src if x.axis not in (None, in_tuple.arg[1])), None)"),
  Edit("uop/spec.py", "spec_tensor", "Tuple valid_gettuple FUNCTION", "after", """
    (UPat(Ops.GETTUPLE, src=(UPat(Ops.SCAN, name="t"),), name="g"), valid_gettuple),
    (UPat(Ops.SCAN, dtypes.void, name="x"), lambda x: [s.dtype for s in x.src] == [s.dtype for s in x.arg[0].src]),"""),
  Edit("mixin/gradient.py", "", "ImportFrom renumber_invalid_outputs", "after", "from tinygrad.mixin.scan_gradient import scan_gradient"),
  Edit("mixin/gradient.py", "pm_gradient", "Tuple UNSHARD", "after", '(UPat(Ops.SCAN, name="scan"), scan_gradient),'),
  Edit("mixin/gradient.py", "compute_gradient", "BoolOp k FUNCTION TUPLE", "append", " or k.op is Ops.SCAN"),
  Edit("mixin/gradient.py", "compute_gradient", "Call len k src", "append", " if k.op is Ops.FUNCTION else len(k.src)"),
  Edit("schedule/multi.py", "rewrite_into_function", "", "before", """
    def scan_multi(root:UOp):
      # each device scans its own lanes. a gradient can arrive sharded along the scan axis itself, and is then gathered
      if (axis:=root.gettuple(0).axis) is None: return root.replace(src=tuple(s if s.axis is None else copy_multi(s, s.device) for s in root.src))
      local = root.replace(src=tuple(shard_srcs(root.src, axis)))
      return UOp.maketuple(*[local.gettuple(i).unshard(axis) for i in range(len(root.src))])

    """),
  Edit("schedule/multi.py", "multi_pm", "Tuple stack_multi", "after", '(UPat(Ops.SCAN, name="root"), scan_multi),'),
  Edit("schedule/rangeify.py", "", "ImportFrom multi_pm", "after", "from tinygrad.schedule.scan import lower_scans"),
  Edit("schedule/rangeify.py", "get_kernel_graph", "Assign earliest_rewrites", "after", "tsink = lower_scans(tsink, DEVICE_MAX_BUFS)"),
  # stock turns a COPY of a view of a sharded buffer into that view, and so loses the gather
  Edit("tensor.py", "contiguous_mops_to_view", "UnaryOp isinstance device str", "append", " and c.op is not Ops.COPY"),

  # the cumulative ops
  Edit("mixin/op.py", "", "ImportFrom ReduceMixin", "after", "from tinygrad.mixin.scan import ScanMixin"),
  Edit("mixin/op.py", "OpMixin", "Name ReduceMixin", "append", ", ScanMixin"),
  Edit("mixin/op.py", "OpMixin._split_cumalu", "", "replace", ""),
  Edit("mixin/op.py", "OpMixin.cumsum", "", "body", "return self.cast(self.sum().dtype).associative_scan(lambda a, b: a + b, axis)"),
  Edit("mixin/op.py", "OpMixin.cumprod", "", "body", "return self.associative_scan(lambda a, b: a * b, axis)"),
  Edit("mixin/op.py", "OpMixin.cummax", "", "body", """
    if self.ndim and self.max_shape[self._resolve_dim(axis)] > 2**31: raise OverflowError(f"int32 cannot index axis {axis} of {self.shape}")
    def first_max(a, b):
      # a span is (its max, the offset of that max, its length). the earlier span keeps a tie, and the first NaN wins
      later = ((a[0] < b[0]) | b[0].isnan()) & ~a[0].isnan()
      return later.where(b[0], a[0]), later.where(a[2] + b[1], a[1]), a[2] + b[2]
    return ScanMixin.associative_scan((self, zeros:=self.isnan().cast(dtypes.int32) * 0, zeros + 1), first_max, axis)[:2]"""),
  Edit("mixin/op.py", "OpMixin.logcumsumexp", "", "body", """
    if not self.shape: return self
    def add_scaled(a, b):
      # a span is (its max m, the sum of exp(x-m)). equal maxes are not subtracted, as they may be infinite
      later, scale = a[0] < b[0], a[0].ne(b[0]).where((a[0] < b[0]).where(a[0] - b[0], b[0] - a[0]), 0).exp()
      return later.where(b[0], a[0]), later.where(a[1], b[1]) * scale + later.where(b[1], a[1])
    x = self.cast(least_upper_dtype(self.dtype, dtypes.float32))
    # each term is exp(x-x) == 1, written out so that the gradient flows through the sums and not through the maxes
    peak, total = ScanMixin.associative_scan((x.detach(), x.isfinite().where(x - x.detach(), 0).exp()), add_scaled, axis)
    return (total.log() + peak.detach()).cast(self.sum().exp().dtype)"""),
  Edit("mixin/op.py", "OpMixin.masked_select", "Assign mask_cumsum mask cumsum", "after", """
    if isinstance(n:=x.numel(), int) and n > 256 and size != 0:
      from tinygrad.mixin.route import route
      out = type(self).full((size or n,), fill_value if size else Invalid, dtype=strong_dtype(x.dtype), device=x.device or mask.device)
      # a dropped element's slot is negative, and still tells the count
      slots = self._wrap_uop((mask.where(mask_cumsum, -mask_cumsum) - 1)._uop.copy_to_device(out._uop.device)).contiguous()
      return self._wrap_uop(route(out._uop, x._uop, slots._uop))[:size or abs(int(slots[-1].item()) + 1)]"""),
  Edit("mixin/op.py", "OpMixin.masked_select", "If counts size None", "replace", "if size is None: size = int(mask.sum().item())"),
  Edit("mixin/op.py", "", "alias sum_acc_dtype", "append", ", strong_dtype"),
  Edit("nn/onnx.py", "get_onnx_ops.CumSum", "", "body", """
    start = 0 if exclusive else None
    return X.cast(X.sum().dtype).associative_scan(Tensor.add, _resolve_const(axis), bool(reverse), initial=start, exclusive=bool(exclusive))"""),
))

PARTS = {"threads": THREADS, "scan": SCAN}
