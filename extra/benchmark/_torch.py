"""torch's own op where it has one, else a sequential loop. In float64 the same code is the reference."""
import functools
from typing import Any, Callable, Iterable
import numpy as np
import torch
from extra.benchmark import _chunked, _model, _torch_loops, _torch_model
from extra.benchmark._cases import CUMULATIVE, GAMMA, LAMBDA, MATMULS, TOP_K, TOP_P, Case

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.allow_tf32 = False  # the others keep float32

def warm_up() -> None: torch.ones(2**20, device=DEVICE).sum()
def on_gpu() -> bool: return DEVICE == "cuda"
def free() -> None: torch.cuda.empty_cache()
def to_numpy(t:Any) -> np.ndarray: return t.detach().cpu().numpy()

def _loop(step:Callable[..., Any], state:Any, xs:Iterable[Any], axis:int=0, reverse:bool=False) -> Any:
  order, states = -1 if reverse else 1, []
  for x in zip(*[x.unbind(axis)[::order] for x in xs]): states.append(state := x[-1] if state is None else step(state, *x))
  return torch.stack(states[::order], axis)

def _affine(a:Any, b:Any, axis:int, reverse:bool=False) -> Any: return _loop(lambda h, a, b: torch.addcmul(b, a, h), None, (a, b), axis, reverse)

def _mamba(u:Any, dt:Any, A:Any, B:Any, C:Any) -> Any:
  h, ys = 0, []
  for u_t, dt_t, B_t, C_t in zip(*[x.unbind(1) for x in (u, dt, B, C)]):
    h = (dt_t[..., None] * A).exp() * h + (dt_t * u_t)[..., None] * B_t[:, None]
    ys.append((h @ C_t[..., None])[..., 0])
  return torch.stack(ys, 1)

def _attention(q:Any, k:Any, v:Any, log_gate:Any) -> Any:
  S, ys = 0, []
  for q_t, k_t, v_t, gate in zip(*[x.unbind(2) for x in (q, k, v, log_gate.exp())]):
    S = gate[..., None] * S + k_t[..., None] * v_t[..., None, :]
    ys.append((q_t[..., None, :] @ S)[..., 0, :])
  return torch.stack(ys, 2)

def _mlstm(q:Any, k:Any, v:Any, log_input:Any, log_forget:Any) -> Any:
  y = _attention(q, k * log_input.exp(), torch.cat([v, torch.ones_like(log_input)], -1), log_forget)
  return y[..., :-1] / y[..., -1:].abs().clamp(min=1)

def _lru(x_re:Any, x_im:Any, decay_re:Any, decay_im:Any) -> Any:
  h = _affine(torch.complex(decay_re, decay_im).expand(x_re.shape), torch.complex(x_re, x_im), 1)
  return h.real, h.imag

def _forward(start:Any, transition:Any, emission:Any) -> Any:
  first = torch.cat([start + emission[..., :1, :], emission[..., 1:, :]], -2)
  return _loop(lambda a, e: (a[..., None] + transition).logsumexp(-2) + e, None, [first], -2)

def _hmm(start:Any, transition:Any, emission:Any) -> Any:
  later = torch.cat([emission[..., 1:, :], emission[..., :1, :] * 0], -2)
  beta = _loop(lambda b, e: (transition + (e + b)[..., None, :]).logsumexp(-1), None, [later], -2, reverse=True)
  return (_forward(start, transition, emission) + beta).softmax(-1)

def _crf(start:Any, transition:Any, emission:Any, tags:Any) -> Any:
  tagged = start[tags[:, 0]] + transition[tags[:, :-1], tags[:, 1:]].sum(1) + emission.gather(2, tags[..., None]).sum((1, 2))
  return _forward(start, transition, emission)[:, -1].logsumexp(-1) - tagged

