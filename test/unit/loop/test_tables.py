"""A write into the carry costs what it writes, and so does its gradient."""
import numpy as np
import pytest
from tinygrad import Tensor, dtypes
from tinygrad.engine.realize import estimate_uop
from test.loop_helpers import compare_scan, on_cpu
from test.loop_schedules import all_schedules, scheduled
from test.scan_helpers import devices, op_count, programs, uniform
from test.scan_models import bytes_written

def bytes_moved(*outs): return sum(estimate_uop(call).lds for call in programs(*outs))
def numbers(*shape, bins): return np.random.default_rng(0).integers(0, bins, shape)
def written(table, index, value):
  (table := table.clone())[index] = value
  return table

def elo(scan, players, scores, ratings):
  def game(ratings, x):
    (a, b), score = x
    change = score - (ratings[a] - ratings[b]).sigmoid()
    ratings = written(ratings, a, ratings[a] + change)
    return written(ratings, b, ratings[b] - change), change
  return scan((players, scores), game, ratings)

def reduced(op):
  def program(scan, index, src, table):
    def step(table, x):
      table = table.scatter_reduce(1, x[0], x[1] * table.gather(1, x[0].flip(1)).cos(), op)
      return table, table.gather(1, x[0]).square()
    return scan((index, src), step, table)
  return program

def cache(scan, positions, x, keys):
  def step(keys, x):
    keys = written(keys, (slice(None), x[0]), x[1])
    return keys, ((keys * x[1][:, None]).sum(-1).softmax(-1)[..., None] * keys).sum(1)
  return scan((positions, x), step, keys)

def solve(scan, rows, lower, b):
  return scan((rows, lower, b), lambda y, x: (written(y, x[0], x[2] - (x[1] * y).sum()), None), b * 0)[0]

def test_elo(): compare_scan(elo, numbers(70, 2, bins=20), uniform(70), uniform(20))
def test_second_order(): compare_scan(elo, numbers(9, 2, bins=3), uniform(9), uniform(20), order=2)

def test_second_order_through_the_last_table_and_its_history():
  def program(scan, index, src, table): return scan((index, src), lambda c, x: (c.scatter_reduce(0, *x, "prod"), None), table)[0].sin()
  compare_scan(program, numbers(3, 2, bins=5), uniform(3, 2), uniform(20), order=2)

def test_a_cache(): compare_scan(cache, np.arange(18), uniform(18, 2, 3), uniform(2, 18, 3))
def test_a_triangular_solve(): compare_scan(solve, np.arange(20), np.tril(uniform(20, 20), -1) / 4, uniform(20))

def test_a_write_that_is_replayed_from_checkpoints():
  def program(scan, index, src, table):
    def step(c, x):
      d = c[1].scatter(0, x[0], x[1] * c[1].gather(0, x[0]).cos())
      return (d, (d + c[0] / 2).sin()), None
    return scan((index, src), step, (table, table))[0]
  compare_scan(program, np.arange(128).reshape(64, 2) % 20, uniform(64, 2), uniform(20))

def test_a_sharded_clone_is_written():
  table = Tensor.ones(2, 3).shard(devices(2), 0)
  last, _ = Tensor([2, 0]).to(table.device).scan(lambda c, i: (written(c + table, (slice(None), i), 0.), None), table)
  assert last.tolist() == [[0, 3, 1]] * 2

@pytest.mark.parametrize("op", ["sum", "prod", "mean", "amax", "amin"])
def test_scatter_reduce(op): compare_scan(reduced(op), numbers(6, 2, 4, bins=7), uniform(6, 2, 4), uniform(2, 20))

@pytest.mark.parametrize("schedule", all_schedules()[1:])
def test_schedules(schedule):
  with scheduled(schedule, fits_webgpu=False): compare_scan(reduced("sum"), numbers(4, 5, 3, bins=20), uniform(4, 5, 3), uniform(5, 20))

@pytest.mark.parametrize("step", [
  lambda c, i, v: ((d := written(c, i, v)), c[d.argmax()]),
  lambda c, i, v: (written(c, i, v), c),
  lambda c, i, v: (written(c, i, v) + written(c, (i + 1) % 20, v), c[i]),
  lambda c, i, v: (written(written(c, i, v), (i + 1) % 20, c[i] * 2), c[i]),
  lambda c, i, v: (written(c.reshape(4, 5).T.flatten(), i, v), c[i]),
  lambda c, i, v: (written(c, i, v), written(c, i, v) * c),
], ids=["after the write", "as y", "two copies", "between writes", "transposed", "both"])
def test_the_old_value_is_kept_where_it_is_read(step):
  compare_scan(lambda scan, i, v, c: scan((i, v), lambda c, x: step(c, *x), c), numbers(9, bins=20), uniform(9) * 3, uniform(20))

def test_an_index_out_of_range_writes_nothing_and_the_last_duplicate_wins():
  index, src = Tensor([[20, 3, 3], [-1, 4, 99]]), Tensor([[1., 2, 3], [4, 5, 6]])
  last, ys = Tensor.scan((index, src), lambda c, x: (c.scatter(0, *x), c.gather(0, x[0])), table := Tensor.ones(20))
  assert [g.tolist() for g in last.square().sum().gradient(src, table)] == [[[0, 0, 6], [0, 10, 0]], [2] * 3 + [0] * 2 + [2] * 15]
  assert (last.tolist(), ys.tolist()) == ([1] * 3 + [3, 5] + [1] * 15, [[0, 1, 1], [0, 1, 0]])

@pytest.mark.parametrize("dtype", [dtypes.int, dtypes.float])
@pytest.mark.parametrize("bins", [3, 20])
def test_a_clone_can_be_written_and_no_input_changes(dtype, bins):
  def step(c, i):
    c = c.clone()
    c[:1].assign(c[:1] + 1)
    c[i] += 2
    c[0] = c[0] + 2
    return c, None
  table = Tensor.zeros(bins, dtype=dtype).realize()
  assert (Tensor([1, 2, -1 - (bins - 3), 1]).scan(step, table)[0].tolist()[:3], table.tolist()) == ([12, 4, 4], [0] * bins)

@pytest.mark.parametrize("index", [1, slice(1, None, 2), (slice(None), slice(2, 0, -1))])
def test_a_view_of_a_clone_is_updated(index):
  def step(c, x):
    c = c.clone()
    if isinstance(index, tuple) and not isinstance(c, Tensor): c[:, 1:3] += x
    else: c[index] += x
    return c * c.mean().cos(), c
  compare_scan(lambda scan, x, c: scan(x, step, c), uniform(3), uniform(5, 4))

@on_cpu
@pytest.mark.parametrize("name", ["elo", "sum", "amax"])
def test_work_and_memory_follow_the_writes(name):
  def results(steps, bins):
    index, src, table = Tensor.empty(steps, 2, dtype=dtypes.int), Tensor.empty(steps, 2), Tensor.empty(bins)
    last, ys = elo(Tensor.scan, index, src[:, 0], table) if name == "elo" else reduced(name)(Tensor.scan, index[:, None], src[:, None], table[None])
    return last, ys, *(last.square().sum() + ys.sum()).gradient(src, table)
  for measure in op_count, bytes_moved, bytes_written: assert measure(*results(10**6, 10**6)) < 12 * measure(*results(10**5, 10**5))
