"""Contenders that run on tinygrad, ours or stock."""
import ctypes, functools, gc, math
from typing import Any, Callable
from unittest import mock
import numpy as np
from tinygrad import Context, Device, GlobalCounters, Tensor, TinyJit, Variable, nn
from tinygrad.codegen import to_program_cache
from tinygrad.helpers import unwrap
from tinygrad.schedule import schedule_cache
from extra.benchmark import _model
from extra.benchmark._cases import BEAMS, CUMULATIVE, ELO_RATE, ESCAPE_STEPS, GAMMA, LAMBDA, LENGTH, LONGEST, MATMULS, NARROW, TOP_K, TOP_P
from extra.benchmark._cases import Case, affine

LOOP_STEPS = 1024

def warm_up() -> None: Tensor.realize(Tensor.ones(3) + 1, Tensor.ones(5) * 2)  # starts the device and the pool of compile workers
def free() -> None: getattr(Device.default.allocator, "free_cache", lambda: None)()

def device_name() -> str:
  if Device.DEFAULT != "CUDA": return getattr(Device.default, "device_name", None) or f"{Device.DEFAULT} {Device.default.renderer.target.arch}"
  from tinygrad.runtime.autogen import cuda
  cuda.cuDeviceGetName(name := ctypes.create_string_buffer(256), len(name), getattr(Device.default, "cu_device"))
  return name.value.decode()

def to_numpy(t:Tensor) -> np.ndarray:
  if all(isinstance(size, int) for size in t.shape): return t.numpy()
  return t.pad_to(t.max_shape).numpy()[tuple(slice(size if isinstance(size, int) else LENGTH) for size in t.shape)]

def _embedding_gradient(weight:Tensor, tokens:Tensor, dy:Tensor) -> list[Tensor]: return weight[tokens].gradient(weight, gradient=dy)

