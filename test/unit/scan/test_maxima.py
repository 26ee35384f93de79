"""Whatever looks for the element that equals a maximum finds it, however each kernel rounds."""
import numpy as np
import pytest
from tinygrad import Tensor, function
from test.scan_helpers import affine, gates, h, sequential, to_numpy, to_tensor, to_torch, uniform
from test.scan_models import largest_buffer

def maximum(x, axis): return x.max(axis) if isinstance(x, Tensor) else x.amax(axis)
def shifted(x): return x.pad((None, (2, -2), None)) if isinstance(x, Tensor) else x.new_zeros(x.shape).slice_scatter(x[:, :-2], 1, 2)

READOUTS = {
  "shifted": lambda a, b, h: maximum(h - shifted(h), 1),
  "products": lambda a, b, h: maximum(h * a + b * b, 1),
  "of a sum": lambda a, b, h: maximum((h * a).sum(2), 1),
}

@pytest.mark.parametrize("name", READOUTS)
@pytest.mark.parametrize("first", [False, True], ids=["together", "maximum first"])
def test_gradient(name, first):
  arrays = gates(4, 15, 256), uniform(4, 15, 256)
  (a, b), theirs = [to_tensor(x).realize() for x in arrays], [to_torch(x) for x in arrays]
  y = READOUTS[name](a, b, h(a, b, axis=1))
  grad = y.sum().gradient(b)[0]
  Tensor.realize(y, *[] if first else [grad])
  READOUTS[name](*theirs, sequential(tuple(theirs), affine, 1)[1]).sum().backward()
  np.testing.assert_allclose(to_numpy(grad), theirs[1].grad.numpy(), atol=1e-4)

def test_gradient_of_a_maximum_in_a_function():
  a, b = (to_tensor(x).realize() for x in (gates(15, 24), uniform(15, 24)))
  states = h(a, b)
  def weights(peak): return to_numpy(peak(states * a + b * b).sum().gradient(b)[0])
  np.testing.assert_allclose(weights(function(lambda x: x.max(0))), weights(lambda x: x.contiguous().max(0)), atol=1e-5)

def test_argmax():
  arrays = gates(4, 12, 256), uniform(4, 12, 256)
  a, b = (to_tensor(x).realize() for x in arrays)
  want = sequential(tuple(map(to_torch, arrays)), affine, 1)[1].detach().numpy() * arrays[0] + arrays[1] ** 2
  assert (h(a, b, axis=1) * a + b * b).argmax(1).tolist() == want.argmax(1).tolist()

def test_another_comparison_stores_no_states():
  a, k, v = Tensor.empty(16, 512, 16, 1), Tensor.empty(16, 512, 16, 1), Tensor.empty(16, 512, 1, 64)
  states = h(a, k * v, axis=1)
  assert largest_buffer(states.max(-1), (states == 0).sum(-1)) < states.numel()
