"""Mamba-2's block: a convolution, and gated linear attention with one gate for each head and step."""
from tinygrad import Tensor, nn
from .linear_attention import gated_linear_attention
from .mamba import MambaState, _dtype, _widen, causal_conv, initial_dt_bias

class Mamba2Block:
  """The weights have the names and shapes of transformers' Mamba2Mixer, so its state dict loads. Each group of heads shares B and C."""
  def __init__(self, dim:int, state:int=128, expand:int=2, kernel:int=4, head_dim:int=64, groups:int=1, eps:float=1e-5):
    self.width, self.heads, self.groups, self.state, self.eps = expand * dim, expand * dim // head_dim, groups, state, eps
    if self.width % head_dim or self.heads % groups: raise ValueError(f"a width of {self.width} does not make {groups=} of heads of {head_dim}")
    channels = self.width + 2 * groups * state
    self.in_proj, self.out_proj = nn.Linear(dim, self.width + channels + self.heads, bias=False), nn.Linear(self.width, dim, bias=False)
    self.conv1d, self.norm = nn.Conv1d(channels, channels, kernel, groups=channels), {"weight": Tensor.ones(self.width)}
    self.dt_bias, self.A_log, self.D = initial_dt_bias(self.heads), Tensor.arange(1., self.heads + 1).log().clone(), Tensor.ones(self.heads)

  def __call__(self, x:Tensor, *, starts:Tensor|None=None) -> Tensor: return self.run(x, starts=starts)[0]

  def run(self, x:Tensor, state:MambaState|None=None, *, starts:Tensor|None=None) -> tuple[Tensor, MambaState]:
    """Goes on from `state`, and returns the last one too. Its `ssm` is (batch, heads, state, head_dim)."""
    if x.ndim != 3 or x.shape[-1] != self.in_proj.weight.shape[1]:
      raise ValueError(f"x must have shape (batch, length, {self.in_proj.weight.shape[1]}), got {x.shape}")
    dtype = _dtype(x, self.D, *nn.state.get_parameters([self.in_proj, self.conv1d, self.norm, self.out_proj]))
    conv, ssm = state or (None, None)
    # each layer promotes its weights to its input's dtype
    x, A_log = _widen(x, self.A_log)
    gate, mixed, dt = self.in_proj(x).split([self.width, int(self.conv1d.weight.shape[0]), self.heads], dim=-1)
    mixed, conv = causal_conv(mixed, self.conv1d.weight[:, 0], self.conv1d.bias, conv, starts=starts)
    u, B, C = mixed.silu().split([self.width, self.groups * self.state, self.groups * self.state], dim=-1)
    u, dt = _in_heads(u, self.heads), _in_heads((dt + self.dt_bias).softplus(), self.heads)
    log_gate = -A_log.exp()[:, None, None] * dt
    y, ssm = gated_linear_attention(_in_heads(C, self.groups), _in_heads(B, self.groups), u * dt, log_gate, ssm, starts=starts)
    y = (y + u * self.D[:, None, None]).transpose(1, 2).flatten(2)
    return self.out_proj(self._normalized(y * gate.silu())).cast(dtype), MambaState(conv, ssm)

  def _normalized(self, y:Tensor) -> Tensor:
    y = y.unflatten(2, (self.groups, self.width // self.groups))
    return (y * (y.square().mean(-1, keepdim=True) + self.eps).rsqrt()).flatten(2) * self.norm["weight"]

def _in_heads(x:Tensor, heads:int) -> Tensor: return x.unflatten(2, (heads, int(x.shape[2]) // heads)).transpose(1, 2)
