"""Matrix states in torch, the way they are usually trained: attention within a chunk, and a loop from chunk to chunk."""
from typing import Any
import torch

CHUNK = 64

def _chunks(*xs:Any) -> list[Any]: return [x.unflatten(2, (-1, min(CHUNK, x.shape[2]))) for x in xs]

def _states_before(decay:Any, update:Any) -> Any:
  states = [torch.zeros_like(update[:, :, 0])]
  for d, u in zip(decay.unbind(2)[:-1], update.unbind(2)): states.append(torch.addcmul(u, d, states[-1]))
  return torch.stack(states, 2)

def gated_linear_attention(*xs:Any) -> Any:
  q, k, v, log_gate = _chunks(*xs)
  decay = log_gate.cumsum(3).exp()
  q, k, whole = q * decay, k / decay, decay[:, :, :, -1, :, None]
  return ((q @ k.mT).tril() @ v + q @ _states_before(whole, whole * (k.mT @ v))).flatten(2, 3)

def mlstm(q:Any, k:Any, v:Any, log_input:Any, log_forget:Any) -> Any:
  forgotten = log_forget.cumsum(2)
  peak = (log_input - forgotten).cummax(2)[0] + forgotten
  # scaled by exp(-peak), it is gated linear attention, with the normalizer as one more value
  log_gate = log_forget - peak.diff(dim=2, prepend=peak[:, :, :1])
  q, k, v, log_gate = _chunks(q, k * (log_input - peak).exp(), torch.cat([v, torch.ones_like(peak)], -1), log_gate)
  total = log_gate.cumsum(3)
  within, whole = (total - total.mT).tril().exp().tril(), total[:, :, :, -1:]
  states = _states_before(whole.exp(), (k * (whole - total).exp()).mT @ v)
  y = ((q @ k.mT * within) @ v + total.exp() * (q @ states)).flatten(2, 3)
  return y[..., :-1] / torch.maximum(y[..., -1:].abs(), (-peak).exp())

def gated_delta_rule(*xs:Any) -> Any:
  q, k, v, log_gate, beta = _chunks(*xs)
  total = log_gate.cumsum(3)
  within, whole = (total - total.mT).tril().exp().tril(), total[:, :, :, -1:]
  # what a step writes depends on what the chunk's earlier steps wrote, which is a triangular system, and linearly on the state before it
  solved = torch.linalg.solve_triangular((beta * k) @ k.mT * within, beta * torch.cat([v, total.exp() * k], -1), upper=False, unitriangular=True)
  parts = *solved.split([v.shape[-1], k.shape[-1]], -1), q @ k.mT * within, q * total.exp(), k * (whole - total).exp(), whole.exp()
  S, ys = q.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]), []
  for own, recall, attention, query, key, decay in zip(*[x.unbind(2) for x in parts]):
    written = own - recall @ S
    ys.append(query @ S + attention @ written)
    S = decay * S + key.mT @ written
  return torch.cat(ys, 2)

def mamba2(*xs:Any) -> Any:
  """The heads share q and k, and so their products."""
  q, k, v, log_gate = _chunks(*xs)
  total = log_gate.cumsum(3)
  within, whole = (total - total.mT).tril().exp().tril(), total[:, :, :, -1:]
  return ((q @ k.mT * within) @ v + total.exp() * (q @ _states_before(whole.exp(), k.mT @ ((whole - total).exp() * v)))).flatten(2, 3)

def kda(q:Any, k:Any, v:Any, log_gate:Any, beta:Any) -> Any:
  q, k, v, log_gate, beta = _chunks(q, k, v, log_gate, beta)
  decay = log_gate.cumsum(3).exp()
  q, reads, k, whole = q * decay, beta * k * decay, k / decay, decay[:, :, :, -1, :, None]
  solved = torch.linalg.solve_triangular(reads @ k.mT, torch.cat([beta * v, reads], -1), upper=False, unitriangular=True)
  parts = *solved.split([v.shape[-1], k.shape[-1]], -1), (q @ k.mT).tril(), q, k, whole
  S, ys = q.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]), []
  for own, recall, attention, query, key, kept in zip(*[x.unbind(2) for x in parts]):
    written = own - recall @ S
    ys.append(query @ S + attention @ written)
    S = kept * (S + key.mT @ written)
  return torch.cat(ys, 2)

def rwkv7(*xs:Any) -> Any:
  q, k, v, log_gate, a, b = _chunks(*xs)
  decay = (total := log_gate.cumsum(3)).exp()
  q, a, k, b, whole = q * decay, a * (total - log_gate).exp(), k / decay, b / decay, decay[:, :, :, -1, :, None]
  solved = torch.linalg.solve_triangular(-a @ b.mT, torch.cat([(a @ k.mT).tril(-1) @ v, a], -1), upper=False, unitriangular=True)
  parts = *solved.split([v.shape[-1], k.shape[-1]], -1), (q @ b.mT).tril(), q, b, k.mT @ v, whole
  S, ys = q.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]), []
  for own, recall, attention, query, key, written, kept in zip(*[x.unbind(2) for x in parts]):
    recalled = own + recall @ S
    ys.append(query @ S + attention @ recalled)
    S = kept * (S + written + key.mT @ recalled)
  return torch.cat(ys, 2) + ((q @ k.mT).tril() @ v).flatten(2, 3)
