"""Linear attention with gradients, at a length whose states would not fit in the machine's memory."""
import os, resource, sys, time
from typing import NamedTuple
import numpy as np
from tinygrad import Tensor
from extra.recipes.linear_attention import gated_linear_attention

HEADS, SIZE = 8, 64
WINDOW = 600  # steps over which the gates shrink a state by about 1e-13

class Run(NamedTuple):
  shape: tuple[int, ...]
  state_bytes: int
  machine_bytes: int
  peak_bytes: int  # of the whole process, inputs included
  seconds: float   # with allocation and compilation

def _final_state(left:np.ndarray, right:np.ndarray, log_gate:np.ndarray) -> np.ndarray:
  state = np.zeros((SIZE, SIZE))
  for a, b, g in zip(left, right, log_gate): state = np.exp(g)[:, None] * state + np.outer(a, b)
  return state

def attention_beyond_memory() -> Run:
  machine, step_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 4 * HEADS * SIZE * SIZE
  shape, rng = (1, HEADS, 2**(machine // step_bytes).bit_length(), SIZE), np.random.default_rng(0)
  q, k, v, dy, log_gate = (Tensor(rng.random(shape, np.float32) * scale).realize() for scale in (1, 1, 1, 1, -.1))
  begin = time.perf_counter()
  y = gated_linear_attention(q, k, v, log_gate)[0]
  dq, _, dv, _ = gradients = y.gradient(q, k, v, log_gate, gradient=dy)
  Tensor.realize(y, *gradients)
  seconds = time.perf_counter() - begin

  def first(x:Tensor) -> np.ndarray: return x[0, -1, :WINDOW].numpy().astype(np.float64)
  def last(x:Tensor) -> np.ndarray: return x[0, -1, -WINDOW:].numpy().astype(np.float64)
  state = _final_state(last(k), last(v), last(log_gate))
  adjoint = _final_state(first(q)[-2::-1], first(dy)[-2::-1], first(log_gate)[:0:-1])
  for got, want in (last(y)[-1], last(q)[-1] @ state), (last(dq)[-1], state @ last(dy)[-1]), (first(dv)[0], first(k)[0] @ adjoint):
    np.testing.assert_allclose(got, want, rtol=1e-4)
  peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
  return Run(shape, step_bytes * shape[2], machine, peak, seconds)
