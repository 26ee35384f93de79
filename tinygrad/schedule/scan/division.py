# A kernel computes both sides of a select in SIMD registers, and some states that it throws away. A CPU must not fault on dividing those.
from tinygrad.dtype import dtypes
from tinygrad.schedule.scan.plan import INT_DIVISIONS
from tinygrad.uop.ops import PatternMatcher, UOp, UPat, graph_rewrite

def _guarded(division:UOp) -> UOp:
  dividend, divisor = division.src
  # a test for zero would fold away under the program's own
  safe = (divisor < 0).where(divisor, divisor.maximum(1)) if divisor.vmin <= 0 <= divisor.vmax else divisor
  if divisor.vmin <= -1 <= divisor.vmax: safe = (dividend.eq(division.dtype.min) & divisor.eq(-1)).where(1, safe)
  return division.replace(src=(dividend, safe))

pm_guard_divisions = PatternMatcher([(UPat(INT_DIVISIONS, dtypes.ints, name="division"), _guarded)])

def guard_divisions(done:UOp) -> UOp: return graph_rewrite(done, pm_guard_divisions, walk=True)
