"""The dynamic programs and simulations in torch, as Python loops whose steps are as wide as they can be."""
import math
from typing import Any, Callable
import torch
from extra.benchmark._cases import BEAMS, ELO_RATE, ESCAPE_STEPS, Case

pad = torch.nn.functional.pad

def _ctc(logits:Any, targets:Any) -> Any:
  lengths = [[x.shape[1]] * len(x) for x in (logits, targets)]
  return torch.nn.functional.ctc_loss(logits.log_softmax(2).transpose(0, 1), targets, *lengths, reduction="none")

def _rnnt(log_probs:Any, targets:Any) -> Any:
  emitted = pad(log_probs[:, :, :-1].gather(3, targets[:, None, :, None].expand(-1, log_probs.shape[1], -1, 1))[..., 0], (1, 0)).cumsum(2)
  above = emitted[:, 0] + log_probs[:, 0, :, 0]
  for sums, waits in zip(emitted[:, 1:].unbind(1), log_probs[:, 1:, :, 0].unbind(1)): above = (above - sums).logcumsumexp(1) + sums + waits
  return -above[:, -1]

def _dtw(cost:Any) -> Any:
  above, *sums = cost.cumsum(2).unbind(1)
  for total, own in zip(sums, cost[:, 1:].unbind(1)):
    above = (above.minimum(pad(above[:, :-1], (1, 0), value=math.inf)) + own - total).cummin(1)[0] + total
  return above[:, -1]

def _edit_distance(a:Any, b:Any) -> Any:
  above = b.new_zeros(len(b), b.shape[1] + 1)
  for symbol in a.unsqueeze(2).unbind(1):
    above = torch.cat([above[:, :1] + 1, above[:, :-1] - (symbol == b).long()], 1).minimum(above + 1).cummin(1)[0]
  return above[:, -1] + b.shape[1]

def _beam_search(table:Any, start:Any, steps:int) -> Any:
  scores, tokens = pad(table.new_zeros(len(start), 1), (0, BEAMS - 1), value=-math.inf), start[:, None].expand(-1, BEAMS)
  choices, found, beam = [], [], torch.arange(BEAMS, device=start.device).expand_as(tokens)
  for _ in range(steps):
    scores, picks = (scores[..., None] + table[tokens]).flatten(1).topk(BEAMS)
    choices.append((picks // len(table), tokens := picks % len(table)))
  for parents, tokens in reversed(choices):
    found.append(tokens.gather(1, beam))
    beam = parents.gather(1, beam)
  return torch.stack(found[::-1], 2), scores

def _particle_filter(cloud:Any, observations:Any) -> Any:
  means, count = [], cloud.shape[1]
  for seen in observations.unsqueeze(2).unbind(1):
    weights = (-(cloud - seen).square() / 2).softmax(1)
    means.append((weights * cloud).sum(1))
    teeth = (weights.cumsum(1) * count - torch.rand_like(seen)).ceil().long().clamp(max=count)
    parents = teeth.new_zeros(len(teeth), count + 1).scatter_add_(1, teeth, torch.ones_like(teeth))[:, :-1].cumsum(1)
    cloud = cloud.gather(1, parents.clamp(max=count - 1)) + torch.randn_like(cloud)
  return torch.stack(means, 1)

def _elo(players:Any, scores:Any, ratings:Any) -> Any:
  """On Python floats, which is faster than any op of torch's on so few values."""
  table = ratings.tolist()
  for (a, b), score in zip(players.tolist(), scores.tolist()):
    change = ELO_RATE * (score - 1 / (1 + math.exp(table[b] - table[a])))
    table[a] += change
    table[b] -= change
  return ratings.new_tensor(table)

def _escape(rates:Any) -> Any:
  x, steps = torch.zeros_like(rates), torch.zeros_like(rates)
  for _ in range(ESCAPE_STEPS):
    if not (runs := x < 10).any(): break
    x, steps = torch.where(runs, x + rates * (1 + x * x), x), steps + runs
  return steps

def programs(case:Case) -> dict[str, Callable[..., Any]]:
  return {"ctc": _ctc, "rnnt": _rnnt, "dtw": _dtw, "edit distance": _edit_distance, "elo": _elo, "particle filter": _particle_filter,
          "beam search": lambda table, start: _beam_search(table, start, case.shape[1]), "while_loop": _escape}
