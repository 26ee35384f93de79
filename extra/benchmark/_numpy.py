"""Plain loops in float64, which check the rows of a GPU on a machine that may have no other library."""
from typing import Any, Callable
import numpy as np
from extra.benchmark._cases import Case

Array = np.ndarray

def _loop(step:Callable[..., tuple[Any, Array]], state:Any, xs:list[Array], axis:int) -> Array:
  ys = []
  for x in zip(*[np.moveaxis(x, axis, 0) for x in xs]):
    state, y = step(state, *x)
    ys.append(y)
  return np.stack(ys, axis)

def _sigmoid(x:Array) -> Array: return 1 / (1 + np.exp(-x))
def _read(key:Array, S:Array) -> Array: return (key[..., None, :] @ S)[..., 0, :]
def _outer(key:Array, value:Array) -> Array: return key[..., None] * value[..., None, :]

def _mamba(u:Array, dt:Array, A:Array, B:Array, C:Array) -> Array:
  def step(h:Array, u:Array, dt:Array, B:Array, C:Array) -> tuple[Array, Array]:
    h = np.exp(dt[..., None] * A) * h + _outer(dt * u, B)
    return h, (h @ C[..., None])[..., 0]
  return _loop(step, 0, [u, dt, B, C], 1)

def _attention(S:Array, q:Array, k:Array, v:Array, log_gate:Array, beta:Array|None=None) -> tuple[Array, Array]:
  """With `beta`, it is the delta rule."""
  S = np.exp(log_gate)[..., None] * (S + np.zeros(k.shape + v.shape[-1:]))
  S += _outer(k, v if beta is None else beta * (v - _read(k, S)))
  return S, _read(q, S)

def _lstm(x:Array, input_weight:Array, weight:Array, input_bias:Array, bias:Array) -> Array:
  def step(state:tuple[Array, Array], x:Array) -> tuple[Any, Array]:
    write, forget, new, read = np.split(x + state[0] @ weight.T + bias, 4, -1)
    cell = _sigmoid(forget) * state[1] + _sigmoid(write) * np.tanh(new)
    return (h := _sigmoid(read) * np.tanh(cell), cell), h
  return _loop(step, (np.zeros_like(x[:, 0]),) * 2, [x @ input_weight.T + input_bias], 1)

def _hmm(start:Array, transition:Array, emission:Array) -> Array:
  def normalized(p:Array) -> Array: return p / p.sum(-1, keepdims=True)
  moves, seen = np.exp(transition), np.exp(emission)
  filtered = _loop(lambda p, e: ((p := normalized(p * e)) @ moves, p), np.exp(start), [seen], 1)
  later = _loop(lambda p, e: (normalized(p * e) @ moves.T, p), np.ones_like(seen[:, 0]), [seen[:, ::-1]], 1)[:, ::-1]
  return normalized(filtered * later)

def reference(case:Case, arrays:list[Array]) -> Array:
  """The first result."""
  programs: dict[str, Callable[..., Array]] = {
    "cumsum": lambda x: x.cumsum(case.axis),
    "logcumsumexp": lambda x: np.log(np.exp(x).cumsum(case.axis)),
    "affine": lambda a, b: _loop(lambda h, a, b: (h := a * h + b, h), 0, [a, b], case.axis),
    "mamba": _mamba,
    "gla": lambda *xs: _loop(_attention, 0, [*xs], 2),
    "delta": lambda *xs: _loop(_attention, 0, [*xs], 2),
    "lstm": _lstm,
    "hmm": _hmm,
    "argsort": lambda x: x.argsort(kind="stable"),
    "scatter_reduce": lambda x, index, src: x + np.bincount(index, src, len(x)),
  }
  return programs[case.kind](*[a.astype(np.float64) if a.dtype.kind == "f" else a for a in arrays])
