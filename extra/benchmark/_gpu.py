"""Checks and times a GPU, beside the libraries that are already installed. A row that fails does not stop the others."""
import importlib.util, os, subprocess, sys, time
from typing import Any, NamedTuple
import numpy as np
from extra.benchmark._cases import Case, inputs
from extra.benchmark._numpy import reference
from extra.benchmark._race import worker, worker_for
from extra.vendor import _ROOT

SECONDS = 450       # in all. a call that is still running then is ended
OUR_SECONDS, PEER_SECONDS = 90, 25  # for one call
LONGEST_LOOP = 2**14  # that a sequential peer is given
QUEUED_SECONDS = .2
PEERS = {"torch": ("torch", "torch chunked"), "jax": ("jax op", "lax.scan", "associative_scan"), "cupy": ("cupy",)}

# each row at a size that fills a card, and at one for a rehearsal. the slowest to check come last
_ROWS = [
  (Case("cumsum", (2**26,)), (2**15,)), (Case("cumsum", (2**14, 4096), 1), (8, 4096)), (Case("cumsum", (4096, 2**14)), (100, 64)),
  (Case("logcumsumexp", (2**13, 4096), 1), (4, 2000)), (Case("affine", (8, 2048, 2048), 1), (2, 100, 64)),
  (Case("hmm", (32, 4096, 8)), (4, 50, 8)), (Case("argsort", (2**24,)), (5000,)), (Case("scatter_reduce", (2**24,), bins=4096), (5000,)),
  (Case("mamba", (4, 1024, 1536, 16)), (1, 128, 32, 16)), (Case("delta", (4, 16, 1024, 64)), (1, 2, 128, 32)),
  (Case("affine", (8, 2048, 1024), 1, grad=True), (2, 100, 64)), (Case("lstm", (64, 256, 64), grad=True), (2, 9, 32)),
  (Case("lstm", (64, 128, 512), grad=True), (2, 5, 192)), (Case("mamba", (4, 1024, 1536, 16), grad=True), (1, 128, 32, 16)),
  (Case("gla", (4, 16, 1024, 64), grad=True), (1, 2, 128, 32)), (Case("delta", (4, 16, 1024, 64), grad=True), (1, 2, 128, 32)),
]

class _Check:
  """The first result against float64. The gradients against a difference quotient, along a random direction in which all weigh the same."""
  def __init__(self, case:Case):
    self.case, self.arrays = case, inputs(case)
    self.xs = self.arrays[:len(self.arrays) - case.grad]
    self.want = reference(case, self.xs)
    self.direction: list[np.ndarray] = []

  def __call__(self, results:list[np.ndarray], tolerance:float) -> None:
    is_close = results[0].shape == self.want.shape and (np.abs(results[0] - self.want) <= self._most_error(tolerance)).all()
    if not is_close: raise ValueError("wrong values")
    if not self.case.grad: return
    gradients = [g.astype(np.float64) for g in results[-len(self.xs):]]
    if not self.direction: self._probe(gradients)
    slope = sum(np.vdot(g, d) for g, d in zip(gradients, self.direction))
    if not abs(slope - self.slope) <= 10 * tolerance: raise ValueError("wrong gradients")

  def _most_error(self, tolerance:float) -> np.ndarray:
    """A sum of positive terms is held to each of its elements, and closely, or a lost turn would not show."""
    size = np.abs(self.want) * (self.want.dtype.kind == "f")
    return size * tolerance**2 if self.case.kind == "cumsum" else size.max() * tolerance

  def _probe(self, gradients:list[np.ndarray], step:float=1e-3) -> None:
    rng = np.random.default_rng(1)
    self.direction = [rng.standard_normal(g.shape) / np.linalg.norm(g) for g in gradients]
    ahead, behind = (reference(self.case, [x + sign * step * d for x, d in zip(self.xs, self.direction)]) for sign in (1, -1))
    self.slope = np.vdot(ahead - behind, self.arrays[-1]) / (2 * step)

def _same_bits(first:list[np.ndarray], later:list[np.ndarray]) -> bool: return all(map(np.array_equal, first, later))

class _Timing(NamedTuple):
  seconds: float
  host_bound: bool
  nbytes: int  # of the inputs and the results

  def __str__(self) -> str: return f"{self.seconds * 1e3:.3g}" + "*" * self.host_bound

