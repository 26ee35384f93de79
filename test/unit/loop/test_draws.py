"""Random numbers in a step."""
import warnings
from statistics import NormalDist
import numpy as np
import pytest
from tinygrad import Context, Tensor, TinyJit, dtypes, function
from test.loop_helpers import on_cpu
from test.loop_schedules import scheduled
from test.scan_helpers import devices, supports
from test.scan_models import bytes_written

def noise(steps, *shape, redraw=True, **kwargs):
  return Tensor.empty(steps).scan(lambda _, x: (None, Tensor.rand(*shape, **kwargs)), None, redraw=redraw)[1]
def dropped(x): return x.scan(lambda h, x: (h + (y := x.dropout(.5)), y), x[0] * 0, redraw=True)[1]

def test_draws_are_uniform_and_independent():
  Tensor.manual_seed(0)
  first, second = (y.numpy() for y in Tensor.empty(60).scan(lambda _, x: (None, (Tensor.rand(50), Tensor.rand(50))), None, redraw=True)[1])
  assert np.abs(np.sort(first.ravel()) - np.linspace(0, 1, 3000)).max() < .04 and 0 <= first.min() and first.max() < 1
  for a, b in (first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1]): assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < .07

def test_normal_draws():
  Tensor.manual_seed(0)
  drawn = Tensor.empty(100).scan(lambda _, x: (None, Tensor.randn(200)), None, redraw=True)[1].numpy().ravel()
  assert np.abs(np.float64([NormalDist().cdf(x) for x in np.sort(drawn)]) - np.linspace(0, 1, len(drawn))).max() < .012
  assert np.abs(drawn).max() > 3.5

@pytest.mark.parametrize("dtype", [dtypes.half, dtypes.float64])
def test_dtypes(dtype):
  if not supports(dtype): pytest.skip(f"needs {dtype}")
  Tensor.manual_seed(0)
  assert (y := noise(200, dtype=dtype)).dtype == dtype and y.shape == (200,) and .4 < y.numpy().mean() < .6

def test_a_seed_repeats_them_on_any_schedule():
  def drawn(schedule):
    Tensor.manual_seed(3)
    with scheduled(schedule): return noise(4, 3).tolist(), Tensor.rand(2).tolist()
  assert drawn("rules") == drawn("repeated") != (noise(4, 3).tolist(), Tensor.rand(2).tolist())

def test_each_call_of_a_jit_draws_anew():
  run = TinyJit(lambda: noise(3, 2).realize())
  assert len({v for _ in range(4) for v in run().flatten().tolist()}) == 24

def test_the_gradient_sees_the_same_draw_after_others():
  with Context(TRAINING=1): y = dropped(x := Tensor.ones(9, 8).realize())
  grad, = y.sum().gradient(x)
  values = y.numpy()
  Tensor.rand(5).realize()
  assert (grad.numpy() == values).all() and len({row.tobytes() for row in values}) > 4

@on_cpu
def test_they_are_not_stored():
  with Context(TRAINING=1): grad, = dropped(x := Tensor.empty(1000, 64)).sum().gradient(x)
  assert bytes_written(grad) < 2.1 * x.nbytes()

def test_sharded_lanes_draw_apart():
  with Context(TRAINING=1): y = dropped(Tensor.ones(3, 2, 64).shard(devices(2), 1))
  assert y.uop.axis == 1 and len({row.tobytes() for row in y.numpy().reshape(6, 64)}) == 6

@pytest.mark.parametrize("outer,inner,distinct", [(True, True, 12), (True, False, 3), (False, True, 4), (False, False, 1)])
def test_nested(outer, inner, distinct):
  assert len(set(Tensor.empty(3).scan(lambda _, x: (None, noise(4, redraw=inner)), None, redraw=outer)[1].flatten().tolist())) == distinct

def test_left_out_it_warns_only_of_a_draw():
  with pytest.warns(UserWarning, match="redraw=True") as caught: assert len(set(noise(4, redraw=None).tolist())) == 1
  assert caught[0].filename == __file__
  with warnings.catch_warnings():
    warnings.simplefilter("error")
    (before := Tensor.rand(3)).scan(lambda h, x: (h + x + before, None), Tensor.zeros(3))
    noise(4, redraw=False)

def test_multinomial_in_a_while_loop():
  Tensor.manual_seed(0)
  weights = Tensor([3., 1]).expand(400, 2)
  steps = Tensor.zeros(400, dtype=dtypes.int).while_loop(lambda token: token == 0, lambda _: weights.multinomial()[:, 0], max_steps=99)[1]
  assert 3.4 < steps.numpy().mean() < 4.6

def test_in_a_function():
  def drawn(**options):
    noisy = function(lambda x: x + x.rand_like(), **options)
    return Tensor.zeros(3, 2).scan(lambda _, x: (None, noisy(x)), None, redraw=True)[1]
  assert len(set(drawn().flatten().tolist())) == 6
  with pytest.raises(ValueError, match="cannot draw fresh"): drawn(grad_fxn=lambda *_: (None,), allow_implicit=True)

def test_a_step_that_raises_leaves_later_draws_alone():
  with pytest.raises(ZeroDivisionError): Tensor.empty(2).scan(lambda h, x: 1 / 0, None, redraw=True)
  assert len(Tensor.rand(3).tolist()) == 3
