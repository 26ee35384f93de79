"""What scheduling and compiling cost."""
import time
from tinygrad import Context, Tensor

def chain_seconds(shape:tuple[int, int], steps:int) -> float:
  x = Tensor.empty(shape)
  for _ in range(steps): x = (x.cumsum(1) - x.mean()).contiguous()
  begin = time.perf_counter()
  with Context(SCACHE=0): x.schedule_linear()
  return time.perf_counter() - begin

def _chunk_of_the_delta_rule(S:Tensor, x:tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
  """Fourteen matmuls. Six of them invert a triangular matrix by squaring."""
  q, k, v, beta = x
  power = -((k * beta) @ k.transpose(-1, -2)).tril(-1)
  inverse = Tensor.eye(int(k.shape[-2])) + power
  for _ in range(3): inverse = inverse + inverse @ (power := power @ power)
  update = inverse @ (v * beta) - inverse @ (k * beta) @ S
  return S + k.transpose(-1, -2) @ update, q @ S + (q @ k.transpose(-1, -2)).tril() @ update

def matmul_step_seconds() -> float:
  """The first call, with gradients. It needs a new process with CCACHE=0."""
  xs, state = [(Tensor.rand(8, 4, 16, size) / 8).realize() for size in (32, 32, 32, 1)], Tensor.zeros(4, 32, 32).realize()
  begin = time.perf_counter()
  y = Tensor.scan(xs, _chunk_of_the_delta_rule, state)[1]
  Tensor.realize(y, *y.square().sum().gradient(*xs))
  return time.perf_counter() - begin
