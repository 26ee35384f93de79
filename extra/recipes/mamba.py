"""Mamba's selective scan, and a whole Mamba block around it."""
from tinygrad import Tensor, nn

def affine(left:tuple[Tensor, Tensor], right:tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
  """Composes two steps of h = a*h + b."""
  return left[0] * right[0], right[0] * left[1] + right[1]

def selective_scan(u:Tensor, dt:Tensor, A:Tensor, B:Tensor, C:Tensor, D:Tensor|None=None, state:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """
  Runs h = exp(dt*A)*h + dt*u*B and y = C.h + D*u from `state`, or from zero. Returns y and the last state.

  u and dt are (batch, length, width), A is (width, n), B and C are (batch, length, n), D is (width,) and a state is (batch, width, n).
  """
  # the leaves and the readout are computed inside the scan's loop, so no tensor of h's size is ever stored
  leaves = (dt[..., None] * A).exp(), dt[..., None] * (u[..., None] * B[:, :, None])
  _, h = Tensor.associative_scan(leaves, affine, axis=1, initial=None if state is None else (1, state))
  y = (h * C[:, :, None]).sum(-1)
  return y if D is None else y + u * D, h[:, -1].contiguous()

class MambaBlock:
  """The weights have the names and shapes of transformers' MambaMixer, so its state dict loads."""
  def __init__(self, dim:int, state:int=16, expand:int=2, kernel:int=4, dt_rank:int|None=None):
    width, self.state, self.dt_rank = expand * dim, state, dt_rank or -(-dim // 16)
    self.in_proj, self.out_proj = nn.Linear(dim, 2 * width, bias=False), nn.Linear(width, dim, bias=False)
    self.conv1d = nn.Conv1d(width, width, kernel, groups=width, padding=kernel - 1)
    self.x_proj, self.dt_proj = nn.Linear(width, self.dt_rank + 2 * state, bias=False), nn.Linear(self.dt_rank, width)
    self.A_log, self.D = Tensor.arange(1., state + 1).log().expand(width, state).clone(), Tensor.ones(width)

  def __call__(self, x:Tensor) -> Tensor:
    u, gate = self.in_proj(x).chunk(2, dim=-1)
    u = self.conv1d(u.transpose(1, 2))[..., :x.shape[1]].transpose(1, 2).silu()
    dt, B, C = self.x_proj(u).split([self.dt_rank, self.state, self.state], dim=-1)
    y, _ = selective_scan(u, self.dt_proj(dt).softplus(), -self.A_log.exp(), B, C, self.D)
    return self.out_proj(y * gate.silu())

if __name__ == "__main__":
  Tensor.manual_seed(0)
  block = MambaBlock(64)
  loss = block(Tensor.randn(2, 512, 64)).square().mean()
  gradient = loss.gradient(block.A_log)[0].abs().max()
  print(f"a Mamba block on 2 sequences of 512: mean square output {loss.item():.5f}, largest gradient of A_log {gradient.item():.2e}")
