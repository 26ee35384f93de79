"""sort, argsort and topk against torch's stable sort, by counting ranks and by digits."""
from math import inf, nan
import numpy as np
import pytest
import torch
from tinygrad import Tensor, TinyJit, Variable, dtypes, getenv
from test.index_helpers import forced_sort, ids, is_torch
from test.scan_helpers import compare, devices, op_count, programs, same, supports, to_numpy, to_tensor, uniform

def sort(x, dim=-1, descending=False): return tuple(x.sort(dim=dim, descending=descending, stable=True)) if is_torch(x) else x.sort(dim, descending)

def check(a, dim=-1, descending=False, dtype=None):
  values, order = (to_tensor(a) if dtype is None else to_tensor(a).cast(dtype).realize()).sort(dim, descending)
  Tensor.realize(values, order)
  want_values, want_order = sort(torch.tensor(a), dim, descending)
  np.testing.assert_array_equal(to_numpy(order), want_order)
  np.testing.assert_array_equal(to_numpy(values if dtype is None else values.float()), want_values)

@pytest.mark.parametrize("form", ["ranks", "digits", "chunks"])
class TestForms:
  @pytest.mark.parametrize("descending", [False, True])
  def test_special_floats(self, form, descending):
    a = np.float32([0, -0., nan, inf, -inf, -nan, 1, -1, 1e-30, 3e38, -3e38])[ids(70, high=11)]
    with forced_sort(form): check(a, descending=descending)

  def test_middle_axis_with_ties(self, form):
    with forced_sort(form): check(ids(2, 67, 3, low=-5, high=5), 1, True)

@pytest.mark.skipif(bool(getenv("TYPED")), reason="stock cannot convert these dtypes under TYPED=1")
@pytest.mark.parametrize("form", ["ranks", "digits"])
class TestTypes:
  @pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
  def test_ints(self, form, dtype):
    if not supports(getattr(dtypes, dtype)): pytest.skip(f"needs {dtype}")
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    a = np.append(np.random.default_rng(0).integers(low, high, 70, dtype, endpoint=True), np.array([high, low, 0], dtype))
    with forced_sort(form): np.testing.assert_array_equal(Tensor(a).argsort().numpy(), np.argsort(a, kind="stable"))

  @pytest.mark.parametrize("dtype", ["half", "bfloat16", "double"])
  def test_floats(self, form, dtype):
    if dtype == "double" and not supports(dtypes.double): pytest.skip("needs double")
    a = torch.tensor([*uniform(70), nan, -inf, inf, -0., 0]).to(getattr(torch, dtype)).float().numpy()
    with forced_sort(form): check(a, descending=True, dtype=dtype)

@pytest.mark.parametrize("shape", [(0,), (1,), (3, 0), (0, 700), (512,), (513,), (130, 48), (130, 49), (300_007,), (3, 100_003)], ids=str)
def test_large_and_small_lengths(shape): check((uniform(*shape) * 1000).round())

@pytest.fixture(params=["ranks", "digits"])
def n(request):
  with forced_sort(request.param): yield 9 if request.param == "ranks" else 600

class TestLargeAndSmall:
  def test_gradients(self, n): compare(lambda _, x: sort(x * x, 0)[0] ** 2, uniform(n, 2), order=2)

  def test_topk(self, n): compare(lambda _, x: tuple(x.topk(5, largest=False)), uniform(2, n))

  def test_the_gradient_of_a_tie_follows_its_index(self, n):
    x = Tensor.ones(n).realize()
    same(x.topk(2)[0].sum().gradient(x)[0], [1, 1] + [0] * (n - 2))

  def test_the_values_outlive_an_assign_to_the_indices(self, n):
    values, order = to_tensor(a := uniform(n)).realize().sort()
    order[0] = 2
    order += 1
    same(order.realize()[1:], a.argsort()[1:] + 1)
    same(values, np.sort(a))

  def test_the_values_outlive_an_assign_to_the_input(self, n):
    best, index = (x := to_tensor(a := uniform(n)).realize()).topk(1)
    x[index.item()] = -9
    same(x.max(), np.sort(a)[-2])
    same(best, [a.max()])

  def test_in_place(self, n):
    x = to_tensor(a := uniform(n)).realize()
    same(x.assign(x.sort()[0]), np.sort(a))

  def test_deviceless(self, n): same((Tensor.arange(n) * 7 % 5).argsort(), np.argsort(np.arange(n) * 7 % 5, kind="stable"))

  def test_variables(self, n):
    x = to_tensor(a := uniform(3, n)).realize()[:Variable("lanes", 1, 3).bind(2), :Variable("n", 1, n).bind(n - 3)]
    same(x.sort(descending=True)[0].pad_to(3, n).realize()[:2, :n-3], np.sort(a[:2, :n-3])[:, ::-1])

  @pytest.mark.parametrize("axis", [None, 0, 1])
  def test_sharded(self, n, axis): compare(lambda _, x: sort(x), uniform(2, 2 * n), place=lambda t: t.shard(devices(2), axis))

  def test_jit(self, n):
    argsort = TinyJit(lambda x: x.argsort().realize())
    for seed in range(4): same(argsort(to_tensor(a := uniform(n, seed=seed))), np.argsort(a, kind="stable"))

def test_large_multinomial_draws_each_once():
  Tensor.manual_seed(0)
  weights = uniform(20_000, low=0) * (uniform(20_000, seed=1) > 0)
  drawn = to_numpy(to_tensor(weights).multinomial(2000))
  assert len(set(drawn)) == 2000 and weights[drawn].min() > 0 and .6 < weights[drawn].mean() < .7

def test_large_sorts_grow_in_work_alone():
  short, long = (programs(*Tensor.empty(n).sort()) for n in (2**16, 2**22))
  assert len(long) <= 1.5 * len(short) and len({call.src[0] for call in long}) <= 16
  assert op_count(*Tensor.empty(2**22).sort()) < 80 * op_count(*Tensor.empty(2**16).sort())
