"""Each case with jax.lax.associative_scan, with jax.lax.scan, and with JAX's own op where it has one. All are jitted."""
from typing import Any, Callable
import jax
import jax.numpy as jnp
import numpy as np
from extra.benchmark import _jax_loops, _jax_model, _model
from extra.benchmark._cases import GAMMA, LAMBDA, MATMULS, TOP_K, TOP_P, Case, affine

def warm_up() -> None: jax.jit(lambda x: x + 1)(jnp.ones(3)).block_until_ready()
def on_gpu() -> bool: return jax.default_backend() != "cpu"
def free() -> None: jax.clear_caches()
def to_numpy(t:Any) -> np.ndarray: return np.asarray(t)

def _sequential(fn:Callable[..., Any], xs:Any, reverse:bool=False, axis:int=0, *, identity:Any, keep:Callable[[Any], Any]=lambda y: y) -> Any:
  """lax.scan with the arguments of associative_scan. It stores only what `keep` picks from the state."""
  xs = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), xs)
  start = jax.tree.map(lambda i, x: jnp.broadcast_to(jnp.asarray(i, x.dtype), x.shape[1:]), identity, xs)
  ys = jax.lax.scan(lambda state, x: (state := fn(state, x), keep(state)), start, xs, reverse=reverse)[1]
  return jax.tree.map(lambda y: jnp.moveaxis(y, 0, axis), ys)

def _parallel(fn:Callable[..., Any], xs:Any, reverse:bool=False, axis:int=0, *, identity:Any, keep:Callable[[Any], Any]=lambda y: y) -> Any:
  return keep(jax.lax.associative_scan(fn, xs, reverse, axis))

def _first_max(left:Any, right:Any) -> Any: return tuple(jnp.where(left[0] < right[0], r, l) for l, r in zip(left, right))

def _fused_mamba(u:Any, dt:Any, A:Any, B:Any, C:Any) -> Any:
  def step(h:Any, x:Any) -> Any:
    h = jnp.exp(x[1][..., None] * A) * h + (x[1] * x[0])[..., None] * x[2][:, None]
    return h, (h * x[3][:, None]).sum(-1)
  return jax.lax.scan(step, jnp.zeros((len(u), *A.shape)), [x.swapaxes(0, 1) for x in (u, dt, B, C)])[1].swapaxes(0, 1)

def _fused_attention(q:Any, k:Any, v:Any, log_gate:Any) -> Any:
  def step(S:Any, x:Any) -> Any:
    S = jnp.exp(x[3])[..., None] * S + x[1][..., None] * x[2][..., None, :]
    return S, (x[0][..., None] * S).sum(-2)
  steps = [jnp.moveaxis(x, 2, 0) for x in (q, k, v, log_gate)]
  return jnp.moveaxis(jax.lax.scan(step, jnp.zeros((*v.shape[:2], k.shape[3], v.shape[3])), steps)[1], 0, 2)

def _vector_hmm(start:Any, transition:Any, emission:Any) -> Any:
  def forward(before:Any, e:Any) -> Any: return jax.nn.logsumexp((before + e)[:, None] + transition, 0), before + e
  def backward(beta:Any, e:Any) -> Any: return jax.nn.logsumexp(transition + e + beta, 1), beta
  return jax.nn.softmax(jax.lax.scan(forward, start, emission)[1] + jax.lax.scan(backward, start * 0, emission, reverse=True)[1])

def _classic_kalman(y:Any, F:Any, Q:Any, H:Any, R:Any, mean:Any, cov:Any) -> Any:
  def step(prior:Any, seen:Any) -> Any:
    gain = jnp.linalg.solve(H @ prior[1] @ H.T + R, H @ prior[1]).T
    mean, cov = prior[0] + gain @ (seen - H @ prior[0]), prior[1] - gain @ H @ prior[1]
    return (F @ mean, F @ ((cov + cov.T) / 2) @ F.T + Q), (mean, cov)
  return jax.lax.scan(step, (mean, cov), y)[1]

