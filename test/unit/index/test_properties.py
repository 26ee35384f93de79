"""Seeded draws of shapes, indices and thread counts, against torch. The sizes lie on both sides of each threshold in the plan."""
import numpy as np
import pytest
from tinygrad import Context, getenv
from tinygrad.schedule.index import plan
from tinygrad.schedule.kernel.machine import LINE_FLOATS, WORK_PER_THREAD
from tinygrad.uop.one_hot import LONGEST_CHAIN
from test.index_helpers import gather, scatter_reduce
from test.scan_helpers import compare, same, to_tensor, uniform

def both_sides(at, past, *rest): return [(*at, *rest), (*past, *rest)]

THREADED = 2 * WORK_PER_THREAD
# (bins, picks, outer, inner)
EDGES = [*both_sides((512, 512), (512, 513), 1, 1), *both_sides((plan.FEW, 70_000), (plan.FEW + 1, 70_000), 1, 1),
         *both_sides((9, LONGEST_CHAIN), (9, LONGEST_CHAIN + 1), 2, 3), *both_sides((300, plan.LONG_SUM - 1), (300, plan.LONG_SUM), 1, 1),
         *both_sides((plan.FEW_ON_A_GPU, 5000), (plan.FEW_ON_A_GPU + 1, 5000), 1, 1),
         *both_sides((plan.SMALL_TABLE, 2000), (plan.SMALL_TABLE + 1, 2000), 1, 1),
         *both_sides((plan.LARGE_TABLE, 99), (plan.LARGE_TABLE + 1, 99), 1, 1),
         *both_sides((99, THREADED - 1), (99, THREADED), 1, 1), *both_sides((THREADED // 2, THREADED), (THREADED // 2 + 1, THREADED), 1, 1),
         *[(20_001, 20_000, 1, inner) for inner in (LINE_FLOATS - 1, LINE_FLOATS, 2 * LINE_FLOATS)]]

def drawn_index(rng, bins, shape):
  match rng.choice(["anywhere", "sorted", "equal", "rows"]):
    case "anywhere": index = rng.integers(-2, bins + 2, shape)
    case "sorted": index = np.sort(rng.integers(0, bins, shape), 1)
    case "equal": index = np.full((1, 1, 1), rng.integers(bins))
    case "rows": index = rng.integers(-2, bins + 2, (1, shape[1], 1))
  return index.astype(np.int32)

@pytest.mark.parametrize("seed", range(getenv("EXAMPLES", 1)))
@pytest.mark.parametrize("bins,picks,outer,inner", EDGES)
class TestEdges:
  @pytest.mark.parametrize("reductions", [["sum", "mean"], ["prod", "amax", "amin"]], ids=["adding", "others"])
  def test_reductions_and_gather(self, bins, picks, outer, inner, seed, reductions):
    rng, shape = np.random.default_rng([seed, bins, picks, inner, len(reductions)]), (outer, picks, inner)
    reduce = rng.choice(reductions)
    include_self = bool(rng.integers(2))
    def program(_, x, i, src): return scatter_reduce(x, 1, i.expand(shape), src, reduce, include_self), gather(x, 1, i.expand(shape))
    # a product of signs stays in range
    src = np.sign(uniform(*shape)) if reduce == "prod" else uniform(*shape, low=0)
    with Context(NUM_CPU_THREADS=int(rng.choice([2, 3, 4]))): compare(program, uniform(outer, bins, inner), drawn_index(rng, bins, shape), src)

  def test_overwrite(self, bins, picks, outer, inner, seed):
    rng, shape = np.random.default_rng([seed + 1, bins, picks, inner]), (outer, picks, inner)
    x, index, src = uniform(outer, bins, inner), drawn_index(rng, bins, shape), uniform(*shape, seed=1)
    want = np.pad(x, ((0, 0), (0, 1), (0, 0)))
    np.put_along_axis(want, np.broadcast_to(np.where((index >= 0) & (index < bins), index, bins), shape), src, 1)
    with Context(NUM_CPU_THREADS=int(rng.choice([2, 3, 4]))):
      same(to_tensor(x).scatter(1, to_tensor(index).expand(shape), to_tensor(src)), want[:, :bins])
