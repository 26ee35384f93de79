"""Steps that run on tinygrad and on torch, and Tensor.scan as a plain loop in float64."""
import pytest
import torch
from tinygrad import Device, Tensor
from test.scan_helpers import compare, kernels, leaves, tree_map

on_cpu = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="counts the kernels or the ops of a CPU")

def python_loop(xs, fn, initial, axis=0, reverse=False, redraw=None):
  def as_tensor(v): return torch.tensor(v, dtype=torch.float64 if isinstance(v, float) else None) if not torch.is_tensor(v) else v
  carry, ys = tree_map(as_tensor, initial), []
  for i in range(leaves(xs)[0].shape[axis])[::-1 if reverse else 1]:
    carry, y = fn(carry, tree_map(lambda x: x.select(axis, i), xs))
    ys.append(y)
  return carry, None if ys[0] is None else tree_map(lambda *steps: torch.stack(steps[::-1] if reverse else steps, axis), *ys)

def python_while(carry, cond, body, *, max_steps):
  steps = torch.zeros(cond(carry).shape, dtype=torch.int32)
  while (runs := cond(carry) & (steps < max_steps)).any():
    carry = tree_map(lambda new, old: torch.where(runs.reshape(runs.shape + (1,) * (old.ndim - runs.ndim)), new, old), body(carry), carry)
    steps = steps + runs
  return carry, steps

def compare_scan(program, *arrays, **kwargs):
  """As `compare`, for program(scan, *inputs) with the sequential scan."""
  def on(scan): return lambda _, *xs: [y for y in leaves(program(scan, *xs)) if y is not None]
  compare(on(Tensor.scan), *arrays, reference=on(python_loop), **kwargs)

def loop_kernels(*outs): return [c for c in kernels(*outs) if c.src[0].arg.name.startswith("scan_steps")]

def rnn(scan, x, h, w, axis=0, reverse=False): return scan(x, lambda h, x: ((h := (h @ w + x).tanh()), h), h, axis, reverse)

def gru(scan, x, h, w, u, axis=0):
  def step(h, x):
    (xr, xz, xn), (hr, hz, hn) = (x @ w).chunk(3, -1), (h @ u).chunk(3, -1)
    z = (xz + hz).sigmoid()
    return (h := (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh() + z * h), h
  return scan(x, step, h, axis)

def forward_algorithm(scan, emission, start, transition, axis=0):
  return scan(emission, lambda a, e: ((a := (a.unsqueeze(-1) + transition).logsumexp(-2) + e), a), start, axis)

def delta_rule(scan, q, k, v, S):
  def step(S, x):
    q, k, v = x
    S = S + k.unsqueeze(-1) * (v - (k.unsqueeze(-1) * S).sum(-2)).unsqueeze(-2)
    return S, (q.unsqueeze(-1) * S).sum(-2)
  return scan((q, k, v), step, S, 1)
