"""Lookups that codegen has to turn into one load."""
from tinygrad import GlobalCounters, Tensor

def test_a_masked_table():
  x, index = Tensor(list(range(1000))).realize(), Tensor([7, 8, 1000] * 100).realize()
  GlobalCounters.reset()
  assert (x > 7).where(0, x)[index].tolist() == [7, 0, 0] * 100
  assert GlobalCounters.global_ops < 30 * 300

def test_an_index_from_a_hash():
  index = (Tensor([[5, 7], [8, 3]], dtype="uint64") & 1).int()
  assert Tensor([[1, 2], [3, 4]]).gather(1, index).tolist() == [[2, 2], [3, 4]]

def test_a_row_of_a_table_that_compares_flat_positions():
  table = (Tensor.arange(16) == Tensor([6]).realize()).where(9., Tensor([1.] * 16).realize()).reshape(4, 4)
  assert table[Tensor([1]).realize()].tolist() == [[1, 1, 9, 1]]

def test_a_sum_where_an_index_equals_its_position_is_no_lookup():
  ids, x = Tensor([0, 2, 2, 1, 4]).realize(), Tensor([1, 2, 4, 8, 16]).realize()
  assert (ids == Tensor.arange(5)).where(x, 0).sum().item() == 21
