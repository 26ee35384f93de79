"""
Sequence models with a matrix state: gated linear attention, of which Mamba-2 and RetNet are cases, the delta rule, RWKV-7 and the mLSTM.

q and k are (batch, heads, length, keys), v is (batch, heads, length, values) and a state is (batch, heads, keys, values). q and k may have
fewer heads, each of which serves a group. `starts` is (batch, length), and the state is zero before each step at which it is true.
"""
import math
from typing import Any, NamedTuple
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType, least_upper_dtype, strong_dtype
from tinygrad.helpers import ceildiv, round_up, to_tuple
from tinygrad.uop.ops import resolve, sint

Pair = tuple[Tensor, Tensor]
_KEYS = "batch, heads, length, keys"
CHUNK = 16  # steps
CHUNKED_FROM = (64 * 64, 128 * 64, 128 * 128)  # cells of a state: for gated linear attention, the delta rule and RWKV-7

def _dtype(*xs:Any) -> DType:
  """The float dtype that the tensors among `xs` promote to."""
  return strong_dtype(least_upper_dtype(dtypes.weakfloat, *[x.dtype for x in xs if isinstance(x, Tensor)]))

def _widen(*xs:Any) -> list[Any]:
  """Casts the tensors among `xs` to one dtype, float32 or wider. In bfloat16 a gate of 0.999 is 1."""
  return [x.cast(least_upper_dtype(_dtype(*xs), dtypes.float32)) if isinstance(x, Tensor) else x for x in xs]

def _check_axes(**inputs:tuple[Any, str]) -> None:
  """Each input comes with the names of its last axes. Axes of one name must broadcast."""
  first: dict[str, tuple[str, sint]] = {}
  for name, (x, axes) in inputs.items():
    if not isinstance(x, Tensor): continue
    for axis, size in zip(axes.split(", ")[::-1], x.shape[::-1]):
      if size == 1: continue
      other, known = first.setdefault(axis, (name, size))
      if resolve(size != known): raise ValueError(f"{name} must be ({axes}), got {x.shape}, but {other} has {axis} = {known}")

def _check(q:Tensor, k:Tensor, v:Tensor, state:Tensor|None=None, **gates:tuple[Tensor, str]) -> None:
  if k.ndim < 4: raise ValueError(f"k must be ({_KEYS}), got {k.shape}")
  if k.ndim > 4: return  # more axes after the length are more heads, which have no names
  _check_axes(k=(k, _KEYS), q=(q, _KEYS), v=(v, "batch, heads, length, values"), state=(state, "batch, heads, keys, values"), **gates)

def _flags(starts:Tensor, batch:sint, length:sint) -> Tensor:
  if not isinstance(starts, Tensor): raise TypeError(f"starts must be a tensor, got {type(starts).__name__}")
  if starts.ndim != 2 or starts.shape[0] not in (1, batch) or resolve(starts.shape[1] != length):
    raise ValueError(f"starts must have shape (batch, length) = {(batch, length)}, got {starts.shape}")
  return starts.bool()

