"""The dynamic programs and simulations in JAX. Each takes one sequence, and is mapped over the batch."""
from typing import Any, Callable
import jax
import jax.numpy as jnp
from extra.benchmark._cases import BEAMS, ELO_RATE, ESCAPE_STEPS, Case

NEVER = -1e30  # in place of -inf, whose gradient would be NaN

def _later(x:Any, places:int, fill:float) -> Any: return jnp.pad(x, (places, 0), constant_values=fill)[:len(x)]

def _ctc(logits:Any, targets:Any) -> Any:
  labels = jnp.zeros(2 * len(targets) + 1, int).at[1::2].set(targets)
  may_skip = (labels != 0) & (labels != _later(labels, 2, 0))
  def step(a:Any, emission:Any) -> Any:
    return jax.nn.logsumexp(jnp.stack([a, _later(a, 1, NEVER), jnp.where(may_skip, _later(a, 2, NEVER), NEVER)]), 0) + emission, None
  return -jax.nn.logsumexp(jax.lax.scan(step, jnp.full(len(labels), NEVER).at[0].set(0), jax.nn.log_softmax(logits)[:, labels])[0][-2:])

def _rnnt(log_probs:Any, targets:Any) -> Any:
  emitted = jnp.pad(log_probs[:, jnp.arange(len(targets)), targets], ((0, 0), (1, 0))).cumsum(1)
  def frame(above:Any, x:Any) -> Any: return jax.lax.cumlogsumexp(above - x[0]) + x[0] + x[1], None
  return -jax.lax.scan(frame, jnp.full(len(targets) + 1, NEVER).at[0].set(0), (emitted, log_probs[..., 0]))[0][-1]

def _dtw(cost:Any) -> Any:
  def cell(left:Any, x:Any) -> Any: return (total := jnp.minimum(left, x[0]) + x[1]), total
  def row(above:Any, own:Any) -> Any: return jax.lax.scan(cell, jnp.inf, (jnp.minimum(above, _later(above, 1, jnp.inf)), own))[1], None
  return jax.lax.scan(row, cost[0].cumsum(), cost[1:])[0][-1]

def _edit_distance(a:Any, b:Any) -> Any:
  def row(above:Any, symbol:Any) -> Any:
    options = jnp.minimum(above + 1, jnp.concatenate([above[:1] + 1, above[:-1] - (symbol == b)]))
    return jax.lax.scan(lambda left, x: (jnp.minimum(left, x),) * 2, options[0], options)[1], None
  return jax.lax.scan(row, jnp.zeros(len(b) + 1, int), a)[0][-1] + len(b)

# ***** the same by diagonals, whose cells do not wait for each other *****

def _diagonals(x:Any, fill:float) -> Any:
  """Row d holds x[d - j, j]."""
  n, m = x.shape
  return jnp.pad(x.T, ((0, 0), (0, m)), constant_values=fill).ravel()[:m * (n + m - 1)].reshape(m, -1).T

def _rnnt_by_diagonals(log_probs:Any, targets:Any) -> Any:
  emits = jnp.pad(log_probs[:, jnp.arange(len(targets)), targets], ((0, 0), (0, 1)))
  def step(a:Any, x:Any) -> Any: return jnp.logaddexp(a + x[1], _later(a + x[0], 1, NEVER)), None
  start = jnp.full(len(targets) + 1, NEVER).at[0].set(0)
  return -jax.lax.scan(step, start, (_diagonals(emits, NEVER), _diagonals(log_probs[..., 0], NEVER)))[0][-1]

def _dtw_by_diagonals(cost:Any) -> Any:
  def step(carry:Any, own:Any) -> Any:
    above = _later(carry[0], 1, jnp.inf)
    return (jnp.minimum(jnp.minimum(carry[0], above), carry[1]) + own, above), None
  barred = jnp.full(len(cost), jnp.inf)
  return jax.lax.scan(step, (barred, barred.at[0].set(0)), _diagonals(cost.T, jnp.inf))[0][0][-1]

def _edit_distance_by_diagonals(a:Any, b:Any) -> Any:
  n, far = len(a), 2**30
  a, backwards = jnp.pad(a, (1, 0)), jnp.pad(b[::-1], (n + 1, n + 1))
  def step(carry:Any, d:Any) -> Any:
    above, facing = _later(carry[0], 1, far), jax.lax.dynamic_slice(backwards, (n + 1 + len(b) - d,), (n + 1,))
    return (jnp.minimum(jnp.minimum(carry[0], above) + 1, carry[1] + (a != facing)), above), None
  return jax.lax.scan(step, (jnp.full(n + 1, far).at[0].set(0), jnp.full(n + 1, far)), jnp.arange(1, n + len(b) + 1))[0][0][-1]