def _kalman(y:Any, F:Any, Q:Any, H:Any, R:Any, mean:Any, cov:Any) -> Any:
  """With no missing values, the lanes share their covariance."""
  means, covs = [], []
  for seen in y.unbind(-2):
    gain = torch.linalg.solve(H @ cov @ H.T + R, H @ cov).mT
    means.append(mean + (gain @ (seen - mean @ H.T)[..., None])[..., 0])
    covs.append(cov - gain @ H @ cov)
    mean, cov = means[-1] @ F.T, F @ ((covs[-1] + covs[-1].mT) / 2) @ F.T + Q
  return torch.stack(means, -2), torch.stack(covs).expand(*y.shape[:-1], *cov.shape).contiguous()

def _gru(x:Any, *weights:Any) -> Any:
  """The op behind torch.nn.GRU."""
  state = x.new_zeros(1, len(x), weights[1].shape[1])
  return torch.gru(x, state, weights, has_biases=True, num_layers=1, dropout=0., train=x.requires_grad, bidirectional=False, batch_first=True)[0]

def _lstm(x:Any, *weights:Any) -> Any:
  states = [x.new_zeros(1, len(x), weights[1].shape[1])] * 2
  with torch.set_grad_enabled(x.requires_grad):
    return torch.lstm(x, states, weights, has_biases=True, num_layers=1, dropout=0., train=x.requires_grad, bidirectional=False, batch_first=True)[0]

def _delta_rule(q:Any, k:Any, v:Any, log_gate:Any, beta:Any) -> Any:
  S, ys = q.new_zeros(*k.shape[:2], k.shape[3], v.shape[3]), []
  for q_t, k_t, v_t, gate, rate in zip(*[x.unsqueeze(3).unbind(2) for x in (q, k, v, log_gate.exp(), beta)]):
    S = gate.mT * S
    S = S + k_t.mT * (rate * (v_t - k_t @ S))
    ys.append(q_t @ S)
  return torch.cat(ys, 2)

def _rwkv7(q:Any, k:Any, v:Any, log_gate:Any, a:Any, b:Any) -> Any:
  S, ys = q.new_zeros(*k.shape[:2], k.shape[3], v.shape[3]), []
  for q_t, k_t, v_t, gate, a_t, b_t in zip(*[x.unsqueeze(3).unbind(2) for x in (q, k, v, log_gate.exp(), a, b)]):
    S = gate.mT * S + b_t.mT * (a_t @ S) + k_t.mT * v_t
    ys.append(q_t @ S)
  return torch.cat(ys, 2)

def _embedding_gradient(weight:Any, tokens:Any, dy:Any) -> Any:
  """The op behind torch.nn.Embedding's backward pass."""
  return torch.ops.aten.embedding_dense_backward(dy, tokens, len(weight), -1, False)

def _top_p(logits:Any, uniform:Any) -> Any:
  ranked, tokens = logits.sort(descending=True)
  mass = (ranked - ranked[0]).exp().cumsum(0)
  return tokens[torch.searchsorted(mass, uniform * mass[torch.searchsorted(mass, TOP_P * mass[-1])], right=True)]

def _padded(x:Any, size:int) -> Any: return torch.cat([x, x.new_zeros(size - len(x), *x.shape[1:])])

