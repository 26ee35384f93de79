"""
minGRU and a complex diagonal recurrence (LRU, S5). As a script, trains each on a recall task.

`starts` is (batch, length), and the state is zero before each step at which it is true.
"""
import math
from typing import Any, Callable
from tinygrad import Context, Tensor, TinyJit, dtypes, nn
from tinygrad.dtype import DType, least_upper_dtype, strong_dtype
from tinygrad.helpers import trange
from tinygrad.uop.ops import resolve, sint

Pair = tuple[Tensor, Tensor]

def _dtype(*xs:Any) -> DType:
  """The float dtype that the tensors among `xs` promote to."""
  return strong_dtype(least_upper_dtype(dtypes.weakfloat, *[x.dtype for x in xs if isinstance(x, Tensor)]))

def _widen(*xs:Any) -> list[Any]:
  """Casts the tensors among `xs` to one dtype, float32 or wider. In bfloat16 a gate of 0.999 is 1."""
  return [x.cast(least_upper_dtype(_dtype(*xs), dtypes.float32)) if isinstance(x, Tensor) else x for x in xs]

def _check_fits(name:str, x:Any, shape:tuple[sint, ...]) -> None:
  if not isinstance(x, Tensor): return
  if x.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in zip(x.shape[::-1], shape[::-1])):
    raise ValueError(f"{name} must broadcast to {shape}, got {x.shape}")

def _flags(starts:Tensor, batch:sint, length:sint) -> Tensor:
  if not isinstance(starts, Tensor): raise TypeError(f"starts must be a tensor, got {type(starts).__name__}")
  if starts.ndim != 2 or starts.shape[0] not in (1, batch) or resolve(starts.shape[1] != length):
    raise ValueError(f"starts must have shape (batch, length) = {(batch, length)}, got {starts.shape}")
  return starts.bool()

def _cleared(decay:Tensor, starts:Tensor|None, shape:tuple[sint, ...], value:float) -> Tensor:
  """`value` at each start, where `decay` broadcasts to `shape`."""
  return decay if starts is None else _flags(starts, *shape[:2]).reshape(starts.shape + (1,) * (len(shape) - 2)).where(value, decay)

def _check_mingru(gate:Tensor, candidate:Tensor, state:Tensor|None) -> None:
  if gate.ndim < 2: raise ValueError(f"gate must have shape (batch, length, ...), got {gate.shape}")
  # a gate may be shared along any axis
  shape = tuple(other if size == 1 else size for size, other in zip(gate.shape, (1,) * (gate.ndim - candidate.ndim) + candidate.shape))
  _check_fits("candidate", candidate, shape)
  _check_fits("state", state, shape[:1] + shape[2:])

def mingru(gate:Tensor, candidate:Tensor, state:Tensor|None=None, *, starts:Tensor|None=None) -> Tensor:
  """h = (1-z)*h + z*g(candidate) along axis 1, where z = sigmoid(gate) and g(x) is x+0.5 above zero and sigmoid(x) below."""
  def step(left:Pair, right:Pair) -> Pair: return left[0] * right[0], right[0] * left[1] + right[1]
  _check_mingru(gate, candidate, state)
  dtype = _dtype(gate, candidate, state)
  gate, candidate, state = _widen(gate, candidate, state)
  update = gate.sigmoid() * (candidate < 0).where(candidate.sigmoid(), candidate + .5)
  leaves = _cleared((-gate).sigmoid(), starts, update.shape, 0), update
  return Tensor.associative_scan(leaves, step, axis=1, initial=None if state is None else (1, state))[1].cast(dtype)

def mingru_log(gate:Tensor, candidate:Tensor, state:Tensor|None=None, *, starts:Tensor|None=None) -> Tensor:
  """The same as `mingru`, scanned in log space. `state` must not be negative."""
  def step(left:Pair, right:Pair) -> Pair: return left[0] + right[0], (right[0] + left[1]).logaddexp(right[1])
  _check_mingru(gate, candidate, state)
  dtype = _dtype(gate, candidate, state)
  gate, candidate, state = _widen(gate, candidate, state)
  log_g = (candidate < 0).where(-(-candidate).softplus(), ((candidate < 0).where(0, candidate) + .5).log())
  keep, log_z = _cleared(-gate.softplus(), starts, (gate + candidate).shape, -math.inf), -(-gate).softplus()
  # the log of a zero state is -inf. the inner where keeps its gradient at zero and not NaN
  initial = None if state is None else (0, (state == 0).where(-math.inf, (state == 0).where(1, state).log()))
  return Tensor.associative_scan((keep, log_z + log_g), step, axis=1, initial=initial)[1].exp().cast(dtype)

