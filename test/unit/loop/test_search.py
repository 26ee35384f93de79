"""searchsorted against numpy, and multinomial through it."""
import math
import numpy as np
import pytest
from tinygrad import Tensor, TinyJit, Variable, dtypes
from test.loop_helpers import on_cpu
from test.scan_helpers import devices, op_count, uniform

def rows(edges, values, right): return np.array([np.searchsorted(e, v, "right" if right else "left") for e, v in zip(edges, values)])

@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("n", [0, 1, 32, 33, 64, 300])
def test_ties_infinities_and_nan(n, right):
  special = [-math.inf, math.inf, math.nan, -0.]
  edges, values = np.sort(np.float32([[*special, *row][:n] for row in (uniform(2, n) * 9).round()])), (uniform(2, 20) * 10).round()
  values[:, :4] = special
  got = Tensor(edges).searchsorted(Tensor(values), right)
  assert got.dtype == dtypes.int32 and got.tolist() == rows(edges, values, right).tolist()

@pytest.mark.parametrize("n", [5, 50])
def test_1d_edges_take_values_of_any_shape_and_dtype(n):
  edges = Tensor.arange(n) * 2
  assert edges.searchsorted(Tensor([[-.5, 2.], [2.5, 999]])).tolist() == [[0, 1], [2, n]]
  assert (edges.searchsorted(4, right=True).item(), edges.searchsorted(Tensor.empty(0, 3)).shape) == (3, (0, 3))

@pytest.mark.parametrize("n", [5, 50])
def test_a_scalar_beyond_the_dtype(n):
  edges = Tensor([0] * (n - 1) + [255], dtype=dtypes.uint8)
  assert [edges.searchsorted(value, right).item() for value in (-1, 300, math.nan) for right in (False, True)] == [0, 0, n, n, n, n]

def test_in_a_step():
  edges, values = np.sort(uniform(3, 50)), uniform(3, 7)
  _, found = Tensor.scan((Tensor(edges), Tensor(values)), lambda _, x: (None, x[0].searchsorted(x[1])), None)
  assert found.tolist() == rows(edges, values, 0).tolist()

def test_variable_edges():
  run = TinyJit(lambda edges, n: edges[:n].searchsorted(Tensor([-1, 20, 99])).realize())
  assert [run(Tensor(list(range(50))), Variable("n", 1, 50).bind(n)).tolist() for n in (50, 3, 21)] == [[0, 20, 50], [0, 3, 3], [0, 20, 21]]

def test_sharded():
  edges, values = np.sort(uniform(2, 50)), uniform(2, 7)
  assert Tensor.searchsorted(*[Tensor(a).shard(devices(2), 0) for a in (edges, values)]).tolist() == rows(edges, values, False).tolist()

def test_it_passes_no_gradient():
  edges, x = Tensor(np.sort(uniform(50))), Tensor(uniform(3))
  assert (x * edges.searchsorted(x)).sum().gradient(x)[0].tolist() == edges.searchsorted(x).tolist()

@pytest.mark.parametrize("edges,values", [((), (3,)), ((2, 4), (3, 4)), ((2, 4), (2,))])
def test_shapes_that_do_not_fit(edges, values):
  with pytest.raises(ValueError, match="1-D or share their leading axes"): Tensor.empty(edges).searchsorted(Tensor.empty(values))

def test_values_that_are_no_tensor():
  with pytest.raises(TypeError, match="values must be a Tensor"): Tensor.empty(3).searchsorted([1])

def test_multinomial_draws_what_comparing_every_pair_would():
  weights = Tensor(uniform(3, 70, low=0) * (uniform(3, 70) > 0)).realize()
  Tensor.manual_seed(1)
  drawn = weights.multinomial(200, replacement=True).tolist()
  Tensor.manual_seed(1)
  assert drawn == (Tensor.rand(200, 3, 1) >= weights.cumsum(1) / weights.cumsum(1)[:, -1:]).sum(2).T.tolist()

@on_cpu
def test_multinomial_does_not_compare_every_pair(): assert op_count(Tensor.empty(10**5).multinomial(10**5, replacement=True)) < 10**8
