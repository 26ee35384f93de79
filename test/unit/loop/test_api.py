"""Tensor.scan against a Python loop: what it takes, returns and refuses."""
import collections, math
from unittest import mock
import numpy as np
import pytest
from tinygrad import Tensor, TinyJit, UOp, Variable, dtypes, function
from tinygrad.uop.ops import Ops
from test.loop_helpers import compare_scan, python_loop, rnn
from test.scan_helpers import assert_close, devices, leaves, supports, to_torch, uniform

def decay(h, x): return (h := .5 * h + x), h

class TestResults:
  def test_values(self):
    last, ys = Tensor([1., 2., 3.]).scan(lambda h, x: (.5 * h + x, h), 8.)
    assert (last.item(), ys.tolist()) == (5.25, [8, 5, 4.5])

  def test_reverse_keeps_ys_in_place(self): assert Tensor([1, 2, 3]).scan(lambda n, x: (n * 10 + x, n), 0, reverse=True)[1].tolist() == [32, 3, 0]

  @pytest.mark.parametrize("axis", [0, 1, 2, -1, -3])
  def test_axes(self, axis):
    compare_scan(lambda scan, x: scan(x, decay, x.sum(axis), axis, axis % 2 == 1), uniform(2, 3, 4))

  @pytest.mark.parametrize("axis", [1, -1])
  def test_y_of_another_rank(self, axis):
    compare_scan(lambda scan, x: scan(x, lambda h, x: (h + x.sum(), x[:, None] * x + h), 0., axis), uniform(2, 3))

  def test_structures(self):
    Pair = collections.namedtuple("Pair", "a b")
    def step(carry, x): return {"n": carry["n"] + 1, "h": [carry["h"][0] + x.a * x.b]}, {"seen": (carry["n"], None), "one": 1}
    last, ys = Tensor.scan(Pair(Tensor([1., 2]), Tensor([3., 4])), step, {"h": (0.,), "n": 0})
    assert (last["h"][0].item(), last["n"].item(), ys["seen"][0].tolist(), ys["seen"][1], ys["one"].tolist()) == (11, 2, [0, 1], None, [1, 1])
    assert isinstance(last["h"], tuple) and (last["h"][0].dtype, last["n"].dtype) == (dtypes.float, dtypes.int)

  def test_no_y(self): assert Tensor([1, 2]).scan(lambda h, x: (h + x, None), 0)[1] is None
  def test_no_carry(self): assert Tensor([1, 2]).scan(lambda _, x: (None, x * x), None)[1].tolist() == [1, 4]

  def test_length_0(self):
    last, ys = (x := Tensor.empty(0, 3)).scan(decay, h := Tensor([1., 2, 3]))
    assert [g.tolist() for g in (last.sum() + ys.sum()).gradient(h, x)] == [[1, 1, 1], []]
    assert (last.tolist(), ys.shape, ys.tolist()) == ([1, 2, 3], (0, 3), [])

  def test_length_1(self): compare_scan(rnn, uniform(1, 2, 3), uniform(2, 3), uniform(3, 3))
  def test_no_lanes(self): compare_scan(rnn, uniform(4, 0, 3), uniform(0, 3), uniform(3, 3))
  def test_0d_input(self): assert [y.tolist() for y in Tensor(2.).scan(decay, 2.)] == [3, [3]]
  def test_deviceless(self): assert Tensor.arange(4).scan(lambda h, x: (h + x, h), 0)[1].tolist() == [0, 0, 1, 3]
  def test_on_uops(self): assert Tensor(Tensor([1, 2]).uop.scan(lambda h, x: (h + x, h), UOp.const(3))[0]).item() == 6

  @pytest.mark.skipif(not supports(dtypes.half), reason="needs half")
  def test_narrow_floats_are_not_widened(self):
    last, _ = Tensor.ones(2100, dtype=dtypes.half).scan(lambda h, x: (h + x, None), Tensor(0, dtype=dtypes.half))
    assert (last.dtype, last.float().item()) == (dtypes.half, 2048)

  def test_fn_is_traced_once(self):
    fn = mock.Mock(side_effect=lambda h, x: (h, Tensor.rand(3)))
    noise = Tensor.empty(5).scan(fn, 0, redraw=False)[1].numpy()
    assert fn.call_count == 1 and (noise == noise[0]).all() and len(set(noise[0])) == 3

  @pytest.mark.parametrize("start,dtype", [(0, dtypes.int64), (2**40, dtypes.int64), (.1, dtypes.float64), (200, dtypes.uint8)])
  def test_a_scalar_takes_the_dtype_of_the_step(self, start, dtype):
    if not supports(dtype): pytest.skip(f"needs {dtype}")
    (last, copy), _ = Tensor([1, 2], dtype=dtype).scan(lambda c, x: (((c[0] + x).cast(dtype), c[0]), None), (start, type(start)(0)))
    assert (last.dtype, copy.dtype, last.item()) == (dtype, dtype, start + 1 + 2)

  def test_a_scalar_keeps_its_kind_and_its_value(self):
    with pytest.raises(TypeError, match="has dtypes.float where initial has dtypes.int"): Tensor([1.]).scan(decay, 0)
    with pytest.raises(ValueError, match="initial is -1, which does not fit"): Tensor([1], dtype=dtypes.uint8).scan(lambda h, x: (x, None), -1)

  def test_in_place_ops_change_no_input(self):
    def step(h, x):
      h += x
      x *= 2
      return h, x.assign(x + 1)
    x, h = Tensor([[1.], [2.]]).realize(), Tensor([5.]).realize()
    assert [t.tolist() for t in (*x.scan(step, h), x, h)] == [[8], [[3], [5]], [[1], [2]], [5]]

