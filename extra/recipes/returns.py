"""Discounted returns and generalized advantage estimation. Time is axis 0, and `dones[t]` says that an episode ended with step t."""
from tinygrad import Tensor, dtypes

def discounted_returns(rewards:Tensor, dones:Tensor, gamma:float, bootstrap:Tensor|float=0.) -> Tensor:
  """G[t] = rewards[t] + gamma*G[t+1] within an episode. `bootstrap` stands for G after the last step."""
  if rewards.shape != dones.shape: raise ValueError(f"rewards have shape {rewards.shape} but dones have {dones.shape}")
  def join(later:tuple[Tensor, ...], here:tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    ended, discount, total = here
    # a where and not a zero discount, since 0*inf would carry a NaN into the episode before
    return ended | later[0], discount * later[1], ended.where(total, total + discount * later[2])
  rewards = rewards if rewards.is_floating_point() else rewards.float()
  discounts = rewards.const_like(gamma, dtypes.float if rewards.element_size() < 4 else rewards.dtype)  # half would round gamma
  leaves = dones.bool(), discounts, rewards
  return Tensor.associative_scan(leaves, join, reverse=True, initial=(False, 1, bootstrap))[2]

def gae(rewards:Tensor, values:Tensor, dones:Tensor, gamma:float, lam:float) -> Tensor:
  """The advantage of each step. `values` has one more row than `rewards`: the value of the state after the last step."""
  if values.shape != (expected := (rewards.shape[0] + 1, *rewards.shape[1:])): raise ValueError(f"values have shape {values.shape}, not {expected}")
  return discounted_returns(rewards + dones.bool().where(0, gamma * values[1:]) - values[:-1], dones, gamma * lam)

if __name__ == "__main__":
  rewards, dones = Tensor([1, 1, 1, 1, float("inf"), 1]), Tensor([0, 0, 1, 0, 1, 0])
  print("rewards", rewards.tolist(), "\ndones  ", dones.tolist(), "\nreturns", discounted_returns(rewards, dones, .5, bootstrap=8).tolist())
