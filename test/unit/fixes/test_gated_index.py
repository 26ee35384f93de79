"""The gate of an access says nothing about the loads in its index, or the stores that those waited for."""
from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops
from tinygrad.uop.symbolic import uop_given_valid

def test_a_load_keeps_its_bounds():
  item = UOp.range(8, 0)
  index = UOp.placeholder((6,), dtypes.int, 0).index(item % 6).load().cast(dtypes.weakint)
  assert [u.src[1].vmax for u in uop_given_valid(item < 6, index).toposort() if u.op is Ops.INDEX] == [5]

def test_an_earlier_store_keeps_its_gate():
  array, item = UOp.placeholder((6,), dtypes.int, 0), UOp.range(8, 0)
  store = array.index(item.valid(item < 6)).store(1)
  index = item + array.after(store).index(0).load().cast(dtypes.weakint)
  assert [u for u in uop_given_valid(item < 6, index).toposort() if u.op is Ops.STORE] == [store]

def test_a_loaded_index_is_still_bounded_by_its_gate():
  index = UOp.placeholder((6,), dtypes.int, 0).index(UOp.range(6, 0)).load().cast(dtypes.weakint)
  assert uop_given_valid((index >= 0) & (index < 6), index % 6) is index
