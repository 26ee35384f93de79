"""Counts from the programs for a GPU, which nothing runs. Set DEV=NULL:CUDA:sm_90, or DEV=NULL:METAL:Apple9 MAX_KERNEL_BUFFERS=31."""
import math, os
from unittest import mock
import pytest
from tinygrad import Context
from tinygrad.engine.realize import estimate_uop
from tinygrad.uop.ops import Ops
from extra.benchmark._cases import Case
from extra.benchmark._counts import Counts
from extra.recipes import linear_attention

DEV = os.environ.get("DEV", "")
pytestmark = pytest.mark.skipif(not DEV.startswith(("NULL:CUDA", "NULL:METAL")), reason="needs a GPU's renderer on the NULL device")

def counted(*args, **kwargs):
  counts = Counts(Case(*args, **kwargs))
  assert counts.local_bytes <= (48 if "CUDA" in DEV else 32) * 2**10
  if "CUDA" in DEV: assert counts.registers.used < 255 and counts.registers.spilled == 0
  return counts

@pytest.mark.parametrize("kind", ["delta", "rwkv7"])
@pytest.mark.parametrize("shape", [(1, 2, 256, 64), (4, 16, 256, 64), (1, 12, 256, 96), (1, 16, 256, 128)])
def test_a_matrix_state_repeats_few_ops_and_stays_in_registers(kind, shape):
  assert (counts := counted(kind, shape)).ops_over_needed <= 3
  if "CUDA" in DEV: assert counts.registers.stack == 0

@pytest.mark.parametrize("kind,size", [("delta", 64), ("delta", 128), ("rwkv7", 96)])
def test_its_gradient_takes_few_launches(kind, size): assert counted(kind, (1, 4, 2048, size), grad=True).launches <= 50

@pytest.mark.parametrize("shape", [(4, 16, 2048, 64), (1, 16, 2048, 128)])
def test_its_gradient_fills_the_cores(shape):
  assert min(math.prod(program.arg.global_size) for program in counted("delta", shape, grad=True).ours) >= 128

@pytest.mark.parametrize("kind,batch,width", [("gru", 16, 20), ("gru", 1, 48), ("gru", 64, 96), ("lstm", 7, 32), ("lstm", 16, 96)])
def test_a_narrow_rnn_takes_few_launches(kind, batch, width): assert counted(kind, (batch, 100, width), grad=True).launches <= 25

@pytest.mark.parametrize("kind,batch,width", [("gru", 16, 256), ("lstm", 1, 300), ("lstm", 32, 1024)])
def test_a_wide_rnn_takes_four_launches_a_step(kind, batch, width): assert counted(kind, (batch, 50, width), grad=True).launches_per_step == 4

@pytest.mark.parametrize("kind", ["cumsum", "cummax", "affine"])
def test_barriers_along_rows(kind): assert counted(kind, (1024, 4096), 1).barriers <= 24

@pytest.mark.parametrize("shape", [(32, 4096, 8), (8, 100, 16), (128, 100, 32)])
def test_an_hmm_has_an_item_for_each_state(shape): assert counted("hmm", shape).states_per_item <= 1

def test_bytes_of_a_sort(): assert counted("argsort", (2**24,)).bytes_over_least <= 20

@pytest.mark.parametrize("picks,bins", [(2**24, 4096), (10**6, 1000)])
def test_bytes_of_a_scatter(picks, bins): assert counted("scatter_reduce", (picks,), bins=bins).bytes_over_least <= 8

@pytest.mark.parametrize("shape", [(4, 16, 2048, 32), (1, 16, 2048, 64), (4, 16, 1000, 80), (16, 8, 512, 96), (4, 16, 2048, 128)])
def test_bytes_of_attention(shape): assert counted("gla", shape, grad=True).bytes_over_least <= 3

@pytest.mark.skipif("CUDA" not in DEV, reason="counts NVIDIA's tensor cores")
@pytest.mark.parametrize("kind,size", [("mamba2", 64), ("delta", 128)])
def test_chunks_run_side_by_side_on_tensor_cores(kind, size):
  with Context(ALLOW_TF32=1), mock.patch.object(linear_attention, "_chunk_size", lambda *_: 64): counts = Counts(Case(kind, (1, 16, 2048, size)))
  ops = {call: n * estimate_uop(call).ops for call, n in counts.calls.items()}
  on_tensor_cores = [n for call, n in ops.items() if any(u.op is Ops.WMMA for u in call.src[0].src[1].src)]
  assert counts.launches <= 25 and sum(on_tensor_cores) > sum(ops.values()) / 2
