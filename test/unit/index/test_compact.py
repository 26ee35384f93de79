"""masked_select and nonzero, on both sides of the length from which they use a scan."""
import numpy as np
import pytest
import torch
from tinygrad import Tensor, Variable, function
from tinygrad.codegen import to_program_cache
from tinygrad.schedule import schedule_cache
from test.scan_helpers import compare, devices, ints, op_count, same, uniform

empty = Tensor.empty

class TestCompaction:
  @pytest.mark.parametrize("shape", [(0,), (256,), (257,), (3, 1009)])
  def test_masked_select(self, shape): compare(lambda _, x, m: (x * x).masked_select(m), uniform(*shape), uniform(*shape, seed=1) > 0, order=2)
  @pytest.mark.parametrize("size", [0, 7, 2000])
  @pytest.mark.parametrize("n", [100, 1000])
  def test_masked_select_size(self, n, size):
    def reference(_, x, m): return torch.cat([x.masked_select(m), torch.full((size,), -1.)])[:size]
    compare(lambda _, x, m: x.masked_select(m, size=size, fill_value=-1), uniform(n), uniform(n, seed=1) > 0, reference=reference)
  @pytest.mark.parametrize("keep", [False, True])
  def test_all_or_none(self, keep): compare(lambda _, x, m: x.masked_select(m), ints(1000), np.array([keep]))
  @pytest.mark.parametrize("shape", [(1000,), (7, 11, 13)])
  def test_nonzero(self, shape): compare(lambda _, x: x.nonzero(), ints(*shape, high=2))
  def test_deviceless(self): same(Tensor.arange(1000).masked_select(Tensor.arange(1000) % 3 == 0), np.arange(0, 1000, 3))

class TestContexts:
  def test_tensor_as_fill(self):
    def reference(_, x, fill): return torch.cat([x[x > 0], fill.expand(600)])[:600]
    compare(lambda _, x, fill: x.masked_select(x > 0, 600, fill), uniform(1000), uniform(1), reference=reference)
    same(Tensor.ones(300).masked_select(Tensor.arange(300) < 1, 3, Tensor(5.)), [1, 5, 5])

  @pytest.mark.parametrize("size", [2, 5])
  def test_variable_size(self, size):
    x = Tensor.arange(1., 301).clone()
    assert x.masked_select(x < 4, Variable("size", 1, 9).bind(size), 10).sum().item() == sum([1, 2, 3, 10, 10][:size])

  def test_deviceless_result_meets_any_device(self):
    y = Tensor.arange(300).masked_select(Tensor.arange(300) > 9, 2)
    assert (y + Tensor([1, 1], device=devices(1)[0])).tolist() == [11, 12]

  def test_input_that_folds_to_a_constant(self): assert ((x := Tensor(ints(300))) * 0 + 7).masked_select(x > -200, 2).tolist() == [7, 7]

  @pytest.mark.parametrize("size", [None, 3])
  def test_assign_to_the_result_keeps_old_values(self, size):
    x = Tensor.arange(1., 301).clone().realize()
    y = x.masked_select(x < 4, size)
    old = y * 10
    y *= 2
    assert y.sum().gradient(x)[0][:4].tolist() == [2, 2, 2, 0]
    assert (y.realize().tolist(), old.tolist(), y.uop.base.numel()) == ([2, 4, 6], [10, 20, 30], 3)

  @pytest.mark.parametrize("size", [None, 400])
  def test_reading_the_result_keeps_its_gradient(self, size):
    x = Tensor.arange(400.).clone().realize()
    y = (x * 2).masked_select(x > 2, size)
    z = y.masked_select(y > 6, size)
    assert (y.max().item(), z.tolist()[0]) == (798, 8)
    assert (y.sum() + z.sum()).gradient(x)[0][:6].tolist() == [0, 0, 0, 2, 4, 4]

  def test_view_that_is_not_aligned(self):
    compare(lambda _, x: x[1:].masked_select(x[1:] > 0), uniform(1025))

  def test_prime_length(self): compare(lambda _, x: x.masked_select(x > 0, 1000), uniform(65537), reference=lambda _, x: x[x > 0][:1000])

  def test_function_with_masked_select(self):
    select = function(lambda x: x.masked_select(x > 0, size=9))
    compare(lambda _, x: select(x) + select(-x), uniform(600), reference=lambda _, x: x[x > 0][:9] - x[x < 0][:9])

  def test_sharded(self):
    compare(lambda _, x: x.masked_select(x > 0), uniform(20, 30), place=lambda t: t.shard(devices(2), 0))

  def test_repeated_call_schedules_and_compiles_nothing(self):
    graphs, sizes = [], set()
    for _ in range(3):
      y = (x := Tensor(uniform(800)).realize()).masked_select(x > 0)
      graphs.append(y.uop)  # kept alive, so that no id in them is reused
      y.realize(*y.square().sum().gradient(x))
      sizes.add((len(schedule_cache), len(to_program_cache)))
    assert len(sizes) == 1

class TestLinearWork:
  def growth(self, make, n): return op_count(*make(10 * n)) / op_count(*make(n))

  def test_masked_select(self):
    def make(n): return (y := (x := empty(n)).masked_select(x > 0, size=n // 2)), *y.gradient(x, gradient=empty(n // 2))
    assert self.growth(make, 2**22) < 12

  def test_nonzero(self): assert self.growth(lambda n: [empty(n, 2).nonzero(size=n)], 2**22) < 12
