"""Scans under TinyJit and @function, in assigns, with Variable sizes and on several devices."""
from functools import partial
import numpy as np
import pytest
import torch
from tinygrad import GlobalCounters, Tensor, TinyJit, Variable, function
from tinygrad.codegen import to_program_cache
from tinygrad.schedule import schedule_cache
from tinygrad.uop.ops import Ops
from test.scan_helpers import CUMULATIVE, PROGRAMS, add, affine, assert_close, compare, devices, gates, leaves, rotations
from test.scan_helpers import sequential, to_torch, uniform
from test.scan_lowerings import FIXED_LENGTH, forced, lowerings

scan = Tensor.associative_scan

def close(got, want): np.testing.assert_allclose(got.numpy(), want, rtol=1e-4, atol=1e-4)

class TestJit:
  @pytest.mark.parametrize("name", ["cumsum", "affine", "matmul"])
  def test_output_fed_back_as_input(self, name):
    step, x, want = TinyJit(lambda x: PROGRAMS[name](scan, x) / 2), Tensor(a := rotations(200, 4)), torch.tensor(a).double()
    for _ in range(4): x, want = step(x), PROGRAMS[name](sequential, want) / 2
    assert_close(x, want, 1e-3)

  def test_captured_weights_train(self):
    w, x = Tensor([0.]).realize(), Tensor([1., 2, 3, 4]).realize()
    step = TinyJit(lambda x: w.assign(w + x.associative_scan(lambda a, b: a + b + w * a * b).sum().gradient(w)[0] / 1000))
    want = torch.zeros(1, dtype=torch.float64, requires_grad=True)
    for _ in range(4):
      step(x)
      total = sequential(torch.arange(1., 5), lambda a, b: a + b + want * a * b).sum()
      want = (want + torch.autograd.grad(total, want)[0] / 1000).detach().requires_grad_()
    assert_close(w, want)

  @pytest.mark.parametrize("program", PROGRAMS.values())
  def test_repeated_call_schedules_and_compiles_nothing(self, program):
    graphs, sizes = [], set()
    for _ in range(3):
      y = leaves(program(scan, x := Tensor(rotations(200, 2)).realize()))[0]
      graphs.append(y.uop)  # kept alive, so that no id in them is reused
      y.realize(*y.square().sum().gradient(x))
      sizes.add((len(schedule_cache), len(to_program_cache)))
    assert len(sizes) == 1

  @pytest.mark.parametrize("precompile", [False, True])
  @pytest.mark.parametrize("name", ["cumsum", "affine", "matmul"])
  def test_function(self, name, precompile):
    inner = function(lambda x: PROGRAMS[name](scan, x), precompile=precompile, precompile_backward=precompile)
    compare(lambda _, x: inner(x) + inner(x * 2), rotations(7, 2), reference=lambda s, x: PROGRAMS[name](s, x) + PROGRAMS[name](s, x * 2))

  def test_function_with_a_captured_argument(self):
    def program(s, x, w): return s(x, lambda a, b: a + b + w * a * b)
    compare(lambda s, x, w: function(lambda x, w: program(s, x, w))(x, w), uniform(600) / 9, uniform(1), reference=program)
  def test_function_as_fn(self): compare(lambda s, x: s(x, function(add)), uniform(5), reference=lambda s, x: s(x, add))

class TestAssign:
  @pytest.mark.parametrize("n", [9, 1000, 2**22])
  @pytest.mark.parametrize("flip", [False, True])
  def test_onto_its_input(self, n, flip):
    x = Tensor(a := np.arange(n, dtype=np.int32) % 7).realize()
    close(x.assign((x.flip(0) if flip else x).cumsum()), (a[::-1] if flip else a).cumsum())

  def test_onto_a_view(self):
    out = Tensor.zeros(2, 1000).realize()
    out[1] = Tensor.ones(1000).cumsum()
    close(out, [np.zeros(1000), np.arange(1, 1001)])

  def test_input_is_assigned_before_the_scan_runs(self):
    x = Tensor.ones(1000).realize()
    before = x.cumsum()
    close(before + x.assign(x * 2), np.arange(1, 1001) + 2)

  def test_gradient_of_a_fused_producer(self):
    x = Tensor(a := uniform(1000))
    y = x * 2
    y.cumsum().square().sum().backward()
    close(y.grad / 100, want := (4 * a.cumsum())[::-1].cumsum()[::-1] / 100)
    close(x.grad / 100, 2 * want)

