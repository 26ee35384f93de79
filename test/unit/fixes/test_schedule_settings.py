"""The schedule cache tells apart the settings that a schedule depends on."""
from tinygrad import Context, Tensor

def test_buffer_limit_applies_to_a_graph_that_was_seen_before():
  def most_buffers(): return max(len(k.src) - 1 for k in sum(Tensor.empty(4) for _ in range(6)).schedule_linear().src)
  assert most_buffers() == 7
  with Context(MAX_KERNEL_BUFFERS=4): assert most_buffers() <= 4
