"""The check of `bench gpu`, which may be all that a card ever runs."""
import numpy as np
import pytest
from extra.benchmark._cases import Case, inputs
from extra.benchmark._gpu import _ROWS, _Check
from extra.benchmark._torch import build, to_numpy

def by_torch(case): return [to_numpy(y) for y in build(case, "reference", inputs(case))[0]()]

@pytest.mark.parametrize("case", [case._replace(shape=small) for case, small in _ROWS], ids=str)
def test_it_agrees_with_torch(case): _Check(case)(by_torch(case), 1e-3)

def test_a_sum_that_lost_one_term_fails():
  (y,) = by_torch(case := Case("cumsum", (2**18,)))
  y[2**17:] -= .5
  with pytest.raises(ValueError, match="wrong values"): _Check(case)([y], 1e-3)

@pytest.mark.parametrize("fault", [1.1, np.nan])
def test_a_wrong_gradient_fails(fault):
  *others, last = by_torch(case := Case("affine", (2, 100, 64), 1, grad=True))
  with pytest.raises(ValueError, match="wrong gradients"): _Check(case)([*others, last * fault], 1e-3)
