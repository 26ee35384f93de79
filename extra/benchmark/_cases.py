"""What is measured, and its input data."""
from typing import Any, Callable, NamedTuple
import numpy as np
from extra.benchmark import _model

CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp")
GAMMA, LAMBDA = .99, .95
TOP_K, TOP_P = 50, .9
BEAMS, ELO_RATE = 8, .1
ESCAPE_STEPS = 1000  # Euler steps of x' = 1 + x*x, until x reaches 10. each lane has its own step size
NARROW = ("bfloat16", "half")
LENGTH, LONGEST = 500, 1000  # the contender "Variable" binds a length of at most LONGEST to every axis of LENGTH
# a particle filter and multinomial draw their own numbers, and a step count can be off by one
TOLERANCES = {"particle filter": 5e-2, "multinomial": 5e-2, "while_loop": 2e-3}

class Case(NamedTuple):
  kind: str
  shape: tuple[int, ...]
  axis: int = 0
  reverse: bool = False
  grad: bool = False  # also the gradient of every float input, given the gradient of the first result
  bins: int = 0       # the length of the axis that an index points into
  coarse: bool = False  # the inputs have the 8 bits of a bfloat16

  def __str__(self) -> str:
    return f"{self.kind} {self.shape if len(self.shape) > 1 else self.shape[0]}" + (f" axis {self.axis}" if self.axis else "") + \
      (f", {self.bins} bins" if self.bins else "") + (" reverse" if self.reverse else "") + (" +grad" if self.grad else "")

