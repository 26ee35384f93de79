"""Mamba's selective scan, and a whole Mamba block around it."""
import math
from typing import Any, NamedTuple
from tinygrad import Tensor, dtypes, nn
from tinygrad.dtype import DType, least_upper_dtype, strong_dtype
from tinygrad.uop.ops import resolve, sint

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

def _flags(starts:Tensor, batch:sint, length:sint) -> Tensor:
  if not isinstance(starts, Tensor): raise TypeError(f"starts must be a tensor, got {type(starts).__name__}")
  if starts.ndim != 2 or starts.shape[0] not in (1, batch) or resolve(starts.shape[1] != length):
    raise ValueError(f"starts must have shape (batch, length) = {(batch, length)}, got {starts.shape}")
  return starts.bool()

def affine(left:tuple[Tensor, Tensor], right:tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
  """Composes two steps of h = a*h + b."""
  return left[0] * right[0], right[0] * left[1] + right[1]

def selective_scan(u:Tensor, dt:Tensor, A:Tensor, B:Tensor, C:Tensor, D:Tensor|None=None, state:Tensor|None=None, *,
                   starts:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """
  Runs h = exp(dt*A)*h + dt*u*B and y = C.h + D*u from `state`, or from zero. Returns y and the last state.

  u and dt are (batch, length, width), A is (width, n), B and C are (batch, length, n), D is (width,) and a state is (batch, width, n).
  `starts` is (batch, length), and h is zero before each step at which it is true.
  """
  if any(x.ndim != 3 for x in (u, B, C)): raise ValueError(f"u, B and C must have 3 axes, got {u.shape}, {B.shape} and {C.shape}")
  _check_axes(u=(u, "batch, length, width"), dt=(dt, "batch, length, width"), A=(A, "width, n"), B=(B, "batch, length, n"),
              C=(C, "batch, length, n"), D=(D, "width"), state=(state, "batch, width, n"))
  if u.shape[1] == 0: raise ValueError(f"u must have at least one step, got {u.shape}")
  y_dtype, state_dtype = _dtype(u, dt, B, C, D), _dtype(u, dt, B, state)
  u, dt, A, B, C, D, state = _widen(u, dt, A, B, C, D, state)
  # the leaves and the readout are computed inside the scan's loop, so no tensor of h's size is ever stored
  decay = (dt[..., None] * A).exp()
  if starts is not None: decay = _flags(starts, *u.shape[:2])[..., None, None].where(0, decay)
  leaves = decay, dt[..., None] * (u[..., None] * B[:, :, None])
  _, h = Tensor.associative_scan(leaves, affine, axis=1, initial=None if state is None else (1, state))
  y = (h * C[:, :, None]).sum(-1)
  return (y if D is None else y + u * D).cast(y_dtype), h[:, -1].cast(state_dtype).contiguous()

def causal_conv(x:Tensor, weight:Tensor, bias:Tensor|None=None, state:Tensor|None=None, *, starts:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """
  Convolves each channel of x (batch, length, width) with its row of `weight` (width, kernel), whose last tap is on the present step.
  A state is the inputs before x, as (batch, kernel-1, width). Returns the result and the last state.
  """
  def step(earlier:list[Tensor], now:dict[str, Tensor]) -> tuple[list[Tensor], Tensor]:
    window = [*[now["start"].where(0, part) if "start" in now else part for part in earlier], now["x"]]
    return window[1:], sum((part * taps[i] for i, part in enumerate(window)), now["x"].const_like(0) if bias is None else bias)
  if x.ndim != 3 or weight.ndim != 2 or weight.shape[0] != x.shape[2]:
    raise ValueError(f"x must be (batch, length, width) and weight (width, kernel), got {x.shape} and {weight.shape}")
  shape = (x.shape[0], weight.shape[1] - 1, x.shape[2])
  if state is not None and state.shape != shape: raise ValueError(f"the convolution's state must have shape {shape}, got {state.shape}")
  y_dtype, state_dtype = _dtype(x, weight, bias), _dtype(x, state)
  x, taps, bias, state = _widen(x, weight.T, bias, Tensor.zeros(shape, dtype=x.dtype, buffer=False) if state is None else state)
  steps = {"x": x} if starts is None else {"x": x, "start": _flags(starts, *x.shape[:2])[..., None]}
  last, y = Tensor.scan(steps, step, [state[:, i] for i in range(shape[1])], axis=1)
  return y.cast(y_dtype), (Tensor.stack(*last, dim=1) if last else state).cast(state_dtype)

def initial_dt_bias(count:int) -> Tensor:
  """Its softplus is log-uniform from .001 to .1."""
  dt = Tensor.uniform(count, low=math.log(.001), high=math.log(.1), dtype=dtypes.float32).exp()
  return (dt.exp() - 1).log().cast(dtypes.default_float).contiguous()

class MambaState(NamedTuple):
  """What a block needs to go on. It is never narrower than float32."""
  conv: Tensor
  ssm: Tensor

class MambaBlock:
  """The weights have the names and shapes of transformers' MambaMixer, so its state dict loads."""
  def __init__(self, dim:int, state:int=16, expand:int=2, kernel:int=4, dt_rank:int|None=None):
    width, self.state, self.dt_rank = expand * dim, state, dt_rank or -(-dim // 16)
    self.in_proj, self.out_proj = nn.Linear(dim, 2 * width, bias=False), nn.Linear(width, dim, bias=False)
    self.conv1d = nn.Conv1d(width, width, kernel, groups=width, padding=kernel - 1)
    self.x_proj, self.dt_proj = nn.Linear(width, self.dt_rank + 2 * state, bias=False), nn.Linear(self.dt_rank, width)
    self.dt_proj.bias = initial_dt_bias(width)
    self.A_log, self.D = Tensor.arange(1., state + 1).log().expand(width, state).clone(), Tensor.ones(width)

  def __call__(self, x:Tensor, *, starts:Tensor|None=None) -> Tensor: return self.run(x, starts=starts)[0]

  def run(self, x:Tensor, state:MambaState|None=None, *, starts:Tensor|None=None) -> tuple[Tensor, MambaState]:
    """Goes on from `state`, and returns the last one too."""
    if x.ndim != 3 or x.shape[-1] != self.in_proj.weight.shape[1]:
      raise ValueError(f"x must have shape (batch, length, {self.in_proj.weight.shape[1]}), got {x.shape}")
    dtype = _dtype(x, self.D, *nn.state.get_parameters([self.in_proj, self.conv1d, self.x_proj, self.dt_proj, self.out_proj]))
    conv, ssm = state or (None, None)
    # each layer promotes its weights to its input's dtype
    x, A_log = _widen(x, self.A_log)
    u, gate = self.in_proj(x).chunk(2, dim=-1)
    u, conv = causal_conv(u, self.conv1d.weight[:, 0], self.conv1d.bias, conv, starts=starts)
    dt, B, C = self.x_proj(u := u.silu()).split([self.dt_rank, self.state, self.state], dim=-1)
    y, ssm = selective_scan(u, self.dt_proj(dt).softplus(), -A_log.exp(), B, C, self.D, ssm, starts=starts)
    return self.out_proj(y * gate.silu()).cast(dtype), MambaState(conv, ssm)

if __name__ == "__main__":
  Tensor.manual_seed(0)
  block = MambaBlock(64)
  loss = block(Tensor.randn(2, 512, 64)).square().mean()
  gradient = loss.gradient(block.A_log)[0].abs().max()
  print(f"a Mamba block on 2 sequences of 512: mean square output {loss.item():.5f}, largest gradient of A_log {gradient.item():.2e}")
