"""A pointwise function is one loop, whatever it broadcasts or captures."""
import pytest
from tinygrad import Device, Tensor, Variable, dtypes
from test.scan_helpers import affine, compare, devices, gates, h, kernels, loops, uniform

scan, empty = Tensor.associative_scan, Tensor.empty

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

def test_broadcast_where_cast_and_captured_take_one():
  w = empty(2**14)
  def fn(l, r): return l[0] | r[0], r[0][:, None].where(r[1], l[1] + r[1] + w * r[0][:, None].float())
  calls = kernels(scan((empty(1000, dtype=dtypes.bool), empty(1000, 2**14)), fn)[1])
  assert calls[0].src[0].arg.name.startswith("scan") and len(calls) <= 2

def test_variable_length():
  n = Variable("n", 1, 99).bind(5)
  assert len(loops(h(empty(99)[:n], empty(99)[:n]))) == 1

def test_sharded_on_another_axis():
  compare(lambda scan, a, b: scan((a, b), affine), gates(9, 1), uniform(9, 4), place=lambda t: t.shard(devices(2), 1 if t.shape[1] == 4 else None))
