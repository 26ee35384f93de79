"""A TinyJit that was pickled by stock or by an earlier release still runs. Run as a script, this file writes such a pickle."""
import os, pathlib, pickle, subprocess, sys
import pytest
from tinygrad import Tensor, TinyJit

def step(x): return x.cumsum(0).cummax(0)[0].masked_select(x > 0, 3) + 1

def check(stored, device):
  x = Tensor([0., 2, -1, 4] + [1] * 596, device=device).realize()
  assert pickle.loads(stored)(x).tolist() == [3, 6, 7]

def test_format_1():
  # written with DEV=PYTHON by commit e62e90e
  check(pathlib.Path(__file__).with_name("jit_format_1.pickle").read_bytes(), "PYTHON")

@pytest.mark.parametrize("tree", [".stock", "."])
def test_on_the_cpu(tree, pytestconfig):
  env = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath / tree), "DEV": "CPU"}
  check(subprocess.check_output([sys.executable, "-P", __file__], env=env), "CPU")

if __name__ == "__main__":
  jit = TinyJit(step)
  for _ in range(2): jit(Tensor([1.] * 600).realize())
  pickle.dump(jit, sys.stdout.buffer)
