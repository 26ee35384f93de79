"""Mamba-130M in JAX, with lax.scan."""
import functools
from typing import Any, Callable
import jax
import jax.numpy as jnp
from extra.benchmark import _model
from extra.benchmark._model import EPS, KERNEL, STATE, WIDTH

def _norm(x:Any, weight:Any) -> Any: return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPS) * weight

def _mixer(x:Any, weights:list, conv:Any, h:Any) -> tuple[Any, Any, Any]:
  def step(h:Any, now:Any) -> Any:
    u, dt, B, C = now
    return (h := jnp.exp(dt[:, None] * A) * h + (dt * u)[:, None] * B), (h * C).sum(-1)
  in_proj, taps, conv_bias, x_proj, dt_proj, dt_bias, A_log, D, out_proj = weights
  u, gate = jnp.split(x @ in_proj.T, 2, -1)
  window, A = jnp.concatenate([conv[0], u]), -jnp.exp(A_log)
  u = jax.nn.silu(sum(window[i:i + len(x)] * taps[:, 0, i] for i in range(KERNEL)) + conv_bias)
  dt, B, C = jnp.split(u @ x_proj.T, [dt_proj.shape[1], dt_proj.shape[1] + STATE], -1)
  h, y = jax.lax.scan(step, h[0], (u, jax.nn.softplus(dt @ dt_proj.T + dt_bias), B, C))
  return ((y + u * D) * jax.nn.silu(gate)) @ out_proj.T, window[None, 1 - KERNEL:], h[None]

def _run(tokens:Any, weights:list, states:list) -> list:
  x, last = weights[0][tokens[0]], list[Any]()
  for i, (norm, *mixer) in enumerate(_model.by_layer(weights)):
    y, *state = _mixer(_norm(x, norm), mixer, *states[i] if states else (jnp.zeros((1, KERNEL - 1, WIDTH)), jnp.zeros((1, WIDTH, STATE))))
    x, last = x + y, last + state
  return [(_norm(x, weights[1]) @ weights[0].T)[None], *last]

def _loss(weights:list, tokens:Any) -> Any:
  return -jnp.take_along_axis(jax.nn.log_softmax(_run(tokens[:, :-1], weights, [])[0]), tokens[:, 1:, None], -1).mean()

@functools.partial(jax.jit, donate_argnums=0)
def _adamw(state:tuple, tokens:Any) -> tuple[tuple, list]:
  weights, means, squares, count = state
  loss, grads = jax.value_and_grad(_loss)(weights, tokens)
  means, squares = [.9 * m + .1 * g for m, g in zip(means, grads)], [.999 * s + .001 * g * g for s, g in zip(squares, grads)]
  steps = [m / (1 - .9**count) / (jnp.sqrt(s / (1 - .999**count)) + 1e-8) for m, s in zip(means, squares)]
  return ([w - _model.RATE * (step + .01 * w) for w, step in zip(weights, steps)], means, squares, count + 1), [loss, grads[2]]

def program(kind:str, layers:int, tokens:Any, *xs:Any) -> Callable[[], list]:
  weights, states = _model.split(layers, list(xs))
  if kind != _model.TRAINING: return functools.partial(jax.jit(_run), tokens, weights, states)
  state = (weights, *[[jnp.zeros_like(w) for w in weights] for _ in range(2)], jnp.ones(()))
  def step() -> list:
    nonlocal state
    state, results = _adamw(state, tokens)
    return results
  return step
