"""Sends scatters to one plan, and makes their inputs."""
import contextlib
from unittest import mock
import numpy as np
import torch
from tinygrad import Context, Device
from tinygrad.schedule.index import plan
from tinygrad.schedule.index.plan import Split
from test.scan_helpers import has_local

REDUCTIONS = ["sum", "prod", "mean", "amax", "amin"]
SPLITS = {"lanes": Split(2), "strips": Split(2, strips=2), "chunks": Split(2, chunks=3, streams=2), "ranges": Split(2, ranges=3),
          "idling ranges": Split(2, ranges=4, idles=True)}

def plans(): return ["one-hot", "runs", "searched runs"] if has_local() else ["one-hot", *SPLITS]

def fitted(split, node):
  """Keeps to what every split must."""
  inner = node.shape[node.arg.axis+1:]
  if not inner or inner[0] % split.strips: split = split._replace(strips=1)
  if not Device.default.renderer.has_threads: split = split._replace(workers=1)
  return split._replace(chunks=1, streams=1, idles=False) if node.arg.op.name == "STORE" else split

@contextlib.contextmanager
def forced(name):
  """Fails if the plan was never asked for."""
  with contextlib.ExitStack() as stack:
    def patch(attribute, fn): return stack.enter_context(mock.patch.object(plan, attribute, side_effect=fn))
    stack.enter_context(Context(SCACHE=0))
    asked = patch("fuses", lambda node: name == "one-hot" or 0 in node.shape + node.src[-1].shape)
    if name in SPLITS: asked = patch("split", lambda node, *_, **__: fitted(SPLITS[name], node))
    if name.endswith("runs"):
      patch("fuses_on_a_gpu", lambda node: False)
      asked = patch("searches_for_runs", lambda *_: name == "searched runs")
    yield
    assert asked.called, f"nothing took the plan {name!r}"

@contextlib.contextmanager
def forced_sort(form):
  """With "chunks", a CPU splits a lane in three. topk ends in a sort too."""
  def radix(*args, planned=plan.radix): return planned(*args)._replace(chunks=3) if form == "chunks" and not has_local() else planned(*args)
  with Context(SCACHE=0), mock.patch.object(plan, "fuses", lambda _: form == "ranks"), mock.patch.object(plan, "radix", side_effect=radix) as asked:
    with mock.patch.object(plan, "MOST_SELECTED", 0): yield
    assert asked.called == (form != "ranks")

def ids(*shape, low=0, high, seed=0, dtype=np.int32): return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)

# ***** torch, with tinygrad's rules for duplicates and for an index out of range *****

def is_torch(x): return isinstance(x, torch.Tensor)

def _with_spare_bin(x, dim, index):
  spare = torch.zeros_like(x.sum(dim, keepdim=True).to(x.dtype))
  return torch.cat([x, spare], dim), torch.where((index >= 0) & (index < x.shape[dim]), index.long(), x.shape[dim])

def gather(x, dim, index):
  if not is_torch(x): return x.gather(dim, index)
  table, index = _with_spare_bin(x, dim, index)
  return table.gather(dim, index)

def scatter_reduce(x, dim, index, src, reduce, include_self=True):
  if not is_torch(x): return x.scatter_reduce(dim, index, src, reduce, include_self)
  table, index = _with_spare_bin(x, dim, index)
  return table.scatter_reduce(dim, index, src, reduce, include_self=include_self).narrow(dim, 0, x.shape[dim])

def scatter(x, dim, index, src):
  if not is_torch(x): return x.scatter(dim, index, src)
  table, index = _with_spare_bin(x, dim, index)
  for i in range(index.shape[dim]): table = table.scatter(dim, one := index.narrow(dim, i, 1), src.narrow(dim, i, 1)[tuple(map(slice, one.shape))])
  return table.narrow(dim, 0, x.shape[dim])