def _times(a:Pair, b:Pair) -> Pair: return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]

def diagonal_recurrence(decay:Pair, x:Pair, state:Pair|None=None, *, starts:Tensor|None=None) -> Pair:
  """h = decay*h + x along axis 1, with complex numbers as (real, imaginary) pairs. `decay` broadcasts to `x`."""
  def step(left:tuple[Pair, Pair], right:tuple[Pair, Pair]) -> tuple[Pair, Pair]:
    real, imag = _times(right[0], left[1])
    return _times(left[0], right[0]), (real + right[1][0], imag + right[1][1])
  if x[0].ndim < 2 or x[0].shape != x[1].shape: raise ValueError(f"x must be a pair of one shape (batch, length, ...), got {[p.shape for p in x]}")
  for part in decay: _check_fits("decay", part, x[0].shape)
  for part in state or (): _check_fits("state", part, x[0].shape[:1] + x[0].shape[2:])
  parts = [*decay, *x, *(state or ())]
  # Gaussian integers stay exact
  exact = not any(part.is_floating_point() for part in (*decay, *x))
  out_dtypes = [part.dtype if exact else _dtype(part, *parts[4:]) for part in x]
  if not exact: parts = _widen(*parts)
  leaves = tuple(_cleared(part, starts, x[0].shape, 0).expand(x[0].shape) for part in parts[:2]), parts[2:4]
  real, imag = Tensor.associative_scan(leaves, step, axis=1, initial=None if state is None else ((1, 0), parts[4:]))[1]
  return real.cast(out_dtypes[0]), imag.cast(out_dtypes[1])

class MinGRU:
  def __init__(self, dim:int): self.project = nn.Linear(dim, 2 * dim)
  def __call__(self, x:Tensor, *, starts:Tensor|None=None) -> Tensor:
    gate, candidate = self.project(*_widen(x)).chunk(2, dim=-1)
    return mingru(gate - 3, candidate, starts=starts).cast(_dtype(x, *nn.state.get_parameters(self)))  # starts out remembering

class LRU:
  def __init__(self, dim:int):
    self.log_rate, self.phase = Tensor.uniform(dim, low=-6, high=-3), Tensor.uniform(dim, low=0, high=.02)
    self.project, self.read = nn.Linear(dim, 2 * dim), nn.Linear(2 * dim, dim)
  def __call__(self, x:Tensor, *, starts:Tensor|None=None) -> Tensor:
    dtype = _dtype(x, self.log_rate, *nn.state.get_parameters([self.project, self.read]))
    x, log_rate, phase = _widen(x, self.log_rate, self.phase)
    radius = (-log_rate.exp()).exp()
    real, imag = (part * (1 - radius.square()).sqrt() for part in self.project(x).chunk(2, dim=-1))
    states = diagonal_recurrence((radius * phase.cos(), radius * phase.sin()), (real, imag), starts=starts)
    return self.read(Tensor.cat(*states, dim=-1)).cast(dtype)

def train_recall(layer:Callable[[int], Callable[[Tensor], Tensor]], length:int=64, symbols:int=8, steps:int=1000, dim:int=32) -> float:
  """Trains `layer` to name, at the end of a sequence, the one symbol in it that was marked. Returns the last accuracy on 10 fresh batches."""
  embed, recurrent, head = nn.Embedding(2 * symbols, dim), layer(dim), nn.Linear(dim, symbols)
  optimizer = nn.optim.Adam(nn.state.get_parameters([embed, recurrent, head]), lr=1e-2)

  @TinyJit
  def step() -> Tensor:
    tokens, marked = Tensor.randint(64, length, high=symbols), Tensor.randint(64, 1, high=length) == Tensor.arange(length)
    logits, answer = head(recurrent(embed(tokens + marked * symbols))[:, -1]), (tokens * marked).sum(1)
    optimizer.zero_grad()
    logits.sparse_categorical_crossentropy(answer).backward()
    return (logits.argmax(-1) == answer).mean().realize(*optimizer.schedule_step())

  recent = [0.] * 10
  with Context(TRAINING=1):
    for _ in (bar := trange(steps)):
      recent = recent[1:] + [float(step().item())]
      bar.set_description(f"accuracy {sum(recent) / 10:.3f}")
      if min(recent) == 1: break
  return sum(recent) / 10

if __name__ == "__main__":
  Tensor.manual_seed(0)
  for kind in MinGRU, LRU: print(f"\n{kind.__name__}: accuracy {train_recall(kind):.3f}")
