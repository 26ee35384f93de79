"""Short and constant scans stay ordinary ops, and a deviceless one runs where it is used."""
import pytest
from tinygrad import Device, Tensor, Variable
from tinygrad.uop.ops import Ops
from test.scan_helpers import add, compare, devices, kernels, scan_kernels, mul, same, uniform, where

empty = Tensor.empty

def scratch(y):
  """The most elements in a buffer that is written."""
  return max(k.src[1].max_numel() for k in kernels(y))

def test_short_sum_fuses_into_a_reduce(): assert len(kernels(empty(4, 32).associative_scan(add, 1).sum(1))) == 1

@pytest.mark.parametrize("fn,n", [(add, 16), (mul, 16), (add, 200), (Tensor.maximum, 16)])
def test_short_axis_that_is_reduced_is_never_stored(fn, n):
  x = empty(4096, n)
  assert scratch((x[:, None] - x[None]).associative_scan(fn, -1).abs().sum(-1)) == 4096**2

def test_last_of_a_short_axis_is_all_that_is_stored(): assert scratch(empty(2**20, 16).associative_scan(add, 1)[:, -1].contiguous()) == 2**20

@pytest.mark.parametrize("fn", [add, mul, lambda a, b: where(a < b, b, a)])
def test_values(fn): compare(lambda scan, x: scan(x, fn, 1, True).sum(1), uniform(2**12, 16))

@pytest.mark.parametrize("n", [2, 8])
def test_assign_to_the_input_from_a_row_of_the_result(n):
  x = Tensor(a := uniform(n, 64)).realize()
  want = a - a.max(0)
  x -= x.associative_scan(Tensor.maximum)[-1]
  same(x, want)

def test_constant_sum_folds():
  (call,) = kernels(Tensor.ones(10**6, buffer=False).associative_scan(add) + empty(10**6))
  assert not any(u.op is Ops.REDUCE for u in call.src[0].toposort()) and not call.src[0].arg.name.startswith("scan")

@pytest.mark.parametrize("n", [0, 3])
def test_variable_that_may_be_zero(n):
  assert Tensor.ones(512).contiguous()[:Variable("n", 0, 512).bind(n)].associative_scan(add).sum().item() == n * (n + 1) // 2

# ***** a deviceless scan runs where it is used *****

def test_deviceless_scan_runs_where_it_is_used():
  ys = [(Tensor.arange(600).associative_scan(add) + Tensor.ones(600, device=device)).to(Device.DEFAULT) for device in devices(2)]
  Tensor.realize(*ys)
  assert [y[-1].item() for y in ys] == [599 * 300 + 1] * 2

def test_it_is_a_loop(): assert len(scan_kernels(Tensor.arange(600).associative_scan(add) + Tensor.empty(600))) == 1
