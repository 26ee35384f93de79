"""Simplifying a select on an expanded constant ends."""
import pytest
from tinygrad import UOp, dtypes
from tinygrad.uop.symbolic import fold_where_closure

@pytest.mark.parametrize("holds", [False, True])
def test_it_is_not_replaced_by_its_opposite(holds):
  condition, x = UOp.const(holds).expand((4,)), UOp.param(0, dtypes.float, (4,))
  assert fold_where_closure(condition, condition.where(x, x + 1), condition.where(x + 2, x)) is None
