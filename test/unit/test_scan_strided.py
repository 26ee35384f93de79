"""A costly step is vectorized across lanes that are not neighbours."""
import pytest
from tinygrad import Device, Tensor
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop.ops import AxisType, Ops
from test.scan_helpers import compare, loops, uniform

pytestmark = pytest.mark.skipif(type(Device.default.renderer) is not ClangRenderer, reason="needs clang")

def decaying(scan, g, x, reverse=False): return scan((g, x), lambda l, r: (l[0] + r[0], r[0].exp() * l[1] + r[1]), 1, reverse)[1].tanh()

@pytest.mark.parametrize("shape", [(1, 99, 1), (12, 99, 1), (64, 99, 2), (3, 99, 7)])
def test_the_simd_loop_is_whole_and_touches_no_buffer(shape):
  (call,) = loops(decaying(Tensor.associative_scan, Tensor.empty(shape), Tensor.empty(shape)))
  nodes = call.src[0].toposort()
  def simd_loops(u): return [r for r in u.ranges if r.arg[-1] is AxisType.SIMD]
  assert {r.vmax + 1 for u in nodes if u.op is Ops.EXP2 for r in simd_loops(u)} == {8 * shape[2]}
  assert not any(simd_loops(u) for u in nodes if u.op is Ops.INDEX and u.src[0].op is Ops.PARAM)

@pytest.mark.parametrize("shape", [(1, 3, 1), (3, 40, 1), (12, 41, 1), (17, 9, 5), (2, 2**13 + 1, 2)])
@pytest.mark.parametrize("reverse", [False, True])
def test_values(shape, reverse): compare(lambda scan, *xs: decaying(scan, *xs, reverse), uniform(*shape, high=0), uniform(*shape, seed=1))