def _crf(start:Any, transition:Any, emission:Any, tags:Any) -> Any:
  def step(alpha:Any, e:Any) -> Any: return jax.nn.logsumexp(alpha[:, None] + transition, 0) + e, None
  tagged = start[tags[0]] + transition[tags[:-1], tags[1:]].sum() + jnp.take_along_axis(emission, tags[:, None], 1).sum()
  return jax.nn.logsumexp(jax.lax.scan(step, start + emission[0], emission[1:])[0]) - tagged

def _gru(x:Any, weight_ih:Any, weight_hh:Any, bias_ih:Any, bias_hh:Any) -> Any:
  def step(h:Any, seen:Any) -> Any:
    seen, recalled = jnp.split(seen, 3, -1), jnp.split(h @ weight_hh.T + bias_hh, 3, -1)
    new = jnp.tanh(seen[2] + jax.nn.sigmoid(seen[0] + recalled[0]) * recalled[2])
    return (h := new + jax.nn.sigmoid(seen[1] + recalled[1]) * (h - new)), h
  return jax.lax.scan(step, jnp.zeros((len(x), weight_hh.shape[1])), x.swapaxes(0, 1) @ weight_ih.T + bias_ih)[1].swapaxes(0, 1)

def _lstm(x:Any, weight_ih:Any, weight_hh:Any, bias_ih:Any, bias_hh:Any) -> Any:
  def step(state:Any, seen:Any) -> Any:
    write, keep, new, show = jnp.split(seen + state[0] @ weight_hh.T, 4, -1)
    cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
    return (h := jax.nn.sigmoid(show) * jnp.tanh(cell), cell), h
  zero = jnp.zeros((len(x), weight_hh.shape[1]))
  return jax.lax.scan(step, (zero, zero), x.swapaxes(0, 1) @ weight_ih.T + bias_ih + bias_hh)[1].swapaxes(0, 1)

def _delta_rule(q:Any, k:Any, v:Any, log_gate:Any, beta:Any) -> Any:
  def step(S:Any, x:Any) -> Any:
    q, k, v, gate, beta = x
    S = gate[..., None] * S + k[..., None] * (beta * (v - ((gate * k)[..., None] * S).sum(-2)))[..., None, :]
    return S, (q[..., None] * S).sum(-2)
  steps = [jnp.moveaxis(x, 2, 0) for x in (q, k, v, jnp.exp(log_gate), beta)]
  return jnp.moveaxis(jax.lax.scan(step, jnp.zeros((*k.shape[:2], k.shape[3], v.shape[3])), steps)[1], 0, 2)

def _rwkv7(q:Any, k:Any, v:Any, log_gate:Any, a:Any, b:Any) -> Any:
  def step(S:Any, x:Any) -> Any:
    q, k, v, gate, a, b = x
    S = gate[..., None] * S + b[..., None] * (a[..., None] * S).sum(-2, keepdims=True) + k[..., None] * v[..., None, :]
    return S, (q[..., None] * S).sum(-2)
  steps = [jnp.moveaxis(x, 2, 0) for x in (q, k, v, jnp.exp(log_gate), a, b)]
  return jnp.moveaxis(jax.lax.scan(step, jnp.zeros((*k.shape[:2], k.shape[3], v.shape[3])), steps)[1], 0, 2)

def _embedding_gradient(weight:Any, tokens:Any, dy:Any) -> Any: return jnp.zeros_like(weight).at[tokens].add(dy)

def _top_p(logits:Any, uniform:Any) -> Any:
  ranked, tokens = jax.lax.sort_key_val(-logits, jnp.arange(len(logits)))
  mass = jnp.exp(ranked[0] - ranked).cumsum()
  return tokens[jnp.searchsorted(mass, uniform * mass[jnp.searchsorted(mass, TOP_P * mass[-1])], side="right")]

