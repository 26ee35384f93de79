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