def _mamba_in_order(u:Tensor, dt:Tensor, A:Tensor, B:Tensor, C:Tensor) -> Tensor:
  def step(h:Tensor, x:tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    u, dt, B, C = x
    h = (dt[..., None] * A).exp() * h + (dt * u)[..., None] * B[:, None]
    return h, (h * C[:, None]).sum(-1)
  return Tensor.scan((u, dt, B, C), step, Tensor.zeros(len(u), *A.shape, buffer=False), axis=1)[1]

def _attention_in_order(q:Tensor, k:Tensor, v:Tensor, log_gate:Tensor) -> Tensor:
  def step(S:Tensor, x:tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    q, k, v, log_gate = x
    S = log_gate.exp()[..., None] * S + k[..., None] * v[..., None, :]
    return S, (q[..., None] * S).sum(-2)
  return Tensor.scan((q, k, v, log_gate), step, Tensor.zeros(*k.shape[:2], k.shape[3], v.shape[3], buffer=False), axis=2)[1]

# the contender "Tensor.scan" runs these in place of the recipes, which use associative_scan
_IN_ORDER: dict[str, Callable[..., Tensor]] = {"mamba": _mamba_in_order, "gla": _attention_in_order, "mamba2": _attention_in_order}

def _elo(players:Tensor, scores:Tensor, ratings:Tensor) -> Tensor:
  def game(ratings:Tensor, x:tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
    pair = ratings[x[0]]
    change = ELO_RATE * (x[1] - (pair[0] - pair[1]).sigmoid())
    return ratings.scatter_reduce(0, x[0], change.stack(-change), "sum"), None
  return Tensor.scan((players, scores), game, ratings)[0]

def _escape(rates:Tensor) -> Tensor:
  return rates.const_like(0).while_loop(lambda x: x < 10, lambda x: x + rates * (1 + x * x), max_steps=ESCAPE_STEPS)[1].float()

def _mamba_block(x:Tensor, *weights:Tensor) -> Tensor:
  from extra.recipes.mamba import MambaBlock
  block = MambaBlock(dim := int(x.shape[2]))
  for name, weight in zip(_model.mixer_shapes(dim), weights):
    owner, _, field = name.rpartition(".")
    setattr(getattr(block, owner) if owner else block, field, weight)
  return block(x)

def _argument(array:np.ndarray, contender:str) -> Tensor:
  x = Tensor(array)
  if contender in NARROW and x.is_floating_point(): x = x.cast(contender)
  if contender != "Variable": return x.realize()
  return x.pad_to(tuple(LONGEST if size == LENGTH else size for size in x.shape)).contiguous().realize()

def _program(case:Case) -> Callable[..., Any]:
  from extra.recipes import alignment, decoding, distance, hmm, kalman, linear_attention, mamba, particles
  from extra.recipes import recurrent, returns, rnn, sampling, segmented
  if case.kind == "cumsum" and case.reverse: return lambda x: x.associative_scan(Tensor.add, case.axis, True)
  if case.kind in CUMULATIVE: return lambda x: getattr(x, case.kind)(case.axis)
  programs: dict[str, Callable[..., Any]] = {
    "affine": lambda a, b: Tensor.associative_scan((a, b), affine, case.axis, case.reverse)[1],
    "multiply-add": lambda x, y: x * 2 + y,
    "matmul": lambda x: x.associative_scan(Tensor.matmul, case.axis, case.reverse),
    "pairwise": lambda x: (x[:, None] - x[None]).cumsum(-1).abs().sum(-1),
    "masked_select": Tensor.masked_select,
    "masked_select size": lambda x, mask: x.masked_select(mask, size=case.shape[0]),
    "nonzero": Tensor.nonzero,
    "nonzero size": lambda x: x.nonzero(size=case.shape[0]),
    "mamba": lambda *xs: mamba.selective_scan(*xs)[0],
    "MambaBlock": _mamba_block,
    "gla": lambda *xs: linear_attention.gated_linear_attention(*xs)[0],
    "mamba2": lambda *xs: linear_attention.gated_linear_attention(*xs)[0],
    "grouped mamba2": lambda *xs: linear_attention.gated_linear_attention(*xs)[0],
    "mlstm": linear_attention.mlstm,
    "mingru": recurrent.mingru,
    "lru": lambda *xs: recurrent.diagonal_recurrence((xs[2], xs[3]), (xs[0], xs[1])),
    "gae": lambda rewards, values, dones: returns.gae(rewards, values, dones, GAMMA, LAMBDA),
    "segment_sum": lambda x, ids: segmented.segment_sum(x, ids, case.bins, check=False),
    "scatter_reduce": lambda x, index, src: x.scatter_reduce(0, index, src, "sum"),
    "scatter": lambda x, index, src: x.scatter(0, index, src),
    "gather": lambda x, index: x.gather(0, index),
    "embedding gradient": _embedding_gradient,
    "Zipf embedding gradient": _embedding_gradient,
    "topk": lambda x: x.topk(TOP_K)[0],
    "argsort": Tensor.argsort,
    "top_p": lambda logits, uniform: sampling.top_p(logits[None], TOP_P, uniform=uniform),
    "hmm": lambda *xs: hmm.forward_backward(*xs)[1],
    "crf": hmm.crf_loss,
    "gru": lambda x, *weights: rnn.gru(x, rnn.Weights(*weights))[0],
    "lstm": lambda x, *weights: rnn.lstm(x, rnn.Weights(*weights))[0],
    "delta": lambda *xs: linear_attention.gated_delta_rule(*xs)[0],
    "kda": lambda *xs: linear_attention.gated_delta_rule(*xs)[0],
    "rwkv7": lambda *xs: linear_attention.rwkv7(*xs)[0],
    "kalman": lambda y, *model: kalman.kalman_filter(kalman.Model(*model), y),
    "ctc": lambda logits, targets: alignment.ctc_loss(logits.log_softmax(2), targets),
    "rnnt": alignment.rnnt_loss,
    "dtw": lambda cost: distance.dtw(cost)[0],
    "edit distance": distance.edit_distance,
    "beam search": lambda table, start: decoding.beam_search(lambda _, tokens: ((), table[tokens]), (), start, BEAMS, case.shape[1])[:2],
    "particle filter": lambda *xs: particles.particle_filter(lambda x: x + x.randn_like(), lambda x, y: -(x - y[:, None]).square() / 2, *xs).means,
    "elo": _elo,
    "while_loop": _escape,
    "searchsorted": lambda edges, values: edges.searchsorted(values),
    "multinomial": lambda weights: weights.multinomial(case.shape[0], replacement=True),
  }
  return (programs | MATMULS)[case.kind]

def _language_model(case:Case, *xs:Tensor) -> Callable[..., Any]:
  from extra.recipes.mamba_lm import MambaLM
  model, (weights, states) = MambaLM(_model.VOCABULARY, _model.DIM, layers := case.shape[0]), _model.split(case.shape[0], list(xs))
  nn.state.load_state_dict(model, dict(zip(_model.shapes(layers), weights)), verbose=False)
  def run(tokens:Tensor) -> list[Tensor]:
    logits, last = model.run(tokens, states or None)  # type: ignore[arg-type]
    return [logits, *[x for state in last for x in state]]
  if case.kind != _model.TRAINING: return run
  optimizer = nn.optim.AdamW(nn.state.get_parameters(model), _model.RATE)
  @Context(TRAINING=1)
  def step(tokens:Tensor) -> list[Tensor]:
    optimizer.zero_grad()
    results = [model.loss(tokens).backward(), unwrap(unwrap(model.backbone.layers[0].norm.weight).grad)]
    Tensor.realize(*results, *optimizer.schedule_step())
    return results
  return step

def _results(program:Callable[..., Any], grad:bool, *xs:Tensor) -> list[Tensor]:
  ys = program(*xs[:len(xs) - grad])
  ys = [ys] if isinstance(ys, Tensor) else list(ys)
  return ys + (ys[0].gradient(*[x for x in xs[:-1] if x.is_floating_point()], gradient=xs[-1]) if grad else [])

def _memory_limit(case:Case, *xs:Tensor) -> list[Tensor]:
  """Elementwise kernels that read and write as many bytes as the scan must."""
  if case.grad: return [h := (xs[0] + xs[1]).realize(), xs[0] + xs[2] + h, xs[0] * xs[2]]
  return [xs[0] + (xs[1] if len(xs) > 1 else 1)] + [xs[0] * 2] * (case.kind == "cummax")

def _sequential(case:Case, xs:list[Tensor]) -> tuple[Callable[[], list[Tensor]], float]:
  """One jitted step per element. Only the first LOOP_STEPS are run, and the time is scaled to the whole length."""
  n = case.shape[case.axis]
  steps, xs = min(n, LOOP_STEPS), [x.transpose(0, case.axis)[:LOOP_STEPS].clone().realize() for x in xs]
  out, state = xs[-1].clone().realize(), xs[-1][0].clone().realize()
  updates: dict[str, Callable[..., Tensor]] = {"cumsum": Tensor.add, "affine": lambda h, a, b: a * h + b, "matmul": Tensor.matmul}
  @TinyJit
  def step(t:Any) -> None: out[t].assign(state.assign(updates[case.kind](state, *[x[t] for x in xs]))).realize()
  def run() -> list[Tensor]:
    state.assign(xs[-1][0]).realize()
    for t in range(1, steps): step(Variable("t", 1, steps - 1).bind(t))
    return [out.transpose(0, case.axis)]
  return run, n / steps

def build(case:Case, contender:str, arrays:list[np.ndarray], plan:dict[str, int]|None=None) -> tuple[Callable[[], list[Tensor]], float]|None:
  """A function that computes the case, and the factor that scales its time. None if this contender sits it out."""
  if contender == "stock" and case.kind in MATMULS:
    if math.prod(case.shape) > 2**31: return None
  elif contender.startswith("stock"):
    quadratic = math.prod(case.shape) * (case.bins or case.shape[case.axis]) > 2**28
    if case.kind not in (*CUMULATIVE, "pairwise", "scatter_reduce", "argsort", "multiply-add") or case.reverse or case.grad: return None
    if math.prod(case.shape) > 2**24 or (quadratic and case.kind not in ("cumsum", "cumprod", "multiply-add")): return None  # half a minute a call
  if contender == "memory limit" and case.kind not in (*CUMULATIVE, "affine"): return None
  if contender == "tinygrad loop" and (case.kind not in ("cumsum", "affine", "matmul") or case.reverse or case.grad): return None
  if contender == "Tensor.scan" and case.kind not in _IN_ORDER: return None
  xs = [_argument(a, contender) for a in arrays]
  if case.kind in _model.KINDS: program, xs = _language_model(case, *xs[1:]), xs[:1]
  else: program = _IN_ORDER[case.kind] if contender == "Tensor.scan" else _program(case)
  # the tree rewires no op
  if contender == "first patch" and case.kind == "cumprod": program = functools.partial(Tensor.associative_scan, fn=Tensor.mul, axis=case.axis)
  to_program_cache.clear()
  schedule_cache.clear()
  if contender == "tinygrad loop": return _sequential(case, xs)
  def compute(*xs:Tensor, length:Any=None) -> list[Tensor]:
    if length is not None: xs = tuple(x.shrink_to(tuple(length if size == LONGEST else size for size in x.shape)) for x in xs)
    ys = _memory_limit(case, *xs) if contender == "memory limit" else _results(program, case.grad, *xs)
    Tensor.realize(*ys)
    return ys
  if plan is not None: compute = _with_plan(compute, plan)
  # a result whose size depends on the data cannot be jitted
  call = compute if contender.endswith("eager") or case.kind in ("masked_select", "nonzero") else TinyJit(compute)
  def run(wait:bool=True) -> list[Tensor]:
    ys = call(*xs, length=Variable("length", 1, LONGEST).bind(LENGTH)) if contender == "Variable" else call(*xs)
    if wait: Device.default.synchronize()
    return ys
  return run, 1

def _with_plan(compute:Callable[..., list[Tensor]], changes:dict[str, Any]) -> Callable[..., list[Tensor]]:
  from tinygrad.schedule.scan import plan as plans
  def changed(scan:Any, *args:Any, choose:Any=plans.choose) -> Any:
    plan = choose(scan, *args)._replace(**changes | ({"vectors": plans.Vectors[changes["vectors"]]} if "vectors" in changes else {}))
    return plans._in_blocks(plan, plans._Extent.of(scan)) if plan.block else plan
  def call(*xs:Tensor) -> list[Tensor]:
    with mock.patch.object(plans, "choose", changed), Context(SCACHE=0): return compute(*xs)
  return call

def counters() -> tuple[int, int]:
  """Kernels launched, and bytes held. TinyJit holds all that a call needs, so the bytes after one are its peak."""
  gc.collect()
  return GlobalCounters.kernel_count, GlobalCounters.mem_used