def _programs(case:Case, contender:str) -> dict[str, Callable[..., Any]]:
  axis, reverse = case.axis, case.reverse
  if contender == "lax.scan by diagonals": return _jax_loops.BY_DIAGONALS
  if contender == "lax.scan by bits": return _jax_loops.BY_BITS
  if contender == "jax op": return MATMULS | {
    "cumsum": lambda x: jax.lax.cumsum(x, axis, reverse),
    "logcumsumexp": lambda x: jax.lax.cumlogsumexp(x, axis),
    "segment_sum": lambda x, ids: jax.ops.segment_sum(x, ids, case.bins, indices_are_sorted=True),
    "scatter_reduce": lambda x, index, src: x.at[index].add(src),
    "scatter": lambda x, index, src: x.at[index].set(src, unique_indices=True),
    "gather": lambda x, index: x[index],
    "embedding gradient": _embedding_gradient,
    "Zipf embedding gradient": _embedding_gradient,
    "topk": lambda x: jax.lax.top_k(x, TOP_K)[0],
    "argsort": jnp.argsort,
    "top_p": _top_p,
    "searchsorted": jnp.searchsorted,
    "multinomial": lambda weights: jax.random.choice(jax.random.key(0), case.bins, case.shape, p=weights),
  }
  scan = _sequential if contender == "lax.scan" else _parallel
  def h(a:Any, b:Any, axis:int, reverse:bool=False) -> Any: return scan(affine, (a, b), reverse, axis, identity=(1, 0), keep=lambda y: y[1])
  def lru(*xs:Any) -> Any: return (y := h(jnp.broadcast_to(xs[2] + 1j * xs[3], case.shape), xs[0] + 1j * xs[1], 1)).real, y.imag
  programs: dict[str, Callable[..., Any]] = {
    "cumsum": lambda x: scan(jnp.add, x, reverse, axis, identity=0),
    "cummax": lambda x: scan(_first_max, (x, jax.lax.broadcasted_iota(jnp.int32, x.shape, axis)), False, axis, identity=(-jnp.inf, 0)),
    "logcumsumexp": lambda x: scan(jnp.logaddexp, x, False, axis, identity=-jnp.inf),
    "affine": lambda a, b: h(a, b, axis, reverse),
    "matmul": lambda x: scan(jnp.matmul, x, reverse, axis, identity=jnp.eye(x.shape[-1])),
    "mamba": lambda u, dt, A, B, C: (h(jnp.exp(dt[..., None] * A), (dt * u)[..., None] * B[:, :, None], 1) * C[:, :, None]).sum(-1),
    "mingru": lambda gate, x: h(jax.nn.sigmoid(-gate), jax.nn.sigmoid(gate) * jnp.where(x < 0, jax.nn.sigmoid(x), x + .5), 1),
    "lru": lru,
    "gae": lambda r, v, done: h(~done * GAMMA * LAMBDA, r + ~done * GAMMA * v[1:] - v[:-1], 0, True),
  }
  if contender != "lax.scan": return programs
  def batched(program:Callable[..., Any], *axes:int|None) -> Callable[..., Any]: return jax.vmap(program, axes) if len(case.shape) > 2 else program
  programs |= _jax_loops.programs(case)
  return programs | {"mamba": _fused_mamba, "gla": _fused_attention, "mamba2": _fused_attention, "gru": _gru, "lstm": _lstm,
                     "grouped mamba2": _fused_attention, "delta": _delta_rule, "kda": _delta_rule, "rwkv7": _rwkv7,
                     "hmm": batched(_vector_hmm, None, None, 0), "crf": batched(_crf, None, None, 0, 0),
                     "kalman": batched(_classic_kalman, 0, *[None] * 6)}

def build(case:Case, contender:str, arrays:list[np.ndarray]) -> tuple[Callable[[], list[Any]], float]|None:
  if case.kind in _model.KINDS and contender == "lax.scan":
    compute = _jax_model.program(case.kind, case.shape[0], *map(jnp.asarray, arrays))
    return lambda: jax.block_until_ready(compute()), 1
  if (program := _programs(case, contender).get(case.kind)) is None: return None
  def with_gradient(*xs:Any) -> Any:
    y, pull = jax.vjp(program, *xs[:-1])
    return y, [g for g, x in zip(pull(xs[-1]), xs) if x.dtype.kind == "f"]
  xs, call = jax.block_until_ready([jnp.asarray(a) for a in arrays]), jax.jit(with_gradient if case.grad else program)
  return lambda wait=True: jax.tree.leaves(jax.block_until_ready(call(*xs)) if wait else call(*xs)), 1
