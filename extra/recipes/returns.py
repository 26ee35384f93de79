"""Discounted returns and generalized advantage estimation. Time is axis 0, and `dones[t]` says that an episode ended with step t."""
from tinygrad import Tensor, dtypes
from tinygrad.dtype import DType, least_upper_dtype, strong_dtype
from tinygrad.uop.ops import sint, srender, ssimplify

def _dtype(*xs:Tensor|float|None) -> DType:
  """The float dtype that the tensors among `xs` promote to."""
  return strong_dtype(least_upper_dtype(dtypes.weakfloat, *[x.dtype for x in xs if isinstance(x, Tensor)]))

def _wide(*xs:Tensor|float|None) -> DType: return least_upper_dtype(_dtype(*xs), dtypes.float32)

def _check_shape(name:str, x:Tensor, rewards:Tensor, more_rows:int=0) -> None:
  def show(shape:tuple[sint, ...]) -> str: return f"({', '.join(map(srender, shape))})"
  if rewards.ndim == 0 and more_rows: raise ValueError("rewards must have an axis of steps")
  wanted = (rewards.shape[0] + more_rows, *rewards.shape[1:]) if more_rows else rewards.shape
  # equal sizes may be different expressions of a Variable
  if x.ndim != len(wanted) or not all(ssimplify(size - other) == 0 for size, other in zip(x.shape, wanted)):
    raise ValueError(f"rewards have shape {show(rewards.shape)}, so {name} must have {show(wanted)}, got {show(x.shape)}")

def discounted_returns(rewards:Tensor, dones:Tensor, gamma:float, bootstrap:Tensor|float=0.) -> Tensor:
  """G[t] = rewards[t] + gamma*G[t+1] within an episode. `bootstrap` stands for G after the last step."""
  def join(later:tuple[Tensor, ...], here:tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    ended, discount, total = here
    # a where and not a zero discount, since 0*inf would carry a NaN into the episode before
    return ended | later[0], discount * later[1], ended.where(total, total + discount * later[2])
  _check_shape("dones", dones, rewards)
  wide = rewards.cast(_wide(rewards, bootstrap))
  leaves = dones.bool(), wide.const_like(gamma), wide
  return Tensor.associative_scan(leaves, join, reverse=True, initial=(False, 1, bootstrap))[2].cast(_dtype(rewards))

def gae(rewards:Tensor, values:Tensor, dones:Tensor, gamma:float, lam:float, *,
        truncated:Tensor|None=None, final_values:Tensor|float|None=None) -> Tensor:
  """
  The advantage of each step. `values` has one more row than `rewards`: the value of the state after the last step.

  `truncated[t]` says that a time limit cut the episode after step t, in a state worth `final_values[t]`. `dones[t]` is then not read.
  Both have the shape of `rewards`, or `final_values` is one number.
  """
  _check_shape("values", values, rewards, more_rows=1)
  _check_shape("dones", dones, rewards)
  if (truncated is None) != (final_values is None): raise ValueError("truncated and final_values must be given together")
  dtype, wide = _dtype(rewards, values), _wide(rewards, values, final_values)
  rewards, values, ends = rewards.cast(wide), values.cast(wide), dones.bool()
  following = ends.where(0, values[1:])
  if truncated is not None and final_values is not None:
    final = final_values.cast(wide) if isinstance(final_values, Tensor) else rewards.const_like(final_values)
    _check_shape("truncated", truncated, rewards)
    if final.ndim: _check_shape("final_values", final, rewards)
    following, ends = truncated.bool().where(final, following), ends | truncated.bool()
  return discounted_returns(rewards + gamma * following - values[:-1], ends, gamma * lam).cast(dtype)

if __name__ == "__main__":
  rewards, dones = Tensor([1, 1, 1, 1, float("inf"), 1]), Tensor([0, 0, 1, 0, 1, 0])
  print("rewards", rewards.tolist(), "\ndones  ", dones.tolist(), "\nreturns", discounted_returns(rewards, dones, .5, bootstrap=8).tolist())
