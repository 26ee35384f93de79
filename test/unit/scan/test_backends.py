"""A quick pass over every lowering, small enough to repeat on each back end and under each checking flag."""
import numpy as np
import pytest
from tinygrad import Context, Device, Tensor, Variable, getenv
from test.scan_helpers import add, affine, compare, devices, gates, has_local, matmul, rotations, segmented, to_numpy, to_tensor, uniform
from test.scan_lowerings import FIXED_LENGTH, forced, lowerings
from test.scan_models import mamba, mamba_inputs

@pytest.mark.parametrize("lowering", [name for name in lowerings() if name not in ("unrolled", "batched", "tree")])
class TestLoops:
  def test_sum(self, lowering):
    with forced(lowering): compare(lambda scan, x: scan(x, add, 1), uniform(3, 21, 2), order=0)
  def test_affine(self, lowering):
    with forced(lowering): compare(lambda scan, a, b: scan((a, b), affine, 0, True, initial=(1, 2))[1], gates(21, 1), uniform(21, 3))
  def test_bool_and_int(self, lowering):
    with forced(lowering): compare(lambda scan, f, x: scan((f, x), segmented), uniform(21) > .7, np.arange(21, dtype=np.int32))
  @pytest.mark.skipif(bool(getenv("TYPED")), reason="stock cannot convert these dtypes under TYPED=1")
  @pytest.mark.parametrize("dtype", ["uint8", "int16", "bfloat16", "bool"])
  def test_narrow_types(self, lowering, dtype):
    x = np.arange(63).reshape(21, 3) % (2 if dtype == "bool" else 11)
    with forced(lowering): y = Tensor(x.astype(np.int32)).cast(dtype).realize().associative_scan(Tensor.maximum).realize()
    np.testing.assert_array_equal(y.float().numpy(), np.maximum.accumulate(x))

@pytest.mark.parametrize("lowering", [name for name in lowerings() if name not in (*FIXED_LENGTH, "batched", "tree")])
def test_variable(lowering):
  with forced(lowering): y = to_tensor(x := uniform(30))[:Variable("n", 1, 30).bind(11)].cumsum().pad_to(30).realize()
  np.testing.assert_allclose(to_numpy(y)[:11], x[:11].cumsum(), atol=1e-5)

@pytest.mark.parametrize("lowering", ["pooled", "unrolled", "batched", "tree"])
def test_ordinary_ops(lowering):
  fn, x = (matmul, rotations(3, 2)) if lowering in ("batched", "tree") else (add, uniform(5, 2))
  with forced(lowering): compare(lambda scan, x: scan(x, fn), x, order=0)

@pytest.mark.parametrize("n", [50, 100])
def test_narrow_cummax(n): assert Tensor([3] * n, dtype="uint8").cummax(0)[0].tolist() == [3] * n
def test_logcumsumexp(): compare(lambda _, x: x.logcumsumexp(0), uniform(9))
def test_validate_with_cpu():
  for validate in False, not getenv("TYPED"):
    with Context(VALIDATE_WITH_CPU=validate): compare(lambda _, x: x.cumprod(0), gates(601), order=0)
def test_sharded_gradient():
  compare(lambda _, x, w: (x * x).cumprod(0) * w, gates(8, 3), uniform(3), place=lambda t: t.shard(devices(2), 0 if t.ndim == 2 else None))
@pytest.mark.parametrize("n,width,size", [(19, 9, 3), (258, 3, 3)])
def test_readout_and_replay(n, width, size): compare(mamba, *mamba_inputs(n, width, size), uniform(2, width, size))
def test_a_leaf_of_its_own_size_is_replayed():
  def program(scan, a, k, v): return scan((a, k * v), lambda l, r: (l[0] * r[0], l[1] + l[0] * r[1]))[1].sum(1)
  compare(program, gates(19, 1, 1), uniform(19, 3, 1), uniform(19, 1, 4))
@pytest.mark.skipif(bool(getenv("TYPED")), reason="stock cannot convert these dtypes under TYPED=1")
@pytest.mark.parametrize("dtype", ["fp8e4m3", "bfloat16", "half"])
def test_readout_of_narrow_floats(dtype):
  x = np.float32(np.arange(2 * 40 * 16).reshape(2, 40, 16) % 7)
  y = (t := Tensor(x).cast(dtype).realize()).unsqueeze(-1).minimum(t.unsqueeze(-2)).cummax(1)[0].max(-1).realize()
  np.testing.assert_array_equal(y.float().numpy(), np.maximum.accumulate(x, 1))
def test_masked_select(): compare(lambda _, x: x.masked_select(x > 0), uniform(300))

large = pytest.mark.skipif(not has_local() or Device.DEFAULT == "PYTHON", reason="needs a fast device with local memory")

@large
def test_large_grid():
  lanes = 65536 * 128 + 9  # a prime, and one row of workgroups too many
  x = np.random.default_rng(0).integers(0, 256, (lanes, 3), np.uint8)
  np.testing.assert_array_equal(Tensor(x).cummax(1)[0].numpy(), np.maximum.accumulate(x, 1))
  assert (Tensor.arange(65537).clone() > 65533).nonzero(size=4).flatten().tolist() == [65534, 65535, 65536, 0]

@large
@pytest.mark.parametrize("shape", [(1, 64), (1, 65), (2, 4096), (2, 4097), (1, 2**20 + 3), (512, 600), (1, 1000, 32), (2**14, 70)])
def test_large_gpu_rules(shape):
  x = uniform(*shape, low=0) * (uniform(*shape, seed=1) > 0)
  with forced("unpooled"): y = Tensor(x).cumsum(1).numpy()
  np.testing.assert_allclose(y, x.astype(np.float64).cumsum(1), rtol=2e-6)
  assert ((steps := np.diff(y, axis=1)) >= 0).all() and (steps[x[:, 1:] == 0] == 0).all()
  values, indices = (walk := Tensor(y - np.float32(.2) * np.arange(shape[1], dtype=np.float32).reshape(-1, *[1] * (len(shape) - 2)))).cummax(1)
  np.testing.assert_array_equal(values.numpy(), want := np.maximum.accumulate(walk.numpy(), 1))
  np.testing.assert_array_equal(np.take_along_axis(walk.numpy(), indices.numpy(), 1), want)

@pytest.mark.parametrize("axis", [0, 1])
def test_a_view_at_any_offset(axis):
  x = np.arange(64 * 600 + 1, dtype=np.float32) % 7
  view = to_tensor(x).realize()[1:].reshape(600, 64).contiguous().realize()
  np.testing.assert_array_equal(to_numpy(view.cumsum(axis)), x[1:].reshape(600, 64).cumsum(axis))