class TestErrors:
  @pytest.mark.parametrize("n", [0, 1, 3])
  @pytest.mark.parametrize("fn,error,message", [
    (3, TypeError, "fn must be callable"),
    (lambda h, x: h, ValueError, "must return a pair"),
    (lambda h, x: (h, x, x), ValueError, "tuple of 3 items"),
    (lambda h, x: ((h, h), x), ValueError, "fn's carry has 2 items where initial has a leaf"),
    (lambda h, x: (None, x), ValueError, "fn's carry is None"),
    (lambda h, x: (h.sum(), x), ValueError, r"fn's carry has shape \(\) where initial has \(2,\)"),
    (lambda h, x: (h.int(), x), TypeError, "fn's carry has dtypes.int where initial has dtypes.float"),
    (lambda h, x: (h, x.sum()), ValueError, r"fn's y of shape \(\) cannot be stacked at axis=1"),
    (lambda h, x: (h, "y"), TypeError, "fn's y must be a Tensor"),
    (lambda h, x: (h, x.numpy()), IndexError, "must not realize"),
    (lambda h, x, captured=Tensor.empty(4): (h, captured[:2].assign(x)), ValueError, "must not write its operands into a buffer"),
  ])
  def test_fn(self, n, fn, error, message):
    with pytest.raises(error, match=message): Tensor.empty(2, n).scan(fn, Tensor.empty(2), axis=1)

  @pytest.mark.parametrize("shapes,axis,error,message", [
    ([(2,)], 1, IndexError, "axis=1 is out of range"), ([(2,), (2, 2)], -1, ValueError, "ambiguous"),
    ([(2,), (3,)], 0, ValueError, "differ in length"), ([], 0, ValueError, "at least one Tensor")])
  def test_input(self, shapes, axis, error, message):
    with pytest.raises(error, match=message): Tensor.scan([Tensor.empty(s) for s in shapes], lambda h, x: (h, None), 0, axis)

  def test_a_refused_write_changes_no_tensor(self):
    captured = Tensor([1., 2, 3]).realize()
    with pytest.raises(ValueError, match="must not write"): Tensor.empty(4, 2).scan(lambda h, x: (h, captured[:2].assign(x)), 0.)
    assert captured.tolist() == [1, 2, 3]

  def test_devices(self):
    with pytest.raises(ValueError, match="differ in device"): Tensor.empty(2).scan(decay, Tensor.empty((), device=devices(1)[0]))
    with pytest.raises(ValueError, match="sharded on axis 0"): Tensor.empty(4).shard(devices(2), 0).scan(decay, 0.)

