"""topk selects, and gives the first few of a stable sort."""
import math
from unittest import mock
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor
from tinygrad.schedule.index import plan
from test.scan_helpers import compare, devices, kernels, op_count, uniform

@pytest.fixture(params=["rules", "narrowed"])
def form(request):
  with Context(SCACHE=0), mock.patch.object(plan, "MOST_SELECTED", plan.MOST_SELECTED if request.param == "rules" else 0): yield

def check(a, k, axis=-1, largest=True, place=lambda t: t):
  ranks = np.unique(a, return_inverse=True)[1].reshape(a.shape)
  want = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
  values, indices = place(Tensor(a)).topk(k, axis, largest)
  np.testing.assert_array_equal(indices.numpy(), want)
  np.testing.assert_array_equal(values.numpy(), np.take_along_axis(a, want, axis))

@pytest.mark.parametrize("shape,k,axis", [((65,), 1, 0), ((3, 1001), 7, 1), ((333, 3), 2, 0), ((5000,), 300, 0)])
def test_ties(form, shape, k, axis): check((uniform(*shape) * 20).round(), k, axis)

@pytest.mark.parametrize("largest", [False, True])
def test_orders_and_special_values(form, largest):
  rising = np.arange(101, dtype=np.float32)
  mostly = [np.where(rising == 77, 0, value) for value in (math.nan, math.inf, -math.inf, -0.)]
  check(np.float32([rising, -rising, *mostly]), 3, largest=largest)

@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int64])
def test_dtypes(form, dtype): check((uniform(2, 99, low=0) ** 9 * 200).astype(np.int32).astype(dtype), 4, largest=False)

def test_gradients(form): compare(lambda _, x: x.topk(3)[0] ** 2, uniform(2, 99), order=2)

@pytest.mark.parametrize("first", [0, 1])
def test_both_results_outlive_an_assign_to_the_input(first):
  results = (x := Tensor(a := uniform(99)).realize()).topk(2)
  results[first].realize()
  x.assign(-x).realize()
  assert [y.tolist() for y in results] == [np.sort(a)[:-3:-1].tolist(), a.argsort()[:-3:-1].tolist()]

@pytest.mark.parametrize("axis", [0, 1])
def test_sharded(axis): check(uniform(2, 100), 3, place=lambda t: t.shard(devices(2), axis))

@pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels of a CPU")
def test_only_the_results_are_stored():
  calls = kernels(*Tensor.empty(32, 151936).topk(50))
  assert len(calls) <= 3 and max(call.src[1].max_numel() for call in calls) == 32 * 50

def test_narrowing_takes_under_half_of_the_ops_of_a_sort():
  with Context(SCACHE=0), mock.patch.object(plan, "MOST_SELECTED", 0):
    assert op_count(*Tensor.empty(10**6).topk(50)) < op_count(*Tensor.empty(10**6).sort()) / 2
