"""A bootstrap particle filter, which resamples systematically at every step."""
import math
from typing import Callable, NamedTuple
from tinygrad import Tensor, dtypes
from tinygrad.dtype import least_upper_dtype, least_upper_float

class Filtered(NamedTuple):
  log_likelihood: Tensor  # (batch,)
  means: Tensor           # (batch, length, ...): of the state, given the observations so far. 0 past the end of a sequence
  particles: Tensor       # that predict the next step. pass them on to continue

def systematic_resample(weights:Tensor) -> Tensor:
  """Indices (batch, count) that hold each particle as often as its share of `weights` (batch, count) says, to within one."""
  count = int(weights.shape[1])
  mass = weights.cast(least_upper_dtype(weights.dtype, dtypes.float32)).cumsum(1)
  # one draw places a comb with equal gaps. this many of its teeth come before the end of each particle
  teeth = (mass / mass[:, -1:] * count - mass[:, :1].rand_like()).ceil().int()
  teeth = (mass < mass[:, -1:]).where(teeth, count)
  return teeth.const_like(0).scatter_reduce(1, teeth, teeth.const_like(1), "sum").cumsum(1)

def particle_filter(move:Callable[[Tensor], Tensor], log_likelihood:Callable[[Tensor, Tensor], Tensor], particles:Tensor, observations:Tensor,
                    lengths:Tensor|None=None) -> Filtered:
  """
  `particles` (batch, count, ...) are draws of the first state, and `move(particles)` draws the next. `log_likelihood(particles, observation)`
  is (batch, count), for one step of `observations` (batch, length, ...). A step that no particle explains gives -inf, and keeps them all.
  """
  if particles.ndim < 2 or observations.ndim < 2 or particles.shape[0] != observations.shape[0] or particles.shape[1] == 0:
    raise ValueError(f"expected shapes (batch, count, ...) and (batch, length, ...), got {particles.shape} and {observations.shape}")
  batch, count, length = map(int, (*particles.shape[:2], observations.shape[1]))
  if lengths is not None and (lengths.shape != (batch,) or not dtypes.is_int(lengths.dtype)):
    raise ValueError(f"lengths must be integers of shape {(batch,)}, got {lengths.dtype} of shape {lengths.shape}")
  dtype = least_upper_float(least_upper_dtype(particles.dtype, observations.dtype))
  wide = least_upper_dtype(dtype, dtypes.float32)
  def along(x:Tensor) -> Tensor: return x.reshape(x.shape + (1,) * (particles.ndim - x.ndim))

  def step(cloud:Tensor, x:tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    observation, is_live = x
    if (scores := log_likelihood(cloud, observation)).shape != (batch, count):
      raise ValueError(f"log_likelihood gives shape {scores.shape}, not {(batch, count)}")
    peak = scores.max(1, keepdim=True).detach()
    weights = (is_live & (peak > -math.inf)).where(scores - peak, 0).exp()
    total = weights.sum(1, keepdim=True)
    mean = along(is_live).where((along(weights) * cloud).sum(1, keepdim=True) / along(total), 0).squeeze(1)
    moved = move(cloud.gather(1, along(systematic_resample(weights)).expand(cloud.shape)))
    return along(is_live).where(moved, cloud), (is_live.where(peak + (total / count).log(), 0), mean)

  live = (Tensor.arange(length) < (length if lengths is None else lengths[:, None])).expand(batch, length).unsqueeze(2)
  last, (terms, means) = Tensor.scan((observations.cast(wide), live), step, particles.cast(wide), axis=1, redraw=True)
  return Filtered(terms.sum((1, 2)).cast(dtype), means.cast(dtype), last.cast(dtype))

if __name__ == "__main__":
  Tensor.manual_seed(0)
  walk = Tensor.randn(1, 50).cumsum(1).realize()
  seen = (walk + 2 * walk.randn_like()).realize()
  means = particle_filter(lambda x: x + x.randn_like(), lambda x, y: -(x - y[:, None]).square() / 8, Tensor.randn(1, 1000), seen).means
  print(f"mean error of the observations {(seen - walk).abs().mean().item():.2f}, and of the filter {(means - walk).abs().mean().item():.2f}")
