"""The exp2 that scan kernels use on a CPU."""
import numpy as np
import pytest
from tinygrad import Device, Tensor

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="other devices have their own")

def in_a_scan(x): return Tensor(x.reshape(3, -1)).exp2().associative_scan(lambda a, b: b).flatten().numpy()

def test_within_one_ulp_down_to_the_denormals():
  x = np.linspace(-149, 127.99, 300000, dtype=np.float32)
  want = np.exp2(x.astype(np.float64))
  assert (np.abs(in_a_scan(x) - want) <= np.spacing(want.astype(np.float32))).all()

def test_special_values():
  x = np.array([np.nan, np.inf, -np.inf, 0, 1e30, -1e30, 128, -151, 10], np.float32)
  np.testing.assert_array_equal(in_a_scan(x), [np.nan, np.inf, 0, 1, np.inf, 0, np.inf, 0, 1024])
