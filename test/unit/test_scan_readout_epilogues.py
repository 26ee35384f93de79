"""The elementwise ops after a readout run in its kernel."""
import pytest
from tinygrad import Device, Tensor
from test.scan_helpers import compare, kernels
from test.scan_models import attention, attention_inputs, large_attention, large_mamba, tensors

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

@pytest.mark.parametrize("model", [large_attention, large_mamba])
def test_one_kernel(model): assert len(kernels(model(1024)[1])) == 1

def test_ratio_of_two_scans():
  def program(scan, q, k, v, g): return attention(scan, q, k, v, g)[1].sum(-1).tanh() / attention(scan, q, g, v * v, g)[1].sum(-1)
  assert len(kernels(program(Tensor.associative_scan, *tensors(attention_inputs())))) == 2
  compare(program, *attention_inputs(), order=0)

def test_ratio_of_two_readouts_of_one_scan():
  compare(lambda *args: (S := attention(*args)[1]).sum(-1) / (S * S).sum(-1), *attention_inputs(), order=0, tol=1e-3)
