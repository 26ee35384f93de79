"""A CPU kernel carries a bfloat16 through a loop as its bits."""
import pytest
from tinygrad import Device, Tensor, dtypes
from tinygrad.codegen import to_program
from tinygrad.uop.ops import Ops

@pytest.mark.skipif(type(Device.default.renderer).__name__ not in ("ClangRenderer", "CPULLVMRenderer"), reason="needs LLVM on a CPU")
def test_a_maximum():
  x = Tensor(list(range(-101, 100))).cast(dtypes.bfloat16).realize()
  (call,) = x.max().schedule_linear().src
  assert {u.dtype for u in to_program(call.src[0], Device.default.renderer).src[1].src if u.op is Ops.BUFFER} == {dtypes.uint16}
  assert x.max().float().item() == 99

@pytest.mark.skipif(type(Device.default.renderer).__name__ != "ClangRenderer", reason="needs clang")
def test_a_gated_load():
  x = Tensor.ones(400, 70, dtype=dtypes.bfloat16).realize()
  assert x.pad((3, 4)).contiguous().float().sum(1).tolist() == [70] * 400