class TestGradients:
  def test_a_weight_made_of_another(self):
    compare_scan(lambda scan, x, w: scan(x, lambda h, x: (h * w.exp() + x * w, h), w * 2), uniform(4, 3), uniform(3), order=2)

  def test_a_carry_that_no_gradient_reaches_adds_no_nan(self):
    x = Tensor([0., 4.])
    (total, _), _ = x.scan(lambda c, x: ((c[0] + x, c[1] + x.sqrt()), None), (0., 0.))
    assert total.gradient(x)[0].tolist() == [1, 1]

  @pytest.mark.parametrize("step,used", [
    (lambda c, x, w: (((x * w).sqrt(), c[1]), c[0] + x), lambda last, ys: ys),
    (lambda c, x, w: (((x * w).sqrt(), c[1] + c[0]), x), lambda last, ys: last[1]),
    (lambda c, x, w: (((x * w).sqrt(), c[0]), c[1] * x), lambda last, ys: ys),
    (lambda c, x, w: (((-x * w).sqrt(), c[1]), x), lambda last, ys: last[0])], ids=["last step", "other carry", "delayed", "earlier steps"])
  def test_an_unused_result_adds_no_nan(self, step, used):
    compare_scan(lambda scan, x, w: used(*scan(x, lambda c, x: step(c, x, w), (0., 0.))), np.float32([1, 2, 3, -1]), np.ones((), np.float32))

  def test_where_stops_an_infinite_gradient(self):
    x = Tensor([1., 2, 3, 4])
    ys = Tensor.scan((Tensor([True, False, True, False]), x), lambda h, x: ((h := x[0].where(0, h) + x[1]), h), 0.)[1]
    assert ys.gradient(x, gradient=Tensor([1, 1, 1, math.inf]))[0].tolist() == [2, 1, math.inf, math.inf]

  def test_detach(self):
    compare_scan(lambda scan, x: scan(x, lambda h, x: ((h := h.detach() * x + h), h), 1.), uniform(5))

