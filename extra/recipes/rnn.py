"""
A GRU and an LSTM, with torch's equations and weights. x is (batch, length, features), and a state is (batch, hidden).

A list of weights is several layers, in the order of torch's `all_weights`, and a state then has one more axis in front for those. With
`bidirectional`, every second of them runs from the end. From a sequence's entry in `lengths` on, its state stays and its output is zero.
`starts` is (batch, length), and is true where a new sequence begins from a state of zero.
"""
from typing import Any, Callable, NamedTuple, Sequence
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType, least_upper_dtype, strong_dtype
from tinygrad.uop.ops import resolve, sint

Pair = tuple[Tensor, Tensor]
State = tuple[Tensor, ...]  # the output comes first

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

def _flags(starts:Tensor, batch:sint, length:sint) -> Tensor:
  if not isinstance(starts, Tensor): raise TypeError(f"starts must be a tensor, got {type(starts).__name__}")
  if starts.ndim != 2 or starts.shape[0] not in (1, batch) or resolve(starts.shape[1] != length):
    raise ValueError(f"starts must have shape (batch, length) = {(batch, length)}, got {starts.shape}")
  return starts.bool()

class _Cell(NamedTuple):
  gates: int
  parts: int  # of its state
  step: Callable[[Tensor, Tensor, State], State]  # from the projections of the input and of the output before it

def _gru_step(seen:Tensor, recalled:Tensor, state:State) -> State:
  (reset, update, new), recalls = seen.chunk(3, -1), recalled.chunk(3, -1)
  new = (new + (reset + recalls[0]).sigmoid() * recalls[2]).tanh()
  return (new + (update + recalls[1]).sigmoid() * (state[0] - new),)

def _lstm_step(seen:Tensor, recalled:Tensor, state:State) -> State:
  write, keep, new, show = (seen + recalled).chunk(4, -1)
  cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
  return show.sigmoid() * cell.tanh(), cell

def _masks(x:Tensor, lengths:Tensor|None, starts:Tensor|None, reverse:bool) -> dict[str, Tensor]:
  """Each is (batch, length, 1)."""
  (batch, length), masks = x.shape[:2], {}
  if lengths is not None:
    if not isinstance(lengths, Tensor) or not dtypes.is_int(lengths.dtype): raise TypeError(f"lengths must be a tensor of ints, got {lengths!r}")
    if lengths.shape != (batch,): raise ValueError(f"lengths must have shape (batch,) = {(batch,)}, got {lengths.shape}")
    masks["runs"] = Tensor.arange(x.max_shape[1]).shrink_to(length) < lengths[:, None]
  if starts is not None:
    masks["resets"] = _flags(starts, batch, length) & masks.get("runs", True)
    # from the end, a sequence begins just before the start of the next
    if reverse: masks["resets"] = masks["resets"].pad_to(None, x.max_shape[1] + 1)[:, 1:].shrink_to(None, length)
  return {name: mask[..., None] for name, mask in masks.items()}

def _layer(cell:_Cell, x:Tensor, weights:Weights, state:State|None, lengths:Tensor|None, starts:Tensor|None, reverse:bool) -> tuple[Tensor, State]:
  """In float32 or wider."""
  def step(before:State, now:dict[str, Tensor]) -> tuple[State, Tensor]:
    if "resets" in now: before = tuple(now["resets"].where(0, part) for part in before)
    after = cell.step(now["x"].linear(weights.weight_ih.T, weights.bias_ih), before[0].linear(weights.weight_hh.T, weights.bias_hh), before)
    if "runs" not in now: return after, after[0]
    return tuple(map(now["runs"].where, after, before)), now["runs"].where(after[0], 0)
  zero = _zero_state(x, weights, cell.gates)
  x, weights, initial = _widen(x, weights, *[zero] * cell.parts if state is None else [_checked(part, zero) for part in state])
  masks = _masks(x, lengths, starts, reverse)
  # the padding may hold anything, and a NaN would reach the gradient of the weights
  last, hs = Tensor.scan({"x": masks["runs"].where(x, 0) if "runs" in masks else x, **masks}, step, initial, axis=1, reverse=reverse)
  return hs, last

def _layers(cell:_Cell, x:Tensor, weights:Weights|Sequence[Weights], state:State|None, lengths:Tensor|None, starts:Tensor|None,
            bidirectional:bool) -> tuple[Tensor, State]:
  is_single, directions = hasattr(weights, "weight_hh"), 1 + bidirectional
  layers:Any = [weights] if is_single else weights
  stack = [Weights(*layer) for layer in layers]
  if not stack or len(stack) % directions: raise ValueError(f"each layer needs weights for {directions} directions, got {len(stack)} in all")
  states = [state] if is_single else _by_layer(state, len(stack))
  dtype, lasts = _dtype(x, *[w for layer in stack for w in layer]), list[State]()
  for first in range(0, len(stack), directions):
    outputs, ends = zip(*[_layer(cell, x, stack[first + d], states[first + d], lengths, starts, reverse=d == 1) for d in range(directions)])
    x, lasts = Tensor.cat(*outputs, dim=-1) if bidirectional else outputs[0], [*lasts, *ends]
  last = lasts[0] if is_single else [Tensor.stack(*parts) for parts in zip(*lasts)]
  part_dtypes = [dtype] * cell.parts if state is None else [least_upper_dtype(dtype, part.dtype) for part in state]
  return x.cast(part_dtypes[0]), tuple(map(Tensor.cast, last, part_dtypes))

def _by_layer(state:State|None, count:int) -> Sequence[State|None]:
  if state is None: return [None] * count
  if any(not isinstance(part, Tensor) or part.ndim != 3 or part.shape[0] != count for part in state):
    raise ValueError(f"with {count} sets of weights, a state must be ({count}, batch, hidden), got {[getattr(x, 'shape', x) for x in state]}")
  return [tuple(part[i] for part in state) for i in range(count)]

def gru(x:Tensor, weights:Weights|Sequence[Weights], state:Tensor|None=None, *,
        lengths:Tensor|None=None, starts:Tensor|None=None, bidirectional:bool=False) -> Pair:
  """The state (batch, length, hidden) after each step, and the last one."""
  hs, (last,) = _layers(_Cell(3, 1, _gru_step), x, weights, None if state is None else (state,), lengths, starts, bidirectional)
  return hs, last

def lstm(x:Tensor, weights:Weights|Sequence[Weights], state:Pair|None=None, *,
         lengths:Tensor|None=None, starts:Tensor|None=None, bidirectional:bool=False) -> tuple[Tensor, Pair]:
  """The output h (batch, length, hidden) after each step, and the last (h, cell)."""
  if state is not None and (not isinstance(state, (tuple, list)) or len(state) != 2): raise ValueError("an LSTM's state must be a pair (h, cell)")
  hs, (h, cell) = _layers(_Cell(4, 2, _lstm_step), x, weights, state, lengths, starts, bidirectional)
  return hs, (h, cell)

if __name__ == "__main__":
  Tensor.manual_seed(0)
  x, weights = Tensor.randn(4, 100, 8).realize(), Weights(*[Tensor.randn(shape).realize() / 4 for shape in ((48, 8), (48, 16), 48, 48)])
  rest, _ = gru(x[:, 60:], weights, state=gru(x[:, :60], weights)[1])
  agree = gru(x, weights)[0][:, 60:].isclose(rest, atol=1e-5).all().item()
  print(f"a GRU over 100 steps, and resumed from the state after 60: the results {'agree' if agree else 'differ'}")