def _program(case:Case) -> Callable[..., Any]:
  if case.kind == "cumsum" and case.reverse: return lambda x: x.flip(case.axis).cumsum(case.axis).flip(case.axis)
  if case.kind in CUMULATIVE: return lambda x: getattr(x, case.kind)(case.axis)
  if case.kind == "pairwise": return lambda x: torch.stack([(row - x).cumsum(-1).abs().sum(-1) for row in x])
  programs: dict[str, Callable[..., Any]] = {
    "multiply-add": lambda x, y: x * 2 + y,
    "affine": lambda a, b: _affine(a, b, case.axis, case.reverse),
    "matmul": lambda x: _loop(torch.matmul, None, [x], case.axis, case.reverse),
    "masked_select": torch.masked_select,
    "masked_select size": lambda x, mask: _padded(x.masked_select(mask), case.shape[0]),
    "nonzero": torch.nonzero,
    "nonzero size": lambda x: _padded(x.nonzero(), case.shape[0]),
    "mamba": _mamba,
    "MambaBlock": _torch_model.block,
    "mingru": lambda gate, x: _affine((-gate).sigmoid(), gate.sigmoid() * torch.where(x < 0, x.sigmoid(), x + .5), 1),
    "gla": _attention,
    "mamba2": _attention,
    "grouped mamba2": _attention,
    "mlstm": _mlstm,
    "lru": _lru,
    "gae": lambda r, v, done: _affine((~done * GAMMA * LAMBDA).to(r.dtype), r + ~done * GAMMA * v[1:] - v[:-1], 0, True),
    "segment_sum": lambda x, ids: x.new_zeros(case.bins).scatter_add_(0, ids, x),
    "scatter_reduce": lambda x, index, src: x.scatter_add(0, index, src),
    "scatter": lambda x, index, src: x.scatter(0, index, src),
    "gather": lambda x, index: x.gather(0, index),
    "embedding gradient": _embedding_gradient,
    "Zipf embedding gradient": _embedding_gradient,
    "argsort": lambda x: x.argsort(stable=True),
    "topk": lambda x: x.topk(TOP_K)[0],
    "top_p": _top_p,
    "searchsorted": torch.searchsorted,
    "multinomial": lambda weights: weights.multinomial(case.shape[0], replacement=True),
    "hmm": _hmm,
    "crf": _crf,
    "kalman": _kalman,
    "gru": _gru,
    "lstm": _lstm,
    "delta": _delta_rule,
    "kda": _delta_rule,
    "rwkv7": _rwkv7,
  }
  return (programs | MATMULS | _torch_loops.programs(case))[case.kind]

CHUNKED: dict[str, Callable[..., Any]] = {"gla": _chunked.gated_linear_attention, "mamba2": _chunked.gated_linear_attention,
                                          "grouped mamba2": _chunked.mamba2, "mlstm": _chunked.mlstm, "delta": _chunked.gated_delta_rule,
                                          "kda": _chunked.kda, "rwkv7": _chunked.rwkv7}

def _in_place(case:Case) -> Callable[..., Any]|None:
  """torch's index ops, which take int32 indices. As under TinyJit, the result's buffer is allocated once."""
  out = torch.empty(case.shape if case.kind == "gather" else (case.bins, *case.shape[1:]), device=DEVICE) if case.bins else torch.empty(0)
  programs: dict[str, Callable[..., Any]] = {
    "scatter_reduce": lambda x, index, src: out.copy_(x).index_add_(0, index, src),
    "scatter": lambda x, index, src: out.copy_(x).index_put_((index,), src),
    "gather": lambda x, index: torch.index_select(x, 0, index, out=out),
    "segment_sum": lambda x, ids: out.zero_().index_add_(0, ids, x),
  }
  return programs.get(case.kind) if "embedding" not in case.kind else lambda weight, tokens, dy: out.zero_().index_add_(0, tokens, dy)

def _form(case:Case, contender:str) -> Callable[..., Any]|None:
  if contender == "torch in place": return _in_place(case)
  if contender == "torch chunked": return CHUNKED.get(case.kind)
  return functools.partial(_torch_model.program, case.kind, case.shape[0]) if case.kind in _model.KINDS else _program(case)

def build(case:Case, contender:str, arrays:list[np.ndarray]) -> tuple[Callable[[], list[Any]], float]|None:
  if (program := _form(case, contender)) is None: return None
  dtypes = {"f": torch.float64 if contender == "reference" else torch.float32,
            "i": torch.int32 if contender == "torch in place" else torch.int64, "b": torch.bool}
  xs = [torch.tensor(a, device=DEVICE, dtype=dtypes[a.dtype.kind], requires_grad=case.grad and a.dtype.kind == "f") for a in arrays]
  compute = program(*xs) if case.kind in _model.KINDS else functools.partial(program, *xs[:len(xs) - case.grad])
  def run(wait:bool=True) -> list[Any]:
    ys = compute()
    ys = [ys] if isinstance(ys, torch.Tensor) else list(ys)
    if case.grad: ys += torch.autograd.grad(ys[0], [x for x in xs[:-1] if x.requires_grad], xs[-1])
    if wait and on_gpu(): torch.cuda.synchronize()
    return ys
  return run, 1