def _by_head(v:Tensor, *xs:Tensor) -> list[Tensor]:
  """Repeats each head of those that have fewer than v."""
  heads = v.max_shape[1] if v.ndim >= 4 else 1
  def is_grouped(x:Tensor) -> bool: return x.ndim == v.ndim >= 4 and 1 < x.max_shape[1] < heads and heads % x.max_shape[1] == 0
  return [x.repeat_interleave(heads // x.max_shape[1], 1) if isinstance(x, Tensor) and is_grouped(x) else x for x in xs]

def _cleared(x:Tensor, starts:Tensor|None, like:Tensor, value:float) -> Tensor:
  """`value` at each start. `like` has the batch and the length."""
  if starts is None: return x
  flags = _flags(starts, starts.shape[0] if like.shape[0] == 1 else like.shape[0], like.shape[2])
  return flags.reshape(flags.shape[0], 1, flags.shape[1], *[1] * (like.ndim - 3)).where(value, x)

# ***** one rule *****

class _Steps(NamedTuple):
  """
  With recalled = a @ S, a step is S = exp(log_gate)*S + outer(k, v) + outer(b, recalled), and then y = q @ S.
  Without `b`, it is k. Without `a`, nothing is recalled.
  """
  q: Tensor
  k: Tensor
  v: Tensor
  log_gate: Tensor
  a: Tensor|None = None
  b: Tensor|None = None

def _run(x:_Steps, state:Tensor|None, chunk:int) -> Pair:
  """y and the last state."""
  given = {name: leaf.reshape((1,) * (x.k.ndim - leaf.ndim) + leaf.shape) for name, leaf in x._asdict().items() if leaf is not None}
  written = Tensor.usum(*[leaf[..., None, :] if name == "v" else leaf[..., None] for name, leaf in given.items() if name != "q"])
  first = written.sum(2).const_like(0) + (0 if state is None else state)
  # a step that summed the gradients of a shared key would keep the heads from running side by side
  *lanes, keys, values = (first.unsqueeze(2) + written + given["q"][..., None]).shape
  given = {name: leaf.expand(*lanes, {"v": values, "log_gate": -1}.get(name, keys)) for name, leaf in given.items()}
  state = first.expand(*lanes[:2], *lanes[3:], keys, values)
  last, y = _in_chunks(given, state, chunk) if chunk else Tensor.scan(given, lambda S, leaves: _step(S, _Steps(**leaves)), state, axis=2)
  return y, last.shrink_to(first.shape)

def _in_chunks(given:dict[str, Tensor], state:Tensor, chunk:int) -> Pair:
  length, longest = given["k"].shape[2], round_up(given["k"].max_shape[2], chunk)
  # the padding has a gate of 1, and writes nothing
  chunks = {name: leaf.pad_to(None, None, longest, None).unflatten(2, (longest // chunk, chunk)) for name, leaf in given.items()}
  if _is_on_cpu(given["k"]):
    chunks = {name: leaf.shrink_to(None, None, ceildiv(length, chunk), None, None) for name, leaf in chunks.items()}
    state, y = Tensor.scan(chunks, lambda S, leaves: _chunk(S, _Steps(**leaves)), state, axis=2)
  else: state, y = _side_by_side(chunks, state)
  return state, y.pad_to(None, None, longest // chunk, None, None).flatten(2, 3).shrink_to(None, None, length, None)

def _side_by_side(chunks:dict[str, Tensor], state:Tensor) -> Pair:
  """Takes the chunks as more heads, so that their matmuls are ordinary ones. Only what each does to a state is scanned, which is affine."""
  x, (keys, values) = _Steps(**{name: leaf.flatten(1, 2) for name, leaf in chunks.items()}), state.shape[2:]
  def by_chunk(y:Tensor) -> Tensor: return y.reshape(*chunks["k"].shape[:3], *y.shape[2:])
  # what a chunk keeps is what it makes of the identity if it writes zeros. with nothing to recall, that is a diagonal
  times, identity = (Tensor.mul, Tensor.ones(keys, 1, buffer=False)) if x.a is None else (Tensor.matmul, Tensor.eye(state.max_shape[2])[:keys, :keys])
  zeros = x.k[..., :identity.shape[1]].const_like(0)
  kept, _ = _chunk(identity.cast(state.dtype), x._replace(v=zeros))
  added, _ = _chunk(Tensor.zeros(keys, values, dtype=state.dtype, buffer=False), x)
  def step(S:Tensor, chunk:dict[str, Tensor]) -> Pair: return times(chunk["kept"], S) + chunk["added"], S
  last, firsts = Tensor.scan({"kept": by_chunk(kept), "added": by_chunk(added)}, step, state, axis=2)
  return last, by_chunk(_chunk(firsts.flatten(1, 2), x)[1])

def _is_on_cpu(x:Tensor) -> bool: return str(to_tuple(x.device)[0]).startswith("CPU")

def _step(S:Tensor, x:_Steps) -> Pair:
  def outer(key:Tensor, value:Tensor) -> Tensor: return key[..., None] * value[..., None, :]
  recalled = x.v.const_like(0) if x.a is None else (x.a[..., None] * S).sum(-2)
  S = x.log_gate.exp()[..., None] * S + (outer(x.k, x.v + recalled) if x.b is None else outer(x.k, x.v) + outer(x.b, recalled))
  return S, (x.q[..., None] * S).sum(-2)

def _chunk_size(x:_Steps, chunk:int|None) -> int:
  """A call cannot know if a gradient will follow, so it takes what trains faster. On a GPU, chunks move far more bytes."""
  if chunk is not None and (type(chunk) is not int or chunk < 0): raise ValueError(f"chunk must be a count of steps, or 0, got {chunk!r}")
  if chunk and x.k.ndim != 4: raise ValueError(f"in chunks, k must be ({_KEYS}), got {x.k.shape}")
  if chunk is not None: return chunk
  is_large = x.k.max_shape[-1] * x.v.max_shape[-1] >= CHUNKED_FROM[(x.a is not None) + (x.b is not None)]
  return CHUNK if is_large and _is_on_cpu(x.k) and x.k.ndim == 4 and x.k.max_shape[2] >= 4 * CHUNK else 0

# ***** the same rule on a chunk of steps, as matmuls. gates are only multiplied, so nothing overflows and a gate may be zero *****

class _Writes(NamedTuple):
  """What the steps of a chunk do to the keys that it writes with."""
  keys: Tensor                # as the gates leave them at its end
  scores: dict[str, Tensor]   # of q and of a at each step, on the key of each step

def _chunk(S:Tensor, x:_Steps) -> Pair:
  gate = x.log_gate.exp()
  whole, so_far = gate.scan(lambda product, gate: (product * gate, product), gate[:, :, 0].const_like(1), axis=2)
  writes = [(by_k := _writes(x, gate, x.k), x.v)]
  if x.a is not None and x.b is None: writes = [(by_k, _solve(by_k.scores["a"], (x.a * so_far) @ S + x.v))]
  if x.a is not None and x.b is not None:
    writes.append((by_b := _writes(x, gate, x.b), _solve(by_b.scores["a"], (x.a * so_far) @ S + _causal(by_k.scores["a"], x.v))))
  y = sum((_causal(by.scores["q"], values) for by, values in writes), (x.q * (so_far * gate)) @ S)
  return sum((by.keys.transpose(2, 3) @ values for by, values in writes), whole[..., None] * S), y

def _writes(x:_Steps, gate:Tensor, keys:Tensor) -> _Writes:
  readers = {"q": x.q} if x.a is None else {"q": x.q, "a": x.a}
  if gate.max_shape[-1] != 1: return _decayed(readers, gate, keys)
  # a gate that all keys share leaves the products to a matmul
  decay = _decayed(dict.fromkeys(readers, one := gate.const_like(1)), gate, one)
  return _Writes(keys * decay.keys, {name: (r @ keys.transpose(2, 3)).tril(-(name == "a")) * decay.scores[name] for name, r in readers.items()})

def _decayed(readers:dict[str, Tensor], gate:Tensor, keys:Tensor) -> _Writes:
  """The recurrence itself, on a small state that has a row for each key."""
  def step(rows:Tensor, x:dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
    new = x["gate"][:, :, None] * rows + x["place"][..., None] * x["key"][:, :, None]
    return new, {name: ((new if name == "q" else rows) * x[name][:, :, None]).sum(-1) for name in readers}
  return _Writes(*Tensor.scan({"gate": gate, "key": keys, "place": _identity(keys), **readers}, step, (gate * keys).const_like(0), axis=2))

def _identity(like:Tensor) -> Tensor: return Tensor.eye(int(like.shape[2]), dtype=like.dtype)[None, None]

def _solve(scores:Tensor, known:Tensor) -> Tensor:
  """The values for which values = known + scores @ values. Each row of the inverse takes only those before it."""
  def step(inverse:Tensor, x:Pair) -> tuple[Tensor, None]:
    row = x[1] + (x[0][..., None] * inverse).sum(-2)
    return (x[1][..., None] > 0).where(row[:, :, None], inverse), None
  return _causal(Tensor.scan((scores, _identity(scores)), step, scores.const_like(0), axis=2)[0], known)

def _causal(lower:Tensor, values:Tensor) -> Tensor:
  """A matmul that keeps a NaN or an infinity from the steps before it."""
  is_finite = values.abs() < math.inf
  return lower @ is_finite.where(values, 0) + is_finite.where(0, values.detach()).cumsum(2)

# ***** the models *****

def affine(left:Pair, right:Pair) -> Pair: return left[0] * right[0], right[0] * left[1] + right[1]

def gated_linear_attention(q:Tensor, k:Tensor, v:Tensor, log_gate:Tensor, state:Tensor|None=None, *,
                           starts:Tensor|None=None, chunk:int|None=None) -> Pair:
  """
  Runs S = exp(log_gate)*S + outer(k, v) and y = q @ S from `state`, or from zero. Returns y and the last state.

  `log_gate` broadcasts to the shape of k. Mamba-2 has one for each head and step, and RetNet one for each head: (heads, 1, 1).
  `chunk` steps at a time are taken as matmuls, or none if it is 0. By default the sizes and the device decide.
  """
  q, k, log_gate = _by_head(v, q, k, log_gate)
  _check(q, k, v, state, log_gate=(log_gate, _KEYS))
  if k.shape[2] == 0: raise ValueError(f"k must have at least one step, got {k.shape}")
  y_dtype, state_dtype = _dtype(q, k, v), _dtype(k, v, state)
  q, k, v, log_gate, state = _widen(q, k, v, log_gate, state)
  log_gate = _cleared(log_gate, starts, v, -math.inf)
  if size := _chunk_size(x := _Steps(q, k, v, log_gate), chunk):
    y, last = _run(x, state, size)
    return y.cast(y_dtype), last.cast(state_dtype)
  gate = log_gate.exp().expand(*(k[..., :1] + log_gate).shape[:-1], log_gate.shape[-1] if log_gate.ndim else 1)
  leaves = gate[..., None], k[..., None] * v[..., None, :]
  _, S = Tensor.associative_scan(leaves, affine, axis=2, initial=None if state is None else (1, state))
  return (q[..., None] * S).sum(-2).cast(y_dtype), S[:, :, -1].cast(state_dtype).contiguous()

def gated_delta_rule(q:Tensor, k:Tensor, v:Tensor, log_gate:Tensor, beta:Tensor, state:Tensor|None=None, *,
                     starts:Tensor|None=None, chunk:int|None=None) -> Pair:
  """
  Runs S = exp(log_gate)*S, S += outer(k, beta*(v - k @ S)) and y = q @ S from `state`, or from zero. Returns y and the last state.

  `beta` is (batch, heads, length, 1). So is `log_gate`, or it has a gate for each key, as in KDA. The state stays bounded if no k is longer than 1.
  """
  q, k, log_gate, beta = _by_head(v, q, k, log_gate, beta)
  _check(q, k, v, state)
  if beta.shape != (*k.shape[:-1], 1) or log_gate.shape not in (beta.shape, k.shape):
    raise ValueError(f"log_gate and beta must have shape {(*k.shape[:-1], 1)}, or log_gate that of k, got {log_gate.shape} and {beta.shape}")
  y_dtype, state_dtype = _dtype(q, k, v, state), _dtype(k, v, state)
  q, k, v, log_gate, beta, state = _widen(q, k, v, log_gate, beta, state)
  log_gate = _cleared(log_gate, starts, v, -math.inf)
  y, last = _run(x := _Steps(q, k, beta * v, log_gate, a=-beta * log_gate.exp() * k), state, _chunk_size(x, chunk))
  return y.cast(y_dtype), last.cast(state_dtype)

def rwkv7(q:Tensor, k:Tensor, v:Tensor, log_gate:Tensor, a:Tensor, b:Tensor, state:Tensor|None=None, *,
          starts:Tensor|None=None, chunk:int|None=None) -> Pair:
  """
  Runs S = exp(log_gate)*S + outer(b, a @ S) + outer(k, v) and y = q @ S from `state`, or from zero. Returns y and the last state.

  `log_gate`, `a` and `b` have the shape of k. In RWKV-7's own terms, q is r, exp(log_gate) is w, and a state is the transpose of theirs.
  """
  q, k, log_gate, a, b = _by_head(v, q, k, log_gate, a, b)
  _check(q, k, v, state)
  for name, leaf in ("log_gate", log_gate), ("a", a), ("b", b):
    if leaf.shape != k.shape: raise ValueError(f"{name} must have the shape {k.shape} of k, got {leaf.shape}")
  y_dtype, state_dtype = _dtype(q, k, v, state), _dtype(k, v, state)
  q, k, v, log_gate, a, b, state = _widen(q, k, v, log_gate, a, b, state)
  x = _Steps(q, k, v, _cleared(log_gate, starts, v, -math.inf), _cleared(a, starts, v, 0), b)
  y, last = _run(x, state, _chunk_size(x, chunk))
  return y.cast(y_dtype), last.cast(state_dtype)

class MLSTMState(NamedTuple):
  """The cell (batch, heads, keys, values) and the normalizer (batch, heads, keys), both divided by exp(peak), which is (batch, heads, 1)."""
  peak: Tensor
  cell: Tensor
  normalizer: Tensor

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

def _recall(q:Tensor, memory:_Memory) -> Tensor:
  """q @ cell / max(|q . normalizer|, exp(-peak))."""
  # exp(-peak) overflows in a faint memory, so both sides of the fraction shrink by exp(shift)
  shift = memory.peak.detach().minimum(0)
  # in a strong one it underflows, and a query of zeros would give 0/0
  least = (shift - memory.peak).maximum(-80).exp()
  scale = ((q * memory.normalizer).sum(-1, keepdim=True).abs() * shift.exp()).maximum(least)
  return (q[..., None] * memory.cell).sum(-2) * (shift.exp() / scale)

def mlstm(q:Tensor, k:Tensor, v:Tensor, log_input:Tensor, log_forget:Tensor, *, starts:Tensor|None=None) -> Tensor:
  """
  The matrix LSTM of xLSTM. The logs of the gates are (batch, heads, length, 1).
  A `log_input` of -inf writes nothing, and a `log_forget` of -inf clears the memory.
  """
  return mlstm_with_state(q, k, v, log_input, log_forget, starts=starts)[0]

def mlstm_with_state(q:Tensor, k:Tensor, v:Tensor, log_input:Tensor, log_forget:Tensor, state:MLSTMState|None=None, *,
                     starts:Tensor|None=None) -> tuple[Tensor, MLSTMState]:
  """`mlstm` from `state`, and the last state. That is never narrower than float32, as its peak is an exponent."""
  q, k = _by_head(v, q, k)
  if state is not None and (not isinstance(state, (tuple, list)) or len(state) != 3): raise ValueError("state must be (peak, cell, normalizer)")
  _check(q, k, v, state and state[1], log_input=(log_input, _KEYS), log_forget=(log_forget, _KEYS))
  for name, gate in ("log_input", log_input), ("log_forget", log_forget):
    if gate.shape[2:3] != k.shape[2:3] or gate.shape[k.ndim-1:] != (1,):
      raise ValueError(f"{name} must have shape {(*k.shape[:-1], 1)}, got {gate.shape}")
  dtype = _dtype(q, k, v, log_input)
  q, k, v, log_input, log_forget, *before = _widen(q, k, v, log_input, log_forget, *(state or ()))
  # peaks are subtracted from each other, so they must be finite
  log_input = (log_input < -1e30).where(-1e30, log_input)
  steps = _Memory(_cleared(log_forget, starts, v, -math.inf), log_input, k[..., None] * v[..., None, :], k)
  memory = Tensor.associative_scan(steps, _remember, axis=2, initial=state and _Memory(log_forget[:, :, 0].const_like(0), *before))
  return _recall(q, memory).cast(dtype), MLSTMState(*[x[:, :, -1].contiguous() if k.max_shape[2] else x.sum(2) for x in memory[1:]])

if __name__ == "__main__":
  Tensor.manual_seed(0)
  q, k, v = (Tensor.randn(1, 4, 1024, 32).realize() for _ in "qkv")
  retention = (1 - 2 ** -Tensor.arange(5., 9.)).log().reshape(4, 1, 1)
  whole, _ = gated_linear_attention(q, k, v, retention)
  _, state = gated_linear_attention(q[:, :, :1000], k[:, :, :1000], v[:, :, :1000], retention)
  rest, _ = gated_linear_attention(q[:, :, 1000:], k[:, :, 1000:], v[:, :, 1000:], retention, state)
  agree = whole[:, :, 1000:].isclose(rest, atol=1e-3).all().item()
  print(f"RetNet over 1024 steps, and resumed from the state after 1000: the results {'agree' if agree else 'differ'}")
