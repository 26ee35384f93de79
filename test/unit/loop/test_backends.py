"""One small case of each kind of inner loop, for every back end."""
import numpy as np
import pytest
from tinygrad import Device, Tensor, dtypes
from tinygrad.schedule.kernel.machine import Machine
from test.loop_schedules import kernel_schedules, scheduled
from test.scan_helpers import same, to_numpy, to_tensor, uniform

@pytest.fixture(params=["rules", *kernel_schedules()[1:2]])
def schedule(request):
  with scheduled(request.param): yield

def test_an_inner_scan_and_a_gather(schedule):
  x, index = uniform(2, 4, 19), np.int32([[18, 0, 19, -1]] * 4)
  ys = to_tensor(x).scan(lambda _, x: (None, x.cumsum(1).gather(1, to_tensor(index))), None)[1]
  same(ys, x.cumsum(2)[..., [18, 0, 0, 0]] * [1, 1, 0, 0])

def test_writes_and_their_gradient(schedule):
  table, index = to_tensor(np.ones((2, 17), np.float32)), to_tensor(np.int32([[[3], [17]], [[3], [0]]]))
  last, _ = index.scan(lambda c, i: (c.scatter(1, i, c.gather(1, i).square() * 2), None), table)
  same(last.sum().gradient(table)[0][:, :4], [[1, 1, 1, 32], [4, 1, 1, 1]])

def test_a_table_beyond_local_memory():
  last, _ = Tensor([[5], [19999], [5]]).scan(lambda c, i: (c.scatter_reduce(0, i, i, "sum"), None), Tensor.zeros(20000, dtype=dtypes.int))
  assert to_numpy(last).nonzero()[0].tolist() == [5, 19999] and last[5].item() == 10

@pytest.mark.parametrize("schedule", ["repeated", *["rules", *kernel_schedules()[1:2]] * Machine(Device.DEFAULT).has_while], indirect=True)
def test_lanes_that_stop(schedule):
  x = to_tensor(np.float32([[1, 1], [9, 9], [3, 2], [.1, 0], [5, 0]]))
  last, steps = x.while_loop(lambda x: x.sum(1) < 9, lambda x: x * 2, max_steps=5)
  same(last.sum().gradient(x)[0][:, 0], [8, 1, 2, 32, 2])
  assert steps.tolist() == [3, 0, 1, 5, 1]

def test_a_sort_in_a_step():
  x = (uniform(1, 65) * 99).astype(np.int8)
  same(to_tensor(x).scan(lambda _, x: (None, x.argsort()), None)[1], x.argsort(kind="stable"))

def test_topk(): same(to_tensor(x := uniform(2, 70)).topk(2)[1], np.argsort(-x)[:, :2])
def test_searchsorted(): same(to_tensor(edges := np.sort(uniform(40))).searchsorted(to_tensor(x := uniform(5))), edges.searchsorted(x))

def test_fresh_draws():
  drawn = Tensor.empty(3).scan(lambda _, x: (None, Tensor.rand(4)), None, redraw=True)[1].flatten().tolist()
  assert len(set(drawn)) == 12 and 0 <= min(drawn) and max(drawn) < 1
