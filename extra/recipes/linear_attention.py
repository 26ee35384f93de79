"""Sequence models with a matrix state: gated linear attention, of which Mamba-2 and RetNet are cases, the gated delta rule and the mLSTM."""
from typing import Any, NamedTuple
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType, least_upper_dtype, strong_dtype
from tinygrad.uop.ops import resolve, sint

Pair = tuple[Tensor, Tensor]
_KEYS = "batch, heads, length, keys"

def _dtype(*xs:Any) -> DType:
  """The float dtype that the tensors among `xs` promote to."""
  return strong_dtype(least_upper_dtype(dtypes.weakfloat, *[x.dtype for x in xs if isinstance(x, Tensor)]))

def _widen(*xs:Any) -> list[Any]:
  """Casts the tensors among `xs` to one dtype, float32 or wider. In bfloat16 a gate of 0.999 is 1."""
  return [x.cast(least_upper_dtype(_dtype(*xs), dtypes.float32)) if isinstance(x, Tensor) else x for x in xs]

def _check_axes(**inputs:tuple[Any, str]) -> None:
  """Each input comes with the names of its last axes. Axes of one name must broadcast."""
  first: dict[str, tuple[str, sint]] = {}
  for name, (x, axes) in inputs.items():
    if not isinstance(x, Tensor): continue
    for axis, size in zip(axes.split(", ")[::-1], x.shape[::-1]):
      if size == 1: continue
      other, known = first.setdefault(axis, (name, size))
      if resolve(size != known): raise ValueError(f"{name} must be ({axes}), got {x.shape}, but {other} has {axis} = {known}")

def _check(q:Tensor, k:Tensor, v:Tensor, state:Tensor|None=None, **gates:tuple[Tensor, str]) -> None:
  if k.ndim < 4: raise ValueError(f"k must be ({_KEYS}), got {k.shape}")
  if k.ndim > 4: return  # more axes after the length are more heads, which have no names
  _check_axes(k=(k, _KEYS), q=(q, _KEYS), v=(v, "batch, heads, length, values"), state=(state, "batch, heads, keys, values"), **gates)

def affine(left:Pair, right:Pair) -> Pair: return left[0] * right[0], right[0] * left[1] + right[1]

