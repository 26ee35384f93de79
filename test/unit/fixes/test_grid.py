"""A launch whose length has a large prime factor fits a GPU's grid."""
import numpy as np
import pytest
from tinygrad import Tensor
from tinygrad.codegen import to_program
from tinygrad.helpers import Target, prod
from tinygrad.renderer.wgsl import WGSLRenderer

SIZES = [65537, 5 * 131071]

@pytest.mark.parametrize("size", SIZES)
def test_large_prime_factor_fits_webgpu(size):
  (call,) = (Tensor.empty(size) + 1).schedule_linear().src
  info = to_program(call.src[0], WGSLRenderer(Target("WEBGPU"))).arg
  assert max(info.global_size) <= 65535 and size <= prod(info.global_size) * prod(info.local_size) < 1.01 * size

@pytest.mark.parametrize("size", SIZES)
def test_each_element_is_stored_once(size):
  x = Tensor((a := np.arange(size).astype(np.uint8)).copy()).realize()
  np.testing.assert_array_equal(x.assign(x + 1).numpy(), a + 1)
