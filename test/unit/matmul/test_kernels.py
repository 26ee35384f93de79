"""Which matmuls get a kernel of their own, and what runs in it."""
import pytest
from tinygrad import Context, Tensor
from tinygrad.uop.ops import AxisType, Ops
from test.matmul_helpers import matmul_kernels, with_vectors
from test.scan_helpers import kernels, op_count

pytestmark = with_vectors
empty = Tensor.empty

def layer(): return (empty(4, 64, 256) @ empty(512, 256).T + empty(512)).gelu()

def test_a_layer_is_one_kernel(): assert len(kernels(layer())) == len(matmul_kernels(layer())) == 1

def test_narrow_operands_are_widened_in_it(): assert len(kernels(empty(256, 256) @ empty(256, 256, dtype="half").T)) == 1

def test_each_gradient_is_one_more():
  y = (x := empty(4, 64, 256)) @ (w := empty(512, 256)).T
  assert [call.src[0].arg.name[:6] for call in kernels(y, *y.gradient(x, w, gradient=empty(y.shape)))] == ["matmul"] * 3

def test_a_long_depth_is_not_split(): assert len(kernels(empty(32, 2**16) @ empty(2**16, 32))) == 1

def test_only_the_rows_that_are_used_are_computed(): assert op_count((empty(99, 512) @ empty(512, 512))[-1] + 1) == 2 * 512 * 512

def test_threads_share_it():
  with Context(NUM_CPU_THREADS=4): (call,) = kernels(layer())
  assert [r.vmax + 1 for r in call.src[0].toposort() if r.op is Ops.RANGE and r.arg[-1] is AxisType.THREAD] == [4]

@pytest.mark.parametrize("setting", [{"CPU_MATMUL": 0}, {"BEAM": 2}, {"NOOPT": 1}], ids=str)
def test_a_setting_turns_it_off(setting):
  assert matmul_kernels(layer())
  with Context(**setting): assert not matmul_kernels(layer())

ORDINARY = {
  "small": lambda: empty(64, 64) @ empty(64, 64),
  "many tiny ones": lambda: empty(2**16, 4, 4) @ empty(2**16, 4, 4),
  "constants": lambda: (Tensor(1.).expand(256, 256, 256) * Tensor(2.)).sum(-1) + empty(256, 256),
  "ints": lambda: empty(256, 256, dtype="int32") @ empty(256, 256, dtype="int32"),
  "summed in half": lambda: empty(256, 256, dtype="half").matmul(empty(256, 256, dtype="half"), dtype="half"),
  "another device": lambda: empty(256, 256, device="NULL") @ empty(256, 256, device="NULL"),
  "a convolution": lambda: empty(1, 64, 32, 32).conv2d(empty(64, 64, 3, 3)),
  "a one-hot operand": lambda: empty(256, dtype="int32").one_hot(4096).float() @ empty(4096, 256),
  "an operand that is never stored": lambda: (empty(2**14, 1) - empty(1, 2**14)).square() @ empty(2**14, 16),
  "weights that are decoded on the way": lambda: (empty(1024, 1024, dtype="int8") * empty(1024, 1)) @ empty(1024, 2),
  "a result that is never stored": lambda: (empty(2**14, 16) @ empty(16, 2**14)).max(1),
  "a batch that is innermost": lambda: Tensor.einsum("ikb,kjb->ijb", empty(8, 8, 2**14), empty(8, 8, 2**14)),
  "a few sums of its rows": lambda: (empty(512, 512) @ empty(512, 512)).sum(1)[:2] + 1,
  "a few of its results": lambda: (empty(512, 512) @ empty(512, 512)).diagonal() + 1,
  "a few of its results, of a long depth": lambda: (empty(32, 2**16) @ empty(2**16, 32)).diagonal() + 1,
}

@pytest.mark.parametrize("name", ORDINARY)
def test_keeps_the_ordinary_kernels(name):
  ours = [call.src[0] for call in kernels(ORDINARY[name]())]
  with Context(CPU_MATMUL=0): assert ours == [call.src[0] for call in kernels(ORDINARY[name]())]
