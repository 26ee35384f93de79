"""Kernel counts, op counts and launch sizes."""
import math
import pytest
from tinygrad import Context, Device, Tensor, dtypes
from tinygrad.engine.realize import estimate_uop
from tinygrad.uop.ops import Ops
from test.scan_helpers import affine, forced, kernels, leaves, matmul, op_count, programs

scan, empty = Tensor.associative_scan, Tensor.empty
CUMULATIVE = ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"]
def h(a, b, **kwargs): return scan((a, b), affine, **kwargs)[1]

class TestKernelCount:
  @pytest.mark.parametrize("n", [2, 1000, 2**19 + 1, 2**24, 2**31 + 5])
  def test_at_most_three_at_any_length(self, n):
    assert len(kernels(h(empty(n), empty(n), initial=(1, empty(()))))) <= 3
    assert len(kernels(empty(n).cumsum())) <= 3

  @pytest.mark.parametrize("shape,axis", [((2**14, 4099), 1), ((4099, 2**14), 0), ((2, 2048, 2**13), 1)])
  @pytest.mark.parametrize("kwargs", [{}, {"reverse": True}, {"initial": (1, 2)}, {"initial": (1, 2), "exclusive": True}])
  def test_one_with_enough_lanes(self, shape, axis, kwargs): assert len(kernels(h(empty(shape), empty(shape), axis=axis, **kwargs))) == 1

  @pytest.mark.parametrize("op", CUMULATIVE)
  @pytest.mark.parametrize("dtype", [dtypes.float, dtypes.half])
  def test_cumulative_ops_take_one(self, op, dtype): assert len(kernels(*leaves(getattr(empty(2**14, 1000, dtype=dtype), op)(1)))) == 1

  def test_broadcast_where_cast_and_captured_take_one(self):
    w = empty(2**14)
    def fn(l, r): return l[0] | r[0], r[0][:, None].where(r[1], l[1] + r[1] + w * r[0][:, None].float())
    assert len(kernels(scan((empty(1000, dtype=dtypes.bool), empty(1000, 2**14)), fn)[1])) == 1

  @pytest.mark.parametrize("shape,most", [((1000, 2**14), 1), ((2**22,), 3)])
  def test_backward_is_a_loop_kernel_too(self, shape, most):
    y = h(a := empty(shape), b := empty(shape))
    assert len(kernels(y, *y.gradient(a, b, gradient=empty(shape)))) == 2 * most

  def test_unused_leaf_is_not_computed(self):
    a, b = empty(1000, 2**14), empty(1000, 2**14)
    (one,), (both,) = programs(h(a, b)), programs(*scan((a, b), affine))
    assert (len(one.src[0].arg.outs), len(both.src[0].arg.outs)) == (1, 2)
    assert estimate_uop(one).ops < estimate_uop(both).ops

  def test_tree_is_logarithmic(self):
    with forced("tree"): counts = {n: len(kernels(empty(n, 2, 2).associative_scan(matmul))) for n in (16, 255, 4096)}
    assert all(math.log2(n) <= count <= 3 * math.log2(n) for n, count in counts.items())

  @pytest.mark.skipif(Device.DEFAULT != "CPU", reason="only a CPU loops matrices")
  def test_small_matrices_loop_and_large_ones_do_not(self):
    y = (x := empty(8192, 8, 8)).associative_scan(matmul)
    assert len(kernels(y, *y.gradient(x, gradient=empty(y.shape)))) == 3
    assert len(kernels(empty(16, 39, 39).associative_scan(matmul))) == 1 < len(kernels(empty(16, 40, 40).associative_scan(matmul)))

