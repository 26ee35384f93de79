"""Two loops of a reduce are merged into one only while both are still there."""
import pytest
from tinygrad import Tensor

@pytest.mark.parametrize("selected", [False, True])
def test_gradient_of_a_broadcast_under_a_mask_and_a_slice(selected):
  h, w, mask = Tensor.ones(3, 16, 16, 8).realize(), Tensor.zeros(1, 1, 1, 1).realize(), Tensor.full((3, 1, 16, 1), selected).realize()
  loss = mask.where((h + w) * 2, h + w)[:, 0].contiguous().square().sum()
  assert loss.gradient(w)[0].item() == 3 * 16 * 8 * (8 if selected else 2)