class TestVariable:
  def check(self, program, array, dim, sizes):
    """One TinyJit serves every size, forward and backward. The data past the size is NaN."""
    @TinyJit
    def step(full, n):
      x = full.shrink(tuple((0, n) if d == dim else None for d in range(full.ndim)))
      ys = leaves(program(scan, x))
      return [y.pad_to(full.shape).contiguous() for y in (*ys, ys[0].square().sum().gradient(x)[0])]
    for i, n in enumerate(sizes):
      if i == 2: compiled = len(to_program_cache)
      inside, data = (slice(None),) * dim + (slice(n),), np.full_like(array, np.nan)
      data[inside] = array[inside]
      got = step(Tensor(data), Variable("n", 1, array.shape[dim]).bind(n))
      want = leaves(program(sequential, x := to_torch(array[inside])))
      for g, w in zip(got, [*want, *torch.autograd.grad(want[0].square().sum(), x)], strict=True):
        assert_close(torch.tensor(g.numpy()[inside]), w, 1e-3)
    assert len(to_program_cache) == compiled

  @pytest.mark.parametrize("name", PROGRAMS)
  def test_scan_axis(self, name): self.check(PROGRAMS[name], rotations(300, 2), 0, [5, 9, 1, 300, 257])
  @pytest.mark.parametrize("name", PROGRAMS)
  def test_other_axis(self, name): self.check(PROGRAMS[name], rotations(3 if name == "matmul" else 70, 19, 2), 1, [5, 9, 1, 19])
  @pytest.mark.parametrize("name,lowering", [(name, lowering) for name, body in [("cumsum", "lone"), ("affine", "pointwise")]
                                             for lowering in lowerings(body) if lowering not in FIXED_LENGTH])
  def test_every_lowering(self, name, lowering):
    with forced(lowering): self.check(PROGRAMS[name], uniform(9 if lowering in ("batched", "tree") else 20, 3), 0, [5, 9, 1, 2, 6, 7])
  @pytest.mark.parametrize("lowering", [name for name in ("tiled", "chunked") if name in lowerings()])
  def test_innermost_axis(self, lowering):
    with forced(lowering): self.check(PROGRAMS["affine"], uniform(9, 21), 1, [5, 9, 1, 21])
  def test_chunks(self): self.check(PROGRAMS["cumsum"], uniform(2**19), 0, [5, 9, 1, 2**19, 513, 70001])
  def test_maximum_of_two(self):
    x = Tensor([2., 3.]).realize()
    first = x[:Variable("n", 1, 2).bind(2)].cumprod(0).square().sum().gradient(x)[0]
    assert first.square().sum().gradient(x)[0].tolist() == [2752, 2304] and first.tolist() == [40, 24]
  def test_zero_length(self):
    x = Tensor(uniform(600))[:Variable("n", 0, 600).bind(0)]
    assert (x.cumsum().sum() + x.logcumsumexp().sum()).item() == 0

  def test_padding_stays_out_of_a_tree(self):
    x, w = Tensor(gates(6))[:Variable("n", 1, 6).bind(3)], Tensor([1.])
    with forced("tree"): total = x.associative_scan(lambda a, b: (a.log() + b.log()).exp() * w).sum()
    products = gates(6)[:3].cumprod()
    close(total.gradient(w)[0], [products[1] + 2 * products[2]])

  @pytest.mark.parametrize("name", ["cumsum", "affine"])
  def test_work_follows_the_bound_length(self, name):
    def ops(n):
      GlobalCounters.reset()
      PROGRAMS[name](scan, Tensor.empty(2**20)[:Variable("n", 1, 2**20).bind(n)]).realize()
      return GlobalCounters.global_ops
    assert ops(2**14) * 30 < ops(2**20)

