"""A copy of a view of a sharded buffer gathers it."""
from tinygrad import Device, Tensor

def test_view_is_gathered():
  devices = f"{Device.DEFAULT}:1", f"{Device.DEFAULT}:2"
  x = Tensor.arange(8).clone().shard(devices, 0).realize()
  y = Tensor(x.reshape(2, 4).uop.copy_to_device(devices)).realize()
  assert y.uop.axis is None and y.uop.buffer.bufs[1].numpy().tolist() == list(range(8))
