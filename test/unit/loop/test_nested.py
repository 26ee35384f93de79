"""A scan, a sort, a gather or a scatter in a step is an inner loop of the same kernel."""
import numpy as np
import pytest
from tinygrad import Device, Tensor, TinyJit, Variable
from test.loop_helpers import compare_scan, on_cpu, python_loop
from test.loop_schedules import all_schedules, scheduled
from test.scan_helpers import affine, assert_close, devices, kernels, matmul, op_count, sequential, to_torch, uniform

def is_ours(x): return isinstance(x, Tensor)
def associative(x): return Tensor.associative_scan if is_ours(x) else sequential
def picks(x, bins): return (x.abs() * 1000).int() % bins if is_ours(x) else (x.float().abs() * 1000).long() % bins
def sort(x): return x.sort(-1)[0]
def inner(scan, h, x): return scan(x, lambda g, v: ((g := (g * h[:, 0] + v).tanh()), g), h[:, 1], 1)[1]
def twice_nested(scan, h, x):
  return scan(x.reshape(len(x), 4, -1), lambda g, v: ((g := (g / 2 + v).cumsum(1).sin()), g), h[:, :x.shape[1] // 4], 1)[1].flatten(1)

STEPS = {
  "cumsum": lambda scan, h, x: (h * x).cumsum(1),
  "cumsum across lanes": lambda scan, h, x: (h * x).cumsum(0),
  "cummin": lambda scan, h, x: (h + x).cummin(1)[0],
  "logcumsumexp": lambda scan, h, x: (h + x).logcumsumexp(1),
  "affine": lambda scan, h, x: associative(h)((h.sigmoid(), x), affine, 1, True)[1],
  "matrices": lambda scan, h, x: associative(h)((h + x).reshape(len(h), -1, 2, 2) / 2, matmul, 1).flatten(1),
  "scan": inner,
  "two deep": twice_nested,
  "sort": lambda scan, h, x: sort(h + x),
  "topk": lambda scan, h, x: h * (h + x).topk(2)[0].sum(1, keepdim=True) + x,
  "gather": lambda scan, h, x: h.gather(1, picks(x, h.shape[1])) + x,
  "scatter": lambda scan, h, x: x.scatter_reduce(1, picks(x, h.shape[1]), h, "sum"),
}

def program(name): return lambda scan, x, h: scan(x, lambda h, x: ((h := STEPS[name](scan, h, x).sin()), h), h)

@pytest.mark.parametrize("name", STEPS)
def test_values_and_gradients(name): compare_scan(program(name), uniform(3, 5, 68), uniform(5, 68), tol=1e-3)

@pytest.mark.parametrize("schedule", all_schedules()[1:])
def test_schedules(schedule):
  def step(h, x): return (h := ((h + x) / 8).cumsum(1).gather(1, picks(x, 20)).sin()), h
  with scheduled(schedule): compare_scan(lambda scan, x, h: scan(x, step, h), uniform(3, 5, 20), uniform(5, 20))

def test_second_order(): compare_scan(program("scan"), uniform(3, 2, 4), uniform(2, 4), order=2)

@on_cpu
@pytest.mark.parametrize("name", STEPS)
def test_one_kernel_each_way(name):
  last, ys = program(name)(Tensor.scan, x := Tensor.empty(50, 5, 68), h := Tensor.empty(5, 68))
  calls = kernels(ys, *ys.gradient(x, h, gradient=Tensor.empty(ys.shape)))
  assert [call.src[0].arg.name[:10] for call in calls] == ["scan_steps"] * 2

@on_cpu
@pytest.mark.parametrize("name", ["cumsum", "sort", "topk", "gather", "scatter"])
def test_work_is_linear(name):
  short, long = (op_count(program(name)(Tensor.scan, Tensor.empty(4, 1, n), Tensor.empty(1, n))[1]) for n in (1000, 16000))
  assert long < 24 * short

@pytest.mark.parametrize("name", ["cumsum", "scan", "gather", "scatter", "sort"])
def test_sharded_lanes_stay_where_they_are(name):
  x, h = (Tensor.empty(shape).shard(devices(2), len(shape) - 2) for shape in ((3, 4, 20), (4, 20)))
  assert program(name)(Tensor.scan, x, h)[1].uop.axis == 1
  compare_scan(program(name), uniform(3, 4, 20), uniform(4, 20), place=lambda t: t.shard(devices(2), t.ndim - 2), order=0)

def test_an_inner_sum_is_accurate_and_never_falls():
  sums = Tensor(a := uniform(2, 2**16, low=0) * (uniform(2, 2**16, seed=1) > 0)).scan(lambda _, x: (None, x.cumsum(0)), None)[1].numpy()
  assert np.abs(sums - a.astype(float).cumsum(1)).max() < 5e-7 * sums.max()
  assert (np.diff(sums) >= 0).all() and (np.diff(sums)[a[:, 1:] == 0] == 0).all()

def test_a_long_sort_is_stable():
  order = Tensor(a := (uniform(2, 300) * 9).round()).scan(lambda _, x: (None, x.argsort()), None)[1]
  np.testing.assert_array_equal(order.numpy(), a.argsort(kind="stable"))

def test_variable_inner_length():
  run = TinyJit(lambda x, n: x[:, :n].scan(lambda h, x: (h + (x * h).cumsum(0).sin().sum(), None), 1.)[0].realize())
  x = Tensor(a := uniform(3, 40)).realize()
  for n in 40, 1, 17, 16:
    want = python_loop(to_torch(a[:, :n]), lambda h, x: (h + (x * h).cumsum(0).sin().sum(), None), 1.)[0]
    assert_close(run(x, Variable("n", 1, 40).bind(n)), want, 1e-3)

def test_the_gradient_of_a_captured_table_costs_what_is_read():
  def embed(scan, x, table): return scan(x, lambda h, x: ((h := (h + table[picks(x, len(table))]).tanh()), h), table[:3] * 0)[1]
  compare_scan(embed, uniform(5, 3), uniform(40, 2))
  if Device.DEFAULT != "CPU": return
  ys = embed(Tensor.scan, Tensor.empty(1000, 3), table := Tensor.empty(10000, 2))
  assert op_count(*ys.sum().gradient(table)) < 10**6

# ***** steps that need several kernels *****

def test_the_schedule_does_not_grow_with_the_length():
  def calls(n):
    with scheduled("repeated"): return len(Tensor.arange(n).scan(lambda h, t: (h + t, None), Tensor.empty(3))[0].linear_with_vars()[0].src)
  assert calls(10) == calls(10**9)

@pytest.mark.parametrize("prune", [False, True])
def test_repeated_kernels_under_a_jit(prune):
  def run(scan, x): return scan(x, lambda h, x: ((h := inner(scan, h, x)), h), x[0] * 0 + 1)[1]
  jit = TinyJit(lambda x: (run(Tensor.scan, x) + 1).realize(), prune=prune)
  with scheduled("repeated"):
    for seed in range(4): assert_close(jit(Tensor(a := uniform(4, 2, 3, seed=seed))), run(python_loop, to_torch(a)) + 1)