def bytes_copied(*outs):
  return sum(c.src[1].nbytes() for c in Tensor.linear_with_vars(*outs)[0].src if c.src[0].op is Ops.COPY)

class TestSharded:
  @pytest.mark.parametrize("name", CUMULATIVE)
  @pytest.mark.parametrize("count,axis", [(2, 0), (4, 0), (2, 1), (4, 1)])
  def test_values_and_gradients(self, name, count, axis):
    compare(PROGRAMS[name], rotations(8 if axis == 0 else 3, 4, 2), place=lambda t: t.shard(devices(count), axis))

  @pytest.mark.parametrize("axis", [0, 1, None])
  @pytest.mark.parametrize("name", ["cumsum", "affine"])
  def test_long(self, name, axis): compare(PROGRAMS[name], uniform(1500, 2), place=lambda t: t.shard(devices(2), axis))
  def test_chunks_on_each_device(self): compare(PROGRAMS["cumsum"], uniform(2**20 + 2), place=lambda t: t.shard(devices(2), 0))
  def test_one_element_each(self): compare(PROGRAMS["cumprod"], uniform(4), place=lambda t: t.shard(devices(4), 0))

  @pytest.mark.parametrize("reverse", [False, True])
  def test_exclusive_with_initial_and_captured(self, reverse):
    def program(scan, x, h, w): return scan(x, lambda a, b: a + b + w * a * b, 1, reverse, initial=h, exclusive=True)
    compare(program, uniform(3, 8) / 2, uniform(3), uniform(1), place=lambda t: t.shard(devices(2), 1 if t.ndim == 2 else None))

  @pytest.mark.parametrize("name", ["cumsum", "logcumsumexp"])
  def test_only_the_gradient_is_sharded_on_the_scan_axis(self, name):
    compare(lambda scan, x, w: PROGRAMS[name](scan, x) * w, uniform(600, 2), gates(600, 1),
            place=lambda t: t.shard(devices(2), 0 if t.shape[1] == 1 else None))

  def test_deviceless_leaf(self):
    def program(scan, b): return scan(((torch.full if isinstance(b, torch.Tensor) else partial(Tensor.full, buffer=False))((8, 1), .5), b), affine)[1]
    compare(program, uniform(8, 3), place=lambda t: t.shard(devices(2), 0))

  def test_replicated_leaf(self):
    compare(lambda scan, a, b: scan((a, b), affine), gates(9, 1), uniform(9, 4), place=lambda t: t.shard(devices(2), 1 if t.shape[1] == 4 else None))

  def test_cumsum_is_monotone(self):
    x = uniform(4000, low=0) * (np.arange(4000) % 1000 > 0)
    steps = np.diff(Tensor(x).shard(devices(4), 0).cumsum().numpy())
    assert (steps >= 0).all() and (steps[x[1:] == 0] == 0).all()

  @pytest.mark.parametrize("count", [2, 4])
  @pytest.mark.parametrize("name", ["cumsum", "affine", "cummax"])
  def test_only_carries_cross(self, name, count):
    def copied(n, axis):
      x, dy = (Tensor.empty(n, 8).shard(devices(count), axis).realize() for _ in range(2))
      y = leaves(PROGRAMS[name](scan, x))[0]
      assert y.uop.axis == axis
      return bytes_copied(y, *y.gradient(x, gradient=dy))
    assert copied(4096, 1) == 0
    # every device sends every other one a table with a row of carries per device: for at most two leaves, forward and backward
    assert 0 < copied(4096, 0) == copied(65536, 0) <= count * (count-1) * (count * 8 * 4) * 2 * 2