BY_DIAGONALS = {"rnnt": jax.vmap(_rnnt_by_diagonals), "dtw": jax.vmap(_dtw_by_diagonals), "edit distance": jax.vmap(_edit_distance_by_diagonals)}

# ***** edit distance with a bit for each cell, as in our recipe *****

def _next_word(across:Any, x:Any) -> Any:
  rises, falls, seeds = x[0], x[1], x[2] | across[1]
  level = (((seeds & rises) + rises) ^ rises) | seeds | falls
  own = falls | ~(level | rises), rises & level
  above = own[0] << 1 | across[0], own[1] << 1 | across[1]
  return (own[0] >> 31, own[1] >> 31), (above[1] | ~(level | above[0]), above[0] & level)

def _edit_distance_by_bits(a:Any, b:Any) -> Any:
  def by_word(x:Any) -> Any: return jnp.pad(x, (0, -len(a) % 32)).reshape(-1, 32).T
  def packed(bits:Any) -> Any: return (bits.astype(jnp.uint32) << jnp.arange(32, dtype=jnp.uint32)[:, None]).sum(0)
  symbols, used = by_word(a), packed(by_word(jnp.ones(len(a), bool)))
  def column(steps:Any, symbol:Any) -> Any:
    return jax.lax.scan(_next_word, (jnp.uint32(1), jnp.uint32(0)), (*steps, packed(symbols == symbol)))[1], None
  rises, falls = (jnp.bitwise_count(x & used).astype(int).sum() for x in jax.lax.scan(column, (used, used * 0), b)[0])
  return len(b) + rises - falls

BY_BITS = {"edit distance": jax.vmap(_edit_distance_by_bits)}

# ***** searches and simulations *****

def _beam_search(table:Any, start:Any, steps:int) -> Any:
  def step(carry:Any, _:None) -> Any:
    scores, picks = jax.lax.top_k((carry[0][:, None] + table[carry[1]]).ravel(), BEAMS)
    return (scores, picks % len(table)), (picks // len(table), picks % len(table))
  (scores, _), choices = jax.lax.scan(step, (jnp.full(BEAMS, -jnp.inf).at[0].set(0), jnp.full(BEAMS, start)), length=steps)
  return jax.lax.scan(lambda beam, x: (x[0][beam], x[1][beam]), jnp.arange(BEAMS), choices, reverse=True)[1].T, scores

def _particle_filter(particles:Any, observations:Any) -> Any:
  def step(cloud:Any, x:Any) -> Any:
    weights, (comb, noise) = jax.nn.softmax(-(cloud - x[0]) ** 2 / 2), jax.random.split(x[1])
    teeth = jnp.ceil(weights.cumsum() * len(cloud) - jax.random.uniform(comb)).astype(int)
    parents = jnp.zeros(len(cloud), int).at[teeth].add(1, mode="drop").cumsum()
    return cloud[parents] + jax.random.normal(noise, cloud.shape), weights @ cloud
  return jax.lax.scan(step, particles, (observations, jax.random.split(jax.random.key(0), len(observations))))[1]

def _elo(players:Any, scores:Any, ratings:Any) -> Any:
  def game(ratings:Any, x:Any) -> Any:
    pair = ratings[x[0]]
    change = ELO_RATE * (x[1] - jax.nn.sigmoid(pair[0] - pair[1]))
    return ratings.at[x[0]].add(change * jnp.array([1, -1])), None
  return jax.lax.scan(game, ratings, (players, scores))[0]

def _escape(rate:Any) -> Any:
  _, steps = jax.lax.while_loop(lambda c: (c[0] < 10) & (c[1] < ESCAPE_STEPS), lambda c: (c[0] + rate * (1 + c[0] * c[0]), c[1] + 1), (0., 0))
  return steps.astype(float)

def programs(case:Case) -> dict[str, Callable[..., Any]]:
  return {"ctc": jax.vmap(_ctc), "rnnt": jax.vmap(_rnnt), "dtw": jax.vmap(_dtw), "edit distance": jax.vmap(_edit_distance), "elo": _elo,
          "beam search": jax.vmap(lambda table, start: _beam_search(table, start, case.shape[1]), (None, 0)),
          "particle filter": jax.vmap(_particle_filter), "while_loop": jax.vmap(_escape)}