def gated_linear_attention(q:Tensor, k:Tensor, v:Tensor, log_gate:Tensor, state:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """
  Runs S = exp(log_gate)*S + outer(k, v) and y = q @ S from `state`, or from zero. Returns y and the last state.

  q and k are (batch, heads, length, keys), v is (batch, heads, length, values) and a state is (batch, heads, keys, values).
  `log_gate` broadcasts to the shape of k. Mamba-2 has one for each head and step, and RetNet one for each head: (heads, 1, 1).
  """
  _check(q, k, v, state, log_gate=(log_gate, _KEYS))
  if k.shape[2] == 0: raise ValueError(f"k must have at least one step, got {k.shape}")
  y_dtype, state_dtype = _dtype(q, k, v), _dtype(k, v, state)
  q, k, v, log_gate, state = _widen(q, k, v, log_gate, state)
  gate = log_gate.exp().expand(*k.shape[:-1], log_gate.shape[-1] if log_gate.ndim else 1)
  leaves = gate[..., None], k[..., None] * v[..., None, :]
  _, S = Tensor.associative_scan(leaves, affine, axis=2, initial=None if state is None else (1, state))
  return (q[..., None] * S).sum(-2).cast(y_dtype), S[:, :, -1].cast(state_dtype).contiguous()

def gated_delta_rule(q:Tensor, k:Tensor, v:Tensor, log_gate:Tensor, beta:Tensor, state:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """
  Runs S = exp(log_gate)*S, S += outer(k, beta*(v - k @ S)) and y = q @ S from `state`, or from zero. Returns y and the last state.

  The shapes are as above, with `log_gate` and `beta` (batch, heads, length, 1). The state stays bounded if no k is longer than 1.
  """
  def step(S:Tensor, x:tuple[Tensor, ...]) -> Pair:
    q, k, v, gate, beta = x
    error = v - gate * (k[..., None] * S).sum(-2)
    S = gate[..., None] * S + k[..., None] * (beta * error)[..., None, :]
    return S, (q[..., None] * S).sum(-2)
  _check(q, k, v, state)
  if any(x.shape != (*k.shape[:-1], 1) for x in (log_gate, beta)):
    raise ValueError(f"log_gate and beta must have shape {(*k.shape[:-1], 1)}, got {log_gate.shape} and {beta.shape}")
  y_dtype, state_dtype = _dtype(q, k, v, state), _dtype(k, v, state)
  q, k, v, log_gate, beta, state = _widen(q, k, v, log_gate, beta, state)
  if state is None: state = (k[:, :, :1, :, None] * v[:, :, :1, None]).sum(2).const_like(0)
  last, y = Tensor.scan((q, k, v, log_gate.exp(), beta), step, state, axis=2)
  return y.cast(y_dtype), last.cast(state_dtype)

class _Memory(NamedTuple):
  """What a span of steps adds to an mLSTM's state, divided by exp(peak) to keep it in range."""
  log_forget: Tensor
  peak: Tensor
  cell: Tensor
  normalizer: Tensor

def _remember(a:_Memory, b:_Memory) -> _Memory:
  peak = (a.peak + b.log_forget).maximum(b.peak)
  old, new = (a.peak + b.log_forget - peak).exp(), (b.peak - peak).exp()
  return _Memory(a.log_forget + b.log_forget, peak, old[..., None] * a.cell + new[..., None] * b.cell, old * a.normalizer + new * b.normalizer)

def _recall(q:Tensor, memory:_Memory) -> Tensor:
  """q @ cell / max(|q . normalizer|, exp(-peak))."""
  # exp(-peak) overflows in a faint memory, so both sides of the fraction shrink by exp(shift)
  shift = memory.peak.detach().minimum(0)
  # in a strong one it underflows, and a query of zeros would give 0/0
  least = (shift - memory.peak).maximum(-80).exp()
  scale = ((q * memory.normalizer).sum(-1, keepdim=True).abs() * shift.exp()).maximum(least)
  return (q[..., None] * memory.cell).sum(-2) * (shift.exp() / scale)

def mlstm(q:Tensor, k:Tensor, v:Tensor, log_input:Tensor, log_forget:Tensor) -> Tensor:
  """
  The matrix LSTM of xLSTM. q, k and v are as above, and the logs of the gates are (batch, heads, length, 1).
  A `log_input` of -inf writes nothing, and a `log_forget` of -inf clears the memory.
  """
  _check(q, k, v, log_input=(log_input, _KEYS), log_forget=(log_forget, _KEYS))
  for name, gate in ("log_input", log_input), ("log_forget", log_forget):
    if gate.shape[2:3] != k.shape[2:3] or gate.shape[k.ndim-1:] != (1,):
      raise ValueError(f"{name} must have shape {(*k.shape[:-1], 1)}, got {gate.shape}")
  dtype = _dtype(q, k, v, log_input)
  q, k, v, log_input, log_forget = _widen(q, k, v, log_input, log_forget)
  # peaks are subtracted from each other, so they must be finite
  log_input = (log_input < -1e30).where(-1e30, log_input)
  memory = Tensor.associative_scan(_Memory(log_forget, log_input, k[..., None] * v[..., None, :], k), _remember, axis=2)
  return _recall(q, memory).cast(dtype)

if __name__ == "__main__":
  Tensor.manual_seed(0)
  q, k, v = (Tensor.randn(1, 4, 1024, 32).realize() for _ in "qkv")
  retention = (1 - 2 ** -Tensor.arange(5., 9.)).log().reshape(4, 1, 1)
  whole, _ = gated_linear_attention(q, k, v, retention)
  _, state = gated_linear_attention(q[:, :, :1000], k[:, :, :1000], v[:, :, :1000], retention)
  rest, _ = gated_linear_attention(q[:, :, 1000:], k[:, :, 1000:], v[:, :, 1000:], retention, state)
  agree = whole[:, :, 1000:].isclose(rest, atol=1e-3).all().item()
  print(f"RetNet over 1024 steps, and resumed from the state after 1000: the results {'agree' if agree else 'differ'}")
