"""TinyJit(prune=True) runs once what depends on no input, unless each call overwrites that."""
from tinygrad import GlobalCounters, Tensor, TinyJit

def test_a_buffer_that_is_updated_is_filled_again():
  start, weight = Tensor([1, 2]).realize(), Tensor([3, 4]).realize()
  def step(x):
    total = (start * 10).realize()
    return total.assign(total + x * (weight + 1).contiguous()).realize()
  pruned = TinyJit(step, prune=True)
  for i in range(5):
    x = Tensor([i, i]).realize()
    GlobalCounters.reset()
    assert pruned(x).tolist() == [10 + 4 * i, 20 + 5 * i]
  assert GlobalCounters.kernel_count == 2  # the weight's kernel is still pruned
