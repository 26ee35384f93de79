"""A small program for each of the CPU's lowerings, as ARM64 code under emulation: most users have a Mac, and CI has none."""
import numpy as np
import pytest
from tinygrad import Device, Tensor, Variable
from test.index_helpers import forced as forced_scatter, forced_sort, ids, scatter, scatter_reduce
from test.project.arm64 import on_an_m1
from test.loop_helpers import compare_scan, forward_algorithm, gru
from test.matmul_helpers import in_miniature
from test.scan_helpers import add, affine, compare, cumulative, gates, ints, matmul, rotations, segmented, uniform
from test.scan_lowerings import forced
from test.scan_models import READOUTS, attention, attention_inputs, mamba, mamba_inputs

pytestmark = pytest.mark.skipif(Device.DEFAULT != "CPU", reason="needs a CPU")

@pytest.fixture(autouse=True)
def emulated():
  with on_an_m1(): yield

ALONG_AND_ACROSS = pytest.mark.parametrize("shape,axis", [((3, 515), 1), ((131, 19), 0)], ids=["along rows", "across rows"])

@ALONG_AND_ACROSS
@pytest.mark.parametrize("op", ["cumsum", "cummax", "logcumsumexp"])
def test_cumulative(op, shape, axis): compare(cumulative(op, axis), uniform(*shape), order=0)

@ALONG_AND_ACROSS
def test_affine(shape, axis): compare(lambda scan, a, b: scan((a, b), affine, axis, True)[1], gates(*shape), uniform(*shape))

@pytest.mark.parametrize("lowering", ["chunked", "chunked simd", "chunked strided"])
def test_chunks_on_threads(lowering):
  with forced(lowering): compare(lambda scan, x: scan(x, add, 1), uniform(3, 75), order=0)

def test_bool_and_int(): compare(lambda scan, starts, x: scan((starts, x), segmented), uniform(203) > .7, ints(203))

@pytest.mark.parametrize("dtype", ["half", "uint8"])
def test_narrow_types(dtype):
  x = (abs(ints(2, 515)) + np.arange(515) // 4).astype(dtype)
  np.testing.assert_array_equal(Tensor(x).cummax(1)[0].numpy(), np.maximum.accumulate(x, 1))

def test_variable_length_of_an_unaligned_view():
  x = uniform(2000)
  view = Tensor(x).realize()[1:].contiguous().realize()
  y = view[:Variable("n", 1, 1999).bind(777)].cumsum().pad_to(1999)
  np.testing.assert_allclose(y.numpy()[:777], x[1:778].cumsum(dtype=np.float64), atol=1e-4)

def test_matmul():
  with in_miniature(): compare(lambda _, x, w: x @ w.T, uniform(29, 37), uniform(19, 37), order=0)

def test_matrix_product(): compare(lambda scan, x: scan(x, matmul), rotations(9, 4), order=0)

def test_mamba(): compare(mamba, *mamba_inputs(19, 16, 8))
def test_linear_attention(): compare(lambda *args: READOUTS["sum over keys"](*attention(*args)), *attention_inputs())

def test_gru(): compare_scan(gru, uniform(3, 4, 2), uniform(4, 8), uniform(2, 24), uniform(8, 24) / 3)
def test_hmm(): compare_scan(forward_algorithm, uniform(5, 16, 3), uniform(16, 3), uniform(3, 3), order=0)

def test_scatter():
  def program(_, x, index, src): return scatter(x, 0, index, src), scatter_reduce(x, 0, index, src, "sum")
  with forced_scatter("chunks"): compare(program, uniform(37), ids(150, low=-2, high=40), uniform(150), order=0)

def test_sort():
  x = (uniform(2, 300) * 9).round()
  with forced_sort("chunks"): np.testing.assert_array_equal(Tensor(x).argsort().numpy(), np.argsort(x, kind="stable"))