def inputs(case:Case) -> list[np.ndarray]:
  """The same arrays in every process. With `grad`, the last one is the gradient of the first result."""
  if case.coarse: return [(a.view(np.uint32) >> 16 << 16).view(np.float32) for a in inputs(case._replace(coarse=False))]
  if case.kind in _model.KINDS: return _model.arrays(case.kind, *case.shape)
  rng, shape = np.random.default_rng(0), case.shape
  def uniform(size:tuple[int, ...]=shape, low:float=0, high:float=1) -> np.ndarray: return low + (high - low) * rng.random(size, np.float32)
  def distribution(*size:int) -> np.ndarray: return np.log((p := uniform(size, .1)) / p.sum(-1, keepdims=True))
  match case.kind:
    case "x @ w" | "x @ w.T" | "x.T @ w" | "x.T @ w.T":  # the shape is (rows, depth, columns)
      arrays = [uniform(shape[i:i+2][::-1 if name.endswith(".T") else 1], -1) for i, name in enumerate(case.kind.split(" @ "))]
    case "cumprod": arrays = [np.exp(uniform(low=-.01, high=.01))]
    case "cummax" | "cummin": arrays = [rng.permutation(np.prod(shape)).astype(np.float32).reshape(shape)]  # no ties, which torch breaks differently
    case "cumsum" | "logcumsumexp" | "pairwise": arrays = [uniform()]
    case "affine" | "multiply-add": arrays = [uniform(low=.9), uniform()]
    case "matmul": arrays = [np.linalg.qr(uniform(low=-1))[0]]
    case "masked_select" | "masked_select size": arrays = [uniform(), uniform() < .5]
    case "nonzero" | "nonzero size": arrays = [uniform() < .5]
    case "mamba": arrays = [uniform(shape[:3], -1), uniform(shape[:3], .001, .1), uniform(shape[2:], -16, -1),
                            *[uniform((*shape[:2], shape[3]), -1) for _ in "BC"]]
    case "gla": arrays = [*[uniform(low=-1) for _ in "qkv"], uniform(low=-.1, high=0)]
    case "mamba2": arrays = [*[uniform(low=-1) for _ in "qkv"], uniform((*shape[:3], 1), -.1, 0)]
    case "grouped mamba2":  # the shape is (batch, heads, length, keys, values), and all heads share q and k
      arrays = [*[uniform((shape[0], 1, *shape[2:4]), -1) for _ in "qk"], uniform((*shape[:3], shape[4]), -1), uniform((*shape[:3], 1), -.1, 0)]
      return arrays + [uniform(arrays[2].shape)] * case.grad
    case "mlstm": arrays = [*[uniform(low=-1) for _ in "qkv"], uniform((*shape[:3], 1), -2, 2), uniform((*shape[:3], 1), -.1, 0)]
    case "MambaBlock":  # the shape is (batch, length, dim)
      return [uniform(low=-1), *[_model.drawn(rng, *item) for item in _model.mixer_shapes(shape[2]).items()], *[uniform()] * case.grad]
    case "mingru": arrays = [uniform(low=-4, high=4), uniform(low=-1)]
    case "lru": arrays = [uniform(low=-1), uniform(low=-1), uniform(shape[2:], .5, .7), uniform(shape[2:], .5, .7)]
    case "gae": arrays = [uniform(), uniform((shape[0] + 1, *shape[1:])), uniform() < .01]
    case "segment_sum": arrays = [uniform(), np.sort(rng.integers(0, case.bins, shape, np.int32))]
    case "scatter_reduce": arrays = [uniform((case.bins,)), rng.integers(0, case.bins, shape, np.int32), uniform()]
    # no duplicates, for which the peers promise no order
    case "scatter": arrays = [uniform((case.bins,)), rng.permutation(case.bins)[:shape[0]].astype(np.int32), uniform()]
    case "gather": arrays = [uniform((case.bins,)), rng.integers(0, case.bins, shape, np.int32)]
    case "embedding gradient": arrays = [uniform((case.bins, shape[1])), rng.integers(0, case.bins, shape[0], np.int32), uniform()]
    case "Zipf embedding gradient":  # a token's frequency falls as 1/rank
      arrays = [uniform((case.bins, shape[1])), (case.bins ** rng.random(shape[0]) - 1).astype(np.int32), uniform()]
    case "argsort" | "topk": arrays = [rng.standard_normal(shape, np.float32)]
    case "top_p": arrays = [3 * rng.standard_normal(shape, np.float32), np.full(1, .5, np.float32)]
    case "hmm" | "crf":
      arrays = [distribution(n := shape[-1]), distribution(n, n), distribution(*shape) + np.float32(np.log(n))]
      if case.kind == "crf": arrays.append(rng.integers(0, n, shape[:-1], np.int32))
    case "gru" | "lstm":
      rows, bound = (3 if case.kind == "gru" else 4) * shape[2], shape[2] ** -.5
      arrays = [uniform(low=-1), *[uniform((rows, *more), -bound, bound) for more in (shape[2:], shape[2:], (), ())]]
    case "delta" | "kda" | "rwkv7":
      q, k, v = (uniform(low=-1) for _ in "qkv")
      k, log_gate = k / np.linalg.norm(k, axis=-1, keepdims=True), uniform((*shape[:3], 1) if case.kind == "delta" else shape, -.1, 0)
      arrays = [q, k, v, log_gate, *([-k, k * uniform()] if case.kind == "rwkv7" else [uniform((*shape[:3], 1))])]
    case "kalman":
      motion, noise = np.kron([[1, .1], [0, 1]], np.eye(2)), np.kron([[1e-3 / 3, 5e-3], [5e-3, .1]], np.eye(2))
      arrays = [uniform((*shape[:-1], 2), -1).cumsum(-2), motion, noise, np.eye(2, 4), np.eye(2) / 4, np.zeros(4), np.eye(4)]
      arrays = [a.astype(np.float32) for a in arrays]
    case "ctc": arrays = [uniform((*shape[:2], 32)), rng.integers(1, 32, (shape[0], shape[2]), np.int32)]
    case "rnnt": arrays = [distribution(*shape, 4), rng.integers(1, 4, (shape[0], shape[2] - 1), np.int32)]
    case "dtw": arrays = [uniform()]
    case "edit distance": arrays = [rng.integers(0, 4, (shape[0], n), np.int32) for n in shape[1:]]
    case "beam search": arrays = [rng.standard_normal((shape[2],) * 2, np.float32), rng.integers(0, shape[2], shape[0], np.int32)]
    case "particle filter": arrays = [rng.standard_normal((shape[0], shape[2]), np.float32), uniform(shape[:2], -.5).cumsum(1)]
    case "elo": arrays = [(rng.integers(0, shape[0], (shape[0], 1)) + [0, 1] * rng.integers(1, shape[0], (shape[0], 1))).astype(np.int32) % shape[0],
                          uniform().round(), uniform(low=-1)]
    case "while_loop": arrays = [np.minimum(.05 * rng.exponential(size=shape), 1).astype(np.float32)]
    case "searchsorted": arrays = [np.sort(uniform((case.bins,))), uniform()]
    case "multinomial": arrays = [uniform((case.bins,)) * np.linspace(0, 1, case.bins, dtype=np.float32)]
    case _: raise ValueError(f"unknown kind {case.kind!r}")
  return arrays + [uniform(shape[:1] if case.kind in ("crf", "ctc", "rnnt") else arrays[0].shape)] * case.grad

MATMULS: dict[str, Callable[..., Any]] = {
  "x @ w": lambda x, w: x @ w, "x @ w.T": lambda x, w: x @ w.T, "x.T @ w": lambda x, w: x.T @ w, "x.T @ w.T": lambda x, w: x.T @ w.T}

def affine(left:tuple, right:tuple) -> tuple: return left[0] * right[0], right[0] * left[1] + right[1]
