"""Mamba-130M in torch, with its fused norm, convolution, loss and optimizer, and a plain loop for the scan."""
from typing import Any, Callable
import torch
import torch.nn.functional as F
from extra.benchmark import _model
from extra.benchmark._model import DIM, EPS, KERNEL, STATE, WIDTH

def _mixer(x:Any, weights:list, conv:Any, h:Any) -> tuple[Any, Any, Any]:
  in_proj, taps, conv_bias, x_proj, dt_proj, dt_bias, A_log, D, out_proj = weights
  u, gate = F.linear(x, in_proj).chunk(2, -1)
  window = torch.cat([conv, u], 1)
  u = F.silu((window * taps[:, 0].T).sum(1, True) + conv_bias if x.shape[1] == 1 else F.conv1d(window.mT, taps, conv_bias, groups=len(taps)).mT)
  dt, B, C = F.linear(u, x_proj).split([dt_proj.shape[1], STATE, STATE], -1)
  dt, A, ys = F.softplus(F.linear(dt, dt_proj, dt_bias)), -A_log.exp(), []
  for dt_t, written, B_t, C_t in zip(*[part.unbind(1) for part in (dt[..., None], (dt * u)[..., None], B[:, :, None], C[..., None])]):
    h = torch.addcmul(written * B_t, (dt_t * A).exp(), h)
    ys.append((h @ C_t)[..., 0])
  return F.linear((torch.stack(ys, 1) + u * D) * F.silu(gate), out_proj), window[:, 1 - KERNEL:], h

def block(x:Any, *weights:Any) -> Any: return _mixer(x, list(weights), x.new_zeros(len(x), KERNEL - 1, 2 * x.shape[2]), x.new_zeros(1))[0]

def _run(tokens:Any, weights:list, states:list) -> list:
  x, last = F.embedding(tokens, weights[0]), list[Any]()
  for i, (norm, *mixer) in enumerate(_model.by_layer(weights)):
    y, *state = _mixer(F.rms_norm(x, [DIM], norm, EPS), mixer, *states[i] if states else (x.new_zeros(1, KERNEL - 1, WIDTH), x.new_zeros(1)))
    x, last = x + y, last + state
  return [F.linear(F.rms_norm(x, [DIM], weights[1], EPS), weights[0]), *last]

def program(kind:str, layers:int, tokens:Any, *xs:Any) -> Callable[[], list]:
  weights, states = _model.split(layers, list(xs))
  if kind != _model.TRAINING: return lambda: _run(tokens, weights, states)
  optimizer = torch.optim.AdamW([w.requires_grad_() for w in weights], _model.RATE, fused=True)
  def step() -> list:
    optimizer.zero_grad()
    (loss := F.cross_entropy(_run(tokens[:, :-1], weights, states)[0][0], tokens[0, 1:])).backward()
    optimizer.step()
    return [loss, weights[2].grad]
  return step
