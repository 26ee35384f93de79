"""What the cells of a tile share is computed ahead of the loop over them."""
import math
import pytest
from tinygrad import Device, Tensor
from tinygrad.uop.ops import Ops
from test.scan_helpers import affine, loops

@pytest.mark.skipif(Device.DEFAULT != "CPU", reason="a GPU's work items stage nothing at a step")
@pytest.mark.parametrize("gate", [(99, 32, 1), (99, 1, 32), (1, 32, 32)])
def test_a_gate_is_computed_at_its_own_size(gate):
  leaves = Tensor.empty(gate).exp().expand(99, 32, 32), Tensor.empty(99, 32, 1) * Tensor.empty(99, 1, 32)
  (call,) = loops(Tensor.associative_scan(leaves, affine)[1].sum(1))
  (exp,) = [u for u in call.src[0].toposort() if u.op is Ops.EXP2]
  assert math.prod(r.vmax + 1 for r in exp.ranges) < 1.1 * math.prod(gate)
