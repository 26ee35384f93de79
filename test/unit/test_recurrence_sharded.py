"""Tensor.scan on several devices."""
import pytest
from tinygrad import Tensor
from tinygrad.uop.ops import Ops
from test.recurrence_helpers import compare_scan, rnn
from test.scan_helpers import devices, leaves, uniform

@pytest.mark.parametrize("axis", [None, 1, 2], ids=["copied", "lanes", "state"])
def test_sharded(axis):
  compare_scan(rnn, uniform(3, 4, 2), uniform(4, 2), uniform(2, 2), place=lambda t: t.shard(devices(2), axis if t.ndim == 3 else None))

def test_sharded_lanes_stay_where_they_are():
  x, h, w = (Tensor.empty(s).shard(devices(2), axis).realize() for s, axis in (((3, 4, 2), 1), ((4, 2), 0), ((2, 2), None)))
  ys = leaves(rnn(Tensor.scan, x, h, w))
  assert [y.uop.axis for y in ys] == [0, 1] and all(call.src[0].op is Ops.SINK for call in Tensor.linear_with_vars(*ys)[0].src)