class TestContexts:
  def test_jit_trains_a_weight(self):
    arrays = uniform(6, 2, 3), uniform(2, 3), uniform(3, 3)
    (x, h, w), (x64, h64, want) = (Tensor(a).realize() for a in arrays), map(to_torch, arrays)
    step = TinyJit(lambda x: w.assign(w - rnn(Tensor.scan, x, h, w)[1].square().sum().gradient(w)[0] / 9))
    for _ in range(4):
      step(x)
      rnn(python_loop, x64, h64, want)[1].square().sum().backward()
      want = (want - want.grad / 9).detach().requires_grad_()
    assert_close(w, want)

  def test_function_of_a_scalar_step(self):
    double = function(lambda x: x * 2)
    assert Tensor([1, 2, 3]).scan(lambda h, x: (h + double(x), None), 0)[0].item() == 12

  @pytest.mark.parametrize("precompile", [False, True])
  def test_function(self, precompile):
    def program(scan, *xs):
      wrap = function(precompile=precompile, precompile_backward=precompile) if scan is Tensor.scan else lambda f: f
      return wrap(lambda *xs: rnn(scan, *xs)[1])(*xs), scan(xs[0], lambda h, x: ((h := wrap(lambda h, x, w: h @ w + x)(h, x, xs[2])), h), xs[1])
    compare_scan(program, uniform(4, 2, 3), uniform(2, 3), uniform(3, 3))

  def test_nested(self):
    def program(scan, x, w): return scan(x, lambda h, x: (scan(x, lambda g, v: ((g * w).tanh() + v, None), h)[0], x.cumsum(0) * h), w)
    compare_scan(program, uniform(3, 4, 2), uniform(2))

  def test_assign_onto_its_input_and_carry(self):
    x, h = Tensor(a := uniform(6, 3)).realize(), Tensor(b := uniform(3)).realize()
    last, ys = x.flip(0).scan(decay, h)
    Tensor.realize(x.assign(ys), h.assign(last))
    for got, want in zip((h, x), python_loop(to_torch(a[::-1].copy()), decay, to_torch(b))): assert_close(got, want)

  @pytest.mark.parametrize("reverse", [False, True])
  @pytest.mark.parametrize("axis", [0, 1, 2], ids=["length", "lanes", "state"])
  def test_variable(self, axis, reverse):
    def program(scan, x, size):
      x = x[(slice(None),) * axis + (slice(size),)]
      return scan(x, lambda h, x: ((h := (h * h.sum(-1, keepdim=True)).tanh() + x), h), x.sum(0), 0, reverse)
    @TinyJit
    def run(x, size):
      last, ys = program(Tensor.scan, x, size)
      total = last.sum() + ys.square().sum()
      return total.realize(grad := total.gradient(x)[0].contiguous()), grad
    x = Tensor(a := uniform(5, 5, 5) / 4).realize()
    for size in 3, 5, 1, 2:
      last, ys = program(python_loop, want := to_torch(a), size)
      (total := last.sum() + ys.square().sum()).backward()
      for g, w in zip(run(x, Variable("n", 1, 5).bind(size)), (total, want.grad)): assert_close(g, w)

  def test_weight_of_a_variable_batch(self):
    def program(scan, x, h, w):
      n = Variable("n", 1, 4).bind(3) if scan is Tensor.scan else 3
      return rnn(scan, x[:, :n], h[:n], w)[1].sum()
    compare_scan(program, uniform(5, 4, 2), uniform(4, 2), uniform(2, 2))

  def test_same_bits_every_run(self):
    xs = [Tensor(a).realize() for a in (uniform(64, 64, 32), uniform(64, 32), uniform(32, 32) / 4)]
    assert len({np.asarray(rnn(Tensor.scan, *xs)[1].sum().gradient(xs[2])[0].numpy()).tobytes() for _ in range(3)}) == 1

# ***** tensor.scan on several devices *****

@pytest.mark.parametrize("axis", [None, 1, 2], ids=["copied", "lanes", "state"])
def test_sharded(axis):
  compare_scan(rnn, uniform(3, 4, 2), uniform(4, 2), uniform(2, 2), place=lambda t: t.shard(devices(2), axis if t.ndim == 3 else None))

def test_sharded_lanes_stay_where_they_are():
  x, h, w = (Tensor.empty(s).shard(devices(2), axis).realize() for s, axis in (((3, 4, 2), 1), ((4, 2), 0), ((2, 2), None)))
  ys = leaves(rnn(Tensor.scan, x, h, w))
  assert [y.uop.axis for y in ys] == [0, 1] and all(call.src[0].op is Ops.SINK for call in Tensor.linear_with_vars(*ys)[0].src)

@pytest.mark.parametrize("sharded", [False, True])
def test_an_output_that_reduces_a_captured_tensor_is_not_split(sharded):
  x, h, w = Tensor.ones(300, 4096).realize(), Tensor.zeros(4096).realize(), Tensor.ones(4096).realize()
  if sharded: x, h, w = x.shard(devices(2), 1), h.shard(devices(2), 0), w.to(devices(2))
  last, ys = x.scan(lambda h, x: (h + x, w.sum()), h)
  Tensor.realize(last, ys)
  assert (last.tolist(), ys.tolist()) == ([300] * 4096, [4096] * 300)

def test_repeated_kernels_sum_over_one_lane_on_each_device():
  def program(scan, x, h): return scan(x, lambda h, x: ((h := h.cumsum(1) / 700 + x), h.sum(0)), h)
  compare_scan(program, uniform(3, 2, 600), uniform(2, 600), place=lambda t: t.shard(devices(2), t.ndim - 2), order=0)

def test_equal_outputs_in_another_order():
  _, (a, b) = Tensor([1., 2, 3]).scan(lambda c, x: (None, (x * 2, x * 2)), None)
  assert (b * 3 - a).tolist() == [4, 8, 12]
