"""
Seeded steps of Tensor.scan and readouts of associative scans, with their gradients, against a torch loop in float64.
For a long run: FUZZ_PROGRAMS=2000 python extra/run.py test test/project/test_drawn.py
To repeat one program of it, add -k 'readout-1234]' to that command.
"""
import os
import numpy as np
import pytest
from test.project.drawn_oracle import differences, fair_case, is_well_conditioned, on_tinygrad, on_torch
from test.project.drawn_programs import KINDS, Input, Program, draw

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("FUZZ_PROGRAMS", 30)))

@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_a_loop(kind, seed):
  print(program := draw(kind, seed))  # pytest shows it with any failure
  if (case := fair_case(program, seed)) is None: pytest.skip("ill-conditioned on every input that was tried")
  if wrong := differences(on_tinygrad(program, case.arrays), case.want): pytest.fail("\n".join(wrong), pytrace=False)

@pytest.mark.parametrize("kind", KINDS)
def test_most_programs_have_a_gradient_to_judge(kind):
  cases = [case for seed in range(60) if (case := fair_case(draw(kind, seed), seed))]
  with_gradient = [case for case in cases if any("gradient" in name and np.abs(a).max() > .01 for name, a in case.want.items())]
  assert len(cases) >= 57 and len(with_gradient) >= 40

@pytest.mark.parametrize("gap,fair", [(0, False), (2**-23, False), (.01, True)])
def test_a_near_tie_is_not_judged(gap, fair):
  program = Program("scan", {"x": Input((2,), 0, 2)}, ["results, loss = (), amax(x, 0)"], gradients=["x"], second_order=[], together=True)
  arrays = {"x": np.float32([1, 1 + gap])}
  assert is_well_conditioned(program, arrays, on_torch(program, arrays)) == fair

@pytest.mark.parametrize("got", [[1, 2.01], [1, np.nan], [np.inf, 2], [[1, 2]]])
def test_a_wrong_value_is_reported(got): assert differences({"y": np.array(got)}, {"y": np.array([1., 2])})
