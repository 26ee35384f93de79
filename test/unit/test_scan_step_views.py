"""Realizing one step of a result does not store the others."""
from tinygrad import Tensor
from test.scan_helpers import add
from test.scan_models import attention, attention_inputs, largest_buffer, tensors

def test_a_view_of_the_last_step_is_stored_alone():
  xs = tensors(attention_inputs())
  last = attention(Tensor.associative_scan, *xs)[1][:, -1]
  assert largest_buffer(last) < 2 * 21 * 8 * 16

def test_so_is_one_of_an_elementwise_op():
  last = (Tensor.empty(8, 16) + (Tensor.empty(600, 8, 1) * Tensor.empty(600, 1, 16)).associative_scan(add))[-1]
  assert largest_buffer(last) < 600 * 8 * 16

def test_a_live_result_still_shares_memory_with_its_view():
  y = Tensor.ones(600, 8).associative_scan(add)
  last = y[-1].realize()
  last.assign(last * 2).realize()
  assert y[-2:, 0].tolist() == [599, 1200]
