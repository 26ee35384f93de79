"""A deviceless scan runs where it is used."""
from tinygrad import Device, Tensor
from test.scan_helpers import add, devices, loops

def test_deviceless_scan_runs_where_it_is_used():
  ys = [(Tensor.arange(600).associative_scan(add) + Tensor.ones(600, device=device)).to(Device.DEFAULT) for device in devices(2)]
  Tensor.realize(*ys)
  assert [y[-1].item() for y in ys] == [599 * 300 + 1] * 2

def test_it_is_a_loop(): assert len(loops(Tensor.arange(600).associative_scan(add) + Tensor.empty(600))) == 1
