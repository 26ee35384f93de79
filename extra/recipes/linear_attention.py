"""Sequence models with a matrix state: gated linear attention, of which Mamba-2 and RetNet are cases, the gated delta rule and the mLSTM."""
from typing import NamedTuple
from tinygrad import Tensor

Pair = tuple[Tensor, Tensor]

def affine(left:Pair, right:Pair) -> Pair: return left[0] * right[0], right[0] * left[1] + right[1]

def gated_linear_attention(q:Tensor, k:Tensor, v:Tensor, log_gate:Tensor, state:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """
  Runs S = exp(log_gate)*S + outer(k, v) and y = q @ S from `state`, or from zero. Returns y and the last state.

  q and k are (batch, heads, length, keys), v is (batch, heads, length, values) and a state is (batch, heads, keys, values).
  `log_gate` broadcasts to the shape of k. Mamba-2 has one for each head and step, and RetNet one for each head: (heads, 1, 1).
  """
  gate = log_gate.exp().expand(*k.shape[:-1], log_gate.shape[-1])
  leaves = gate[..., None], k[..., None] * v[..., None, :]
  _, S = Tensor.associative_scan(leaves, affine, axis=2, initial=None if state is None else (1, state))
  return (q[..., None] * S).sum(-2), S[:, :, -1].contiguous()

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
  if any(x.shape != (*k.shape[:-1], 1) for x in (log_gate, beta)):
    raise ValueError(f"log_gate and beta must have shape {(*k.shape[:-1], 1)}, got {log_gate.shape} and {beta.shape}")
  if state is None: state = (k[:, :, :1, :, None] * v[:, :, :1, None]).sum(2).const_like(0)
  state, y = Tensor.scan((q, k, v, log_gate.exp(), beta), step, state, axis=2)
  return y, state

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

def mlstm(q:Tensor, k:Tensor, v:Tensor, log_input:Tensor, log_forget:Tensor) -> Tensor:
  """The matrix LSTM of xLSTM. q, k and v are as above, and the logs of the gates are (batch, heads, length, 1)."""
  memory = Tensor.associative_scan(_Memory(log_forget, log_input, k[..., None] * v[..., None, :], k), _remember, axis=2)
  scale = (q * memory.normalizer).sum(-1, keepdim=True).abs().maximum((-memory.peak).exp())
  return (q[..., None] * memory.cell).sum(-2) / scale

if __name__ == "__main__":
  Tensor.manual_seed(0)
  q, k, v = (Tensor.randn(1, 4, 1024, 32).realize() for _ in "qkv")
  retention = (1 - 2 ** -Tensor.arange(5., 9.)).log().reshape(4, 1, 1)
  whole, _ = gated_linear_attention(q, k, v, retention)
  _, state = gated_linear_attention(q[:, :, :1000], k[:, :, :1000], v[:, :, :1000], retention)
  rest, _ = gated_linear_attention(q[:, :, 1000:], k[:, :, 1000:], v[:, :, 1000:], retention, state)
  agree = whole[:, :, 1000:].isclose(rest, atol=1e-3).all().item()
  print(f"RetNet over 1024 steps, and resumed from the state after 1000: the results {'agree' if agree else 'differ'}")
