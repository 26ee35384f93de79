"""A GRU and an LSTM, with torch's equations and weights. x is (batch, length, features), and a state is (batch, hidden)."""
from typing import NamedTuple
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType, least_upper_dtype, strong_dtype

Pair = tuple[Tensor, Tensor]

class Weights(NamedTuple):
  """Those of one layer of torch.nn.GRU or torch.nn.LSTM, in its order. The gates are stacked on axis 0."""
  weight_ih: Tensor
  weight_hh: Tensor
  bias_ih: Tensor
  bias_hh: Tensor

def _dtype(*xs:Tensor) -> DType:
  """The float dtype that `xs` promote to."""
  return strong_dtype(least_upper_dtype(dtypes.weakfloat, *[x.dtype for x in xs]))

def _widen(x:Tensor, weights:Weights, *states:Tensor) -> tuple[Tensor, Weights, tuple[Tensor, ...]]:
  """Casts all to one dtype, float32 or wider. A narrower state would round small updates away."""
  dtype = least_upper_dtype(_dtype(x, *weights, *states), dtypes.float32)
  return x.cast(dtype), Weights(*[w.cast(dtype) for w in weights]), tuple(state.cast(dtype) for state in states)

def _zero_state(x:Tensor, weights:Weights, gates:int) -> Tensor:
  hidden = weights.weight_hh.shape[-1]
  if x.ndim != 3: raise ValueError(f"x must have shape (batch, length, features), got {x.shape}")
  wanted = [(gates * hidden, x.shape[-1]), (gates * hidden, hidden), (gates * hidden,), (gates * hidden,)]
  if [w.shape for w in weights] != wanted: raise ValueError(f"the weights must have shapes {wanted}, got {[w.shape for w in weights]}")
  return Tensor.zeros(x.shape[0], hidden, dtype=_dtype(x, *weights), buffer=False)

def _checked(state:Tensor, zero:Tensor) -> Tensor:
  if not isinstance(state, Tensor): raise TypeError(f"a state must be a tensor, got {type(state).__name__}")
  # one sequence may drive a batch of states
  if state.shape[1:] != zero.shape[1:] or zero.shape[0] not in (1, state.shape[0]):
    raise ValueError(f"a state must have shape (batch, hidden) = {zero.shape}, got {state.shape}")
  return state

def gru(x:Tensor, weights:Weights, state:Tensor|None=None) -> Pair:
  """The state (batch, length, hidden) after each step, and the last one."""
  def step(h:Tensor, x:Tensor) -> Pair:
    seen, recalled = x.linear(weights.weight_ih.T, weights.bias_ih).chunk(3, -1), h.linear(weights.weight_hh.T, weights.bias_hh).chunk(3, -1)
    reset, update = (seen[0] + recalled[0]).sigmoid(), (seen[1] + recalled[1]).sigmoid()
    new = (seen[2] + reset * recalled[2]).tanh()
    return (h := new + update * (h - new)), h
  zero = _zero_state(x, weights, gates=3)
  state = zero if state is None else _checked(state, zero)
  dtype = _dtype(zero, state)
  x, weights, (state,) = _widen(x, weights, state)
  last, hs = x.scan(step, state, axis=1)
  return hs.cast(dtype), last.cast(dtype)

def lstm(x:Tensor, weights:Weights, state:Pair|None=None) -> tuple[Tensor, Pair]:
  """The output h (batch, length, hidden) after each step, and the last (h, cell)."""
  def step(state:Pair, x:Tensor) -> tuple[Pair, Tensor]:
    gates = x.linear(weights.weight_ih.T, weights.bias_ih) + state[0].linear(weights.weight_hh.T, weights.bias_hh)
    write, keep, new, show = gates.chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return (h := show.sigmoid() * cell.tanh(), cell), h
  zero = _zero_state(x, weights, gates=4)
  if state is None: state = zero, zero
  if not isinstance(state, (tuple, list)) or len(state) != 2: raise ValueError("an LSTM's state must be a pair (h, cell)")
  h_dtype, cell_dtype = (_dtype(zero, _checked(part, zero)) for part in state)
  x, weights, initial = _widen(x, weights, *state)
  (h, cell), hs = x.scan(step, initial, axis=1)
  return hs.cast(h_dtype), (h.cast(h_dtype), cell.cast(cell_dtype))

if __name__ == "__main__":
  Tensor.manual_seed(0)
  x, weights = Tensor.randn(4, 100, 8).realize(), Weights(*[Tensor.randn(shape).realize() / 4 for shape in ((48, 8), (48, 16), 48, 48)])
  rest, _ = gru(x[:, 60:], weights, state=gru(x[:, :60], weights)[1])
  agree = gru(x, weights)[0][:, 60:].isclose(rest, atol=1e-5).all().item()
  print(f"a GRU over 100 steps, and resumed from the state after 60: the results {'agree' if agree else 'differ'}")
