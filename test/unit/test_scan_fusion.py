"""What feeds a scan is computed inside its kernel."""
import numpy as np
import pytest
from tinygrad import Tensor, Device
from test.scan_helpers import add, h, kernels, same

scan, empty = Tensor.associative_scan, Tensor.empty

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")

def up_to_the_loop(y):
  calls = kernels(y)
  return calls[:1 + next(i for i, k in enumerate(calls) if k.src[0].arg.name.startswith("scan"))]

def test_mamba_leaves_are_never_stored():
  u, dt, A, B = empty(1, 256, 1024), empty(1, 256, 1024), empty(1024, 16), empty(1, 256, 16)
  (call,) = up_to_the_loop(h((dt[..., None] * A).exp(), (dt * u)[..., None] * B[:, :, None], axis=1))
  assert sorted(b.numel() for b in call.src[1:]) == sorted([u.numel() * 16] + [t.numel() for t in (u, dt, A, B)])

def test_costly_producer_is_not_repeated_across_a_broadcast():
  assert len(up_to_the_loop(h(empty(1000, 1).exp().expand(1000, 2**14), empty(1000, 2**14)))) == 2

def test_chain_of_shifts_does_not_blow_up():
  x = empty(2**14, 600)
  for i in range(12): x = x + x.roll(2**i % 600, 1)
  assert max(len(k.src[0].toposort()) for k in kernels(x.associative_scan(add, 1)) if k.src[0].arg.name.startswith("scan")) < 5000

def test_one_leaf_from_before_an_assign_and_one_from_after():
  x = Tensor.ones(1000).contiguous().realize()
  old = Tensor(x.uop)
  same(h(old, x.assign(x * 2).max().expand(1000)), np.arange(2, 2002, 2))

def test_input_of_a_scan_is_also_used_after_an_assign():
  x = Tensor.ones(600, 2).contiguous().realize()
  old = x + 1
  y = (old * x.assign(x * 5).max()).associative_scan(add)
  same(y[-1] + old[:2].sum(0), [6004, 6004])
