"""One small program for each kernel of scatter and sort, to repeat on every back end and under every check."""
import numpy as np
import pytest
from tinygrad import Tensor, Variable
from test.index_helpers import forced, forced_sort, gather, ids, plans, scatter, scatter_reduce
from test.scan_helpers import compare, has_local, same, to_tensor, uniform

def with_outliers(index):
  index.flat[:4] = -1, 7, -2**31, 2**31 - 1
  return index

@pytest.mark.parametrize("plan", plans())
def test_scatter(plan):
  def program(_, x, i, src): return scatter(x, 1, i, src), scatter_reduce(x, 1, i, src, "sum")
  with forced(plan): compare(program, uniform(3, 7, 2), with_outliers(ids(3, 11, 2, high=7)), uniform(3, 11, 2), order=0)

@pytest.mark.parametrize("plan", plans()[:3 if has_local() else 2])
class TestEachForm:
  def test_gather_and_its_gradient(self, plan):
    with forced(plan): compare(lambda _, x, i: gather(x, 0, i), uniform(7), with_outliers(ids(70, high=7)))

  def test_narrow_type_in_place(self, plan):
    x = Tensor([1, 2, 3, 4, 5]).cast("int8").realize()
    with forced(plan):
      x[Tensor([4, 0, 4, 9])] = Tensor([6, 7, 8, 9]).cast("int8")
      same(x.realize().int(), [7, 2, 3, 4, 8])

  def test_variable_count(self, plan):
    index = Tensor([2, 0, 2, 1, 1]).realize()[:Variable("n", 1, 5).bind(3)]
    with forced(plan): same(Tensor.zeros(3).scatter(0, index, 1., reduce="add"), [1, 0, 2])

@pytest.mark.parametrize("form", ["ranks", "chunks"])
def test_sort(form):
  a = (uniform(2, 67) * 9).round()
  with forced_sort(form): same(to_tensor(a).argsort(), np.argsort(a, kind="stable"))
