"""Builds the GPU kernels of scatter and sort without running them: DEV=NULL:WGSL, say."""
import pytest
from tinygrad import Tensor, dtypes
from tinygrad.engine.realize import estimate_uop
from tinygrad.helpers import prod
from test.scan_helpers import has_local, programs

pytestmark = pytest.mark.skipif(not has_local(), reason="needs local memory")
empty = Tensor.empty

PROGRAMS = {
  "scatter": lambda n: empty(n).scatter(0, empty(n, dtype=dtypes.int), empty(n)),
  "histogram": lambda n: empty(100).scatter_reduce(0, empty(n, dtype=dtypes.int), empty(n), "sum"),
  "embedding": lambda n: (x := empty(n // 16, 64))[empty(n // 64, dtype=dtypes.int)].gradient(x, gradient=empty(n // 64, 64))[0],
  "argsort": lambda n: empty(n).argsort(),
}

@pytest.mark.parametrize("name", PROGRAMS)
def test_work_is_linear_and_spread_out(name):
  calls = programs(PROGRAMS[name](n := 2**22))
  ops = [estimate_uop(call).ops for call in calls]
  work_items = [prod(call.src[0].arg.global_size) * prod(call.src[0].arg.local_size) for call in calls]
  assert sum(ops) < 5000 * n and max(work / items for work, items in zip(ops, work_items)) < n / 32