class _Card:
  def __init__(self) -> None: self.deadline = time.monotonic() + SECONDS

  @property
  def seconds_left(self) -> float: return self.deadline - time.monotonic()

  def call(self, contender:str, *request:Any) -> Any:
    """After a fault, the contender gets a new process."""
    if self.seconds_left <= 0: raise RuntimeError("out of time")
    process, begin = worker_for(contender), time.monotonic()
    seconds = min(OUR_SECONDS if process is worker("ours") else PEER_SECONDS, self.seconds_left)
    try:
      with process.limited_to(seconds): return process(*request)
    except (RuntimeError, OSError):
      process.restart()
      raise RuntimeError("timed out" if time.monotonic() - begin >= seconds else "crashed") from None

  def time(self, case:Case, contender:str, check:_Check) -> _Timing|None:
    """None if the contender has no form of the case."""
    if (started := self.call(contender, "start", case, contender)) is None: return None
    try:
      *_, results = started
      if contender != "memory limit": check(results, 1e-3 if contender == "ours" else 3e-2)
      seconds, host_seconds = self.call(contender, "time_queued", contender, QUEUED_SECONDS)
      if contender == "ours" and not _same_bits(results, self.call(contender, "results", contender)): raise ValueError("other bits on a later call")
      return _Timing(seconds, host_seconds > .8 * seconds, sum(a.nbytes for a in (*check.arrays, *results)))
    finally:
      if self.seconds_left > 0: self.call(contender, "free")

  def peers(self, on_any_device:bool) -> list[str]:
    found: list[str] = []
    for library, contenders in PEERS.items():
      try: usable = importlib.util.find_spec(library) is not None and (self.call(contenders[0], "on_gpu") or on_any_device)
      except RuntimeError: usable = False
      if usable: found += contenders
    return found

def _label(case:Case, peer:str) -> str:
  return "a Python loop in torch" if peer == "torch" and case.kind in ("affine", "hmm", "mamba", "gla", "delta") else peer

def _row(card:_Card, case:Case, peers:list[str], bandwidth:float) -> list[str]:
  if card.seconds_left <= 0: raise RuntimeError("out of time")
  ours, others, failed = card.time(case, "ours", check := _Check(case)), dict[str, _Timing](), []
  assert ours is not None
  for peer in peers:
    if peer == "lax.scan" and case.shape[case.axis] > LONGEST_LOOP: continue
    try:
      if (timing := card.time(case, peer, check)) is not None: others[peer] = timing
    except (RuntimeError, ValueError) as e: failed.append(f"{peer}: {e}")
  fastest = min(others, key=others.__getitem__, default=None)
  versus = ["", ""] if fastest is None else [f"{others[fastest]} ({_label(case, fastest)})", f"{others[fastest].seconds / ours.seconds:.2f}x"]
  return [str(ours), *versus, f"{ours.nbytes / ours.seconds / bandwidth:.2f}", "; ".join(failed)]

def run(only:str, small:bool) -> None:
  find = [sys.executable, "-c", "from tinygrad import Device; print(Device.DEFAULT)"]
  if "DEV" not in os.environ: os.environ["DEV"] = subprocess.check_output(find, cwd=_ROOT, text=True).strip()
  card, cases = _Card(), [case._replace(shape=shape) if small else case for case, shape in _ROWS]
  if os.environ["DEV"].startswith(("CPU", "NULL")): sys.exit(f"error: DEV={os.environ['DEV']} is no GPU. Set it to CUDA, NV, AMD, METAL or CL")
  copy, peers = card.time(cases[0], "memory limit", _Check(cases[0])), card.peers(on_any_device=small)
  assert copy is not None
  bandwidth, failures = copy.nbytes / copy.seconds, 0
  print(f"{card.call('ours', 'device_name')}, DEV={os.environ['DEV']}. Peers: {', '.join(peers) or 'none'}.")
  print(f"An elementwise kernel moves {bandwidth / 1e9:.3g} GB/s, in {copy} ms. A * marks a time that is mostly the host's.\n")
  print("| Work | Ours, ms | Fastest peer, ms | Speed over it | Inputs and results, of the bandwidth | Failed |\n" + "| --- " * 6 + "|", flush=True)
  for case in (case for case in cases if only in str(case)):
    try: cells = _row(card, case, peers, bandwidth)
    except (RuntimeError, ValueError, MemoryError) as e: cells, failures = ["", "", "", "", f"ours: {e}"], failures + 1
    print("| " + " | ".join([str(case), *cells]) + " |", flush=True)
  if failures: sys.exit(f"error: {failures} rows failed")
