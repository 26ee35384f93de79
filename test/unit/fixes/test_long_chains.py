"""Scheduling a chain of stored results visits each node a fixed number of times."""
from unittest import mock
import pytest
from tinygrad import Context, Tensor, UOp
from tinygrad.uop.ops import RewriteContext

@pytest.mark.parametrize("owner,method,size", [(UOp, "toposort", len), (RewriteContext, "cached_bpm_rewrite", lambda _: 1)])
def test_ten_times_the_steps(owner, method, size):
  def visits(steps, original=getattr(owner, method)):
    x, sizes = Tensor.empty(64, 1024), []
    for _ in range(steps): x = (x - x.mean()).contiguous()
    def counted(*args, **kwargs):
      sizes.append(size(result := original(*args, **kwargs)))
      return result
    with Context(SCACHE=0), mock.patch.object(owner, method, counted): x.schedule_linear()
    return sum(sizes)
  assert visits(80) < 12 * visits(8)
