import numpy as np
import pytest
from tinygrad import Tensor, UOp, dtypes
from tinygrad.renderer.wgsl import packed_load
from tinygrad.uop.ops import Ops

@pytest.mark.parametrize("dtype,value", [("bool", 1), ("int8", -3), ("uint8", 200), ("int16", -300)])
def test_padding_a_narrow_type_with_another_tensor(dtype, value):
  x, other = (np.arange(35).reshape(5, 7) % 3).astype(dtype), np.full((6, 7), value, dtype)
  is_first = Tensor.ones(5, 7, dtype="bool", buffer=False).pad(((0, 1), None))
  got = is_first.where(Tensor(x).pad(((0, 1), None)), Tensor(other))
  assert got.tolist() == np.concatenate([x, other[:1]]).tolist()

@pytest.mark.parametrize("position", range(4))
def test_each_field_of_a_word_falls_back(position):
  address = UOp.placeholder((4,), dtypes.uint8, 0).index(UOp.const(position, dtypes.int))
  value = packed_load(address.load(UOp.const(200, dtypes.uint8), UOp.const(False)))
  word, = (u for u in value.toposort() if u.op is Ops.LOAD)
  assert value.substitute({word: word.src[1]}).ssimplify() == 200
