"""The benchmark's guard against timing a wrong result. Its times are never asserted."""
import numpy as np
import pytest
from extra.benchmark._cases import Case
from extra.benchmark._race import _check, race

@pytest.mark.parametrize("got", [[1, 2, 3.1], [1, 2, np.nan], [1, 2]])
def test_wrong_result_is_refused(got):
  with pytest.raises(AssertionError, match="ours is wrong on cumsum 3"): _check(Case("cumsum", (3,)), "ours", [np.array(got)], [np.array([1., 2, 3])])

def test_stock_runs_beside_ours():
  results = race(Case("cumsum", (2000,)), ["ours", "stock", "torch"], rounds=1)
  assert list(results) == ["ours", "stock", "torch"] and results["ours"].kernels == 1 < results["stock"].kernels

def test_stock_builds_a_case_from_the_table_of_programs():
  assert list(race(Case("scatter_reduce", (9,), bins=4), ["stock"], rounds=1)) == ["stock"]
