"""The float32 exp2 of back ends that have none of their own."""
import numpy as np
from tinygrad import Context, Tensor, UOp, dtypes
from tinygrad.codegen.decomp.transcendental import xexp2
from tinygrad.uop.ops import GroupOp

def exp2(x):
  with Context(TRANSCENDENTAL=2): return Tensor(x).exp2().numpy()

def test_within_one_ulp_down_to_the_denormals():
  x = np.linspace(-149, 127.99, 300000, dtype=np.float32)
  want = np.exp2(x.astype(np.float64))
  assert (np.abs(exp2(x) - want) <= np.spacing(want.astype(np.float32))).all()

def test_special_values():
  x = np.array([np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 128, -151, 10], np.float32)
  np.testing.assert_array_equal(exp2(x), [np.nan, np.inf, 0, 1, np.inf, 0, np.inf, 0, 1024])

def test_op_count(): assert sum(u.op in GroupOp.ALU for u in xexp2(UOp.param(0, dtypes.float32, ())).toposort()) <= 32
