"""A TinyJit describes an input that is a whole buffer without rewriting it."""
from unittest import mock
import pytest
from tinygrad import Tensor, TinyJit, UOp
from tinygrad.engine.jit import JitError

@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_a_replay_unbinds_nothing(shape):
  jit = TinyJit(lambda x: (x + 1).realize())
  xs = [Tensor.full(shape, float(i)).contiguous().realize() for i in range(3)]
  for x in xs[:2]: jit(x)
  with mock.patch.object(UOp, "unbind_all", side_effect=AssertionError): assert jit(xs[2]).flatten().tolist() == [3] * 6
  with pytest.raises(JitError): jit(Tensor.ones(3, 2).contiguous().realize())
