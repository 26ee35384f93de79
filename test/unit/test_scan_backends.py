"""A quick pass over every lowering, small enough to repeat on each back end and under each checking flag."""
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, Variable, getenv
from test.scan_helpers import add, affine, compare, forced, gates, has_local, lowerings, matmul, rotations, segmented, to_numpy, to_tensor, uniform

@pytest.mark.parametrize("lowering", [name for name in lowerings() if name != "tree"])
class TestLoops:
  def test_sum(self, lowering):
    with forced(lowering): compare(lambda scan, x: scan(x, add, 1), uniform(3, 21, 2), order=0)
  def test_affine(self, lowering):
    with forced(lowering): compare(lambda scan, a, b: scan((a, b), affine, 0, True, initial=(1, 2))[1], gates(21, 1), uniform(21, 3))
  def test_bool_and_int(self, lowering):
    with forced(lowering): compare(lambda scan, f, x: scan((f, x), segmented), uniform(21) > .7, np.arange(21, dtype=np.int32))
  def test_variable(self, lowering):
    with forced(lowering): y = to_tensor(x := uniform(30))[:Variable("n", 1, 30).bind(11)].cumsum().pad_to(30).realize()
    np.testing.assert_allclose(to_numpy(y)[:11], x[:11].cumsum(), atol=1e-5)

def test_tree():
  with forced("tree"): compare(lambda scan, x: scan(x, matmul), rotations(3, 2), order=0)
def test_logcumsumexp(): compare(lambda _, x: x.logcumsumexp(0), uniform(9))
def test_validate_with_cpu():
  with Context(VALIDATE_WITH_CPU=not getenv("TYPED"), SCACHE=0): compare(lambda _, x: x.cumprod(0), gates(601), order=0)
def test_masked_select(): compare(lambda _, x: x.masked_select(x > 0), uniform(300))

@pytest.mark.skipif(not has_local() or Device.DEFAULT == "PYTHON", reason="needs a fast device with local memory")
@pytest.mark.parametrize("shape", [(1, 64), (1, 65), (2, 4096), (2, 4097), (1, 2**20 + 3), (512, 600), (1, 1000, 32), (2**14, 70)])
def test_each_gpu_rule(shape):
  x = uniform(*shape, low=0) * (uniform(*shape, seed=1) > 0)
  with forced("unpooled"): y = Tensor(x).cumsum(1).numpy()
  np.testing.assert_allclose(y, x.astype(np.float64).cumsum(1), rtol=2e-6)
  assert ((steps := np.diff(y, axis=1)) >= 0).all() and (steps[x[:, 1:] == 0] == 0).all()
  values, indices = (walk := Tensor(y - np.float32(.2) * np.arange(shape[1], dtype=np.float32).reshape(-1, *[1] * (len(shape) - 2)))).cummax(1)
  np.testing.assert_array_equal(values.numpy(), want := np.maximum.accumulate(walk.numpy(), 1))
  np.testing.assert_array_equal(np.take_along_axis(walk.numpy(), indices.numpy(), 1), want)
