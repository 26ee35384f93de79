"""Checks the contenders on one case, then times them in turns."""
import atexit, functools, math, os, pathlib, shutil, sys, tempfile
from dataclasses import dataclass
from typing import Any, Sequence
import numpy as np
from extra._stack import UNTIL
from extra.benchmark._cases import NARROW, TOLERANCES, Case
from extra.benchmark._worker import Worker
from extra.export import stage
from extra.vendor import _ROOT, _STOCK, _stock, _write_tree

PEERS = ("torch", "torch chunked", "torch in place", "jax op", "associative_scan", "lax.scan", "lax.scan by diagonals", "lax.scan by bits")

@dataclass
class Result:
  first: float   # seconds, with nothing compiled
  kernels: int
  memory: int    # bytes beyond the inputs
  steady: float = math.inf

@functools.cache
def worker(name:str) -> Worker:
  on_cpu = os.environ["DEV"].startswith("CPU")
  if name == "torch": return Worker("torch", _ROOT, **({"CUDA_VISIBLE_DEVICES": ""} if on_cpu else {}))
  if name == "jax":
    return Worker("jax", _ROOT, XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION=".4",
                  JAX_DEFAULT_MATMUL_PRECISION="float32", JAX_PLATFORMS="cpu" * on_cpu)
  if name == "cupy": return Worker("cupy", _ROOT)
  if name == "first patch": return Worker("tinygrad", _first_patch())
  if name.startswith("CC="): return Worker("tinygrad", _ROOT, CC=name.removeprefix("CC="))
  return Worker("tinygrad", _STOCK if name == "stock" else _ROOT, **({"NUM_CPU_THREADS": "1"} if name == "one thread" else {}))

def _first_patch() -> pathlib.Path:
  atexit.register(shutil.rmtree, tree := pathlib.Path(tempfile.mkdtemp()).resolve(), ignore_errors=True)
  _write_tree(tree, stage(_stock(), UNTIL["tree"], upstream_layout=False))
  return tree

def worker_for(contender:str) -> Worker:
  if contender in (*PEERS, "reference"): return worker("torch" if contender.startswith(("torch", "reference")) else "jax")
  if contender in ("one thread", "first patch", "cupy") or contender.startswith("CC="): return worker(contender)
  return worker("stock" if contender.startswith("stock") else "ours")

def _check(case:Case, contender:str, got:list[np.ndarray], want:list[np.ndarray]) -> None:
  if contender == "tinygrad loop": want = [want[0][tuple(map(slice, got[0].shape))]]
  # a peer is held to less: a float32 loop drifts over millions of steps
  tolerance = max(5e-2 if contender in NARROW else 2e-2 if contender in PEERS else 1e-3, TOLERANCES.get(case.kind, 0))
  if case.kind == "multinomial": got, want = ([np.quantile(draws, np.linspace(.1, .9, 9))] for draws in (got[0], want[0]))
  for g, w in zip(got, want, strict=True):
    if g.shape != w.shape or not np.abs(g - w).max() <= (tolerance * np.abs(w).max() if w.dtype.kind == "f" else 0):
      raise AssertionError(f"{contender} is wrong on {case}")

def race(case:Case, contenders:Sequence[str], rounds:int, plans:dict[str, dict[str, Any]]|None=None) -> dict[str, Result]:
  """Contenders that have no form of the case are left out. `plans` overrides fields of the plan, by contender."""
  def progress(text:str) -> None: print(f"\r\033[K{text}" if sys.stderr.isatty() else text + "\n" * bool(text), end="", file=sys.stderr, flush=True)
  progress(f"{case}: checking")
  want, results = worker_for("reference")("start", case, "reference")[3], {}
  for name in contenders:
    if (started := worker_for(name)("start", case, name, **({"plan": plans[name]} if plans and name in plans else {}))) is None: continue
    if name != "memory limit": _check(case, name, started[3], want)
    results[name] = Result(*started[:3])
  progress(f"{case}: timing")
  # in turns, so that a slow spell of the machine hits everyone. a contender that takes long, and far longer than the best, gets one turn
  for _ in range(rounds):
    for name, result in results.items():
      if max(.3, 3 * min(r.steady for r in results.values())) < result.steady < math.inf: continue
      result.steady = min(result.steady, worker_for(name)("time", name, .06))
  for name in ("reference", *contenders): worker_for(name)("clear")
  progress("")
  return results