class TestFusion:
  @pytest.mark.parametrize("op", CUMULATIVE)
  @pytest.mark.parametrize("n", [8, 512])
  def test_short_scan_fuses_with_its_neighbours(self, op, n): assert len(kernels(leaves(getattr(empty(n) + 1, op)(0))[0] * empty(n))) == 1
  def test_short_cumsum_fuses_into_a_reduce(self): assert len(kernels(empty(4, 32).cumsum(1).sum(1))) == 1

  def test_mamba_leaves_are_never_stored(self):
    u, dt, A, B = empty(1, 256, 1024), empty(1, 256, 1024), empty(1024, 16), empty(1, 256, 16)
    (call,) = kernels(h((dt[..., None] * A).exp(), (dt * u)[..., None] * B[:, :, None], axis=1))
    assert sorted(b.numel() for b in call.src[1:]) == sorted([u.numel() * 16] + [t.numel() for t in (u, dt, A, B)])

  def test_costly_producer_is_not_repeated_across_a_broadcast(self):
    assert len(kernels(h(empty(1000, 1).exp().expand(1000, 2**14), empty(1000, 2**14)))) == 2

  def test_chain_of_shifts_does_not_blow_up(self):
    x = empty(2**14, 600)
    for i in range(12): x = x + x.roll(2**i % 600, 1)
    assert max(len(k.src[0].toposort()) for k in kernels(x.cumsum(1)) if k.src[0].arg.name == "scan") < 5000

  @pytest.mark.parametrize("op", CUMULATIVE)
  @pytest.mark.parametrize("n", [5, 600])
  def test_deviceless_stays_deviceless_and_uop_is_the_same_node(self, op, n):
    for x in Tensor.arange(n), empty(n):
      for y, u in zip(leaves(getattr(x, op)(0)), leaves(getattr(x.uop, op)(0)), strict=True): assert y.uop is u and y.device == x.device

  def test_constant_cumsum_folds(self):
    (call,) = kernels(Tensor.ones(10**6, buffer=False).cumsum() + empty(10**6))
    assert not any(u.op is Ops.REDUCE for u in call.src[0].toposort()) and call.src[0].arg.name != "scan"

  def test_deviceless_scan_runs_where_it_is_used(self):
    ys = [(Tensor.arange(600).cumsum() + Tensor.ones(600, device=f"{Device.DEFAULT}:{i}")).to(Device.DEFAULT) for i in (1, 2)]
    Tensor.realize(*ys)
    assert [y[-1].item() for y in ys] == [599 * 300 + 1] * 2

class TestLinearWork:
  def growth(self, make, n): return op_count(*make(10 * n)) / op_count(*make(n))

  @pytest.mark.parametrize("op", CUMULATIVE)
  def test_cumulative(self, op):
    def make(n):
      ys = leaves(getattr(x := empty(n), op)(0))
      return *ys, *ys[0].gradient(x, gradient=empty(n))
    assert 8 < self.growth(make, 2**22) < 12
  @pytest.mark.parametrize("exclusive", [False, True])
  def test_gradient_with_initial(self, exclusive):
    def make(n):
      a, b, start = empty(n, 64), empty(n, 64), empty(64)
      return h(a.exp(), a * b, initial=(1, start), exclusive=exclusive).gradient(a, b, start, gradient=empty(n, 64))
    assert self.growth(make, 100) < 12
  def test_deviceless(self): assert self.growth(lambda n: [Tensor.arange(n).cumsum().clone()], 2**22 + 1) < 12
  def test_masked_select(self):
    def make(n): return (y := (x := empty(n)).masked_select(x > 0, size=n // 2)), *y.gradient(x, gradient=empty(n // 2))
    assert self.growth(make, 2**22) < 12
  def test_nonzero(self): assert self.growth(lambda n: [empty(n, 2).nonzero(size=n)], 2**22) < 12

  @pytest.mark.parametrize("n", [64, 1000, 4097])
  def test_tree_combines_each_element_twice(self, n):
    batches = []
    with forced("tree"): empty(n).associative_scan(lambda a, b: batches.append(len(a)) or a + b)
    assert n - 1 <= sum(batches) <= 2 * n + 3 and len(batches) <= 2 * math.log2(n) + 2

def test_no_optimizer_touches_the_loop():
  def source(**flags):
    with Context(**flags): return [c.src[0].src[2].arg for c in programs(h(empty(33, 64), empty(33, 64)))]
  assert source() == source(NOOPT=1) == source(BEAM=2)
