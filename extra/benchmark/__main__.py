"""Times the scan beside stock tinygrad, a sequential loop, torch, JAX and the memory limit. Prints Markdown tables."""
import argparse, contextlib, importlib.metadata, io, math, os, pathlib, platform, re, shutil, subprocess, sys, time
from typing import Any, Iterable
from extra.benchmark import _gpu, _model
from extra.benchmark._cases import CUMULATIVE, LENGTH, MATMULS, NARROW, Case
from extra.benchmark._race import PEERS, Result, race
from extra.vendor import _ROOT, _VendorError, _check_import

_CORE = [Case("cumsum", (2**22,)), Case("cumsum", (1024, 4096), 1), Case("cumsum", (4096, 1024)), Case("affine", (2, 2048, 1024), 1),
         Case("affine", (1024, 4096), 1), Case("affine", (2, 2048, 1024), 1, grad=True), Case("cummax", (1024, 4096), 1),
         Case("logcumsumexp", (1024, 4096), 1), Case("matmul", (8192, 8, 8))]
_AWKWARD = [Case("cumsum", (4194301,)), Case("cumsum", (1021, 4099), 1), Case("cumsum", (1021, 4099), 1, True), Case("cumsum", (4099, 1021)),
            Case("affine", (3, 1361, 1021), 1, True), Case("affine", (1021, 4099), 1, True), Case("affine", (3, 1361, 1021), 1, grad=True),
            Case("cummax", (1021, 4099), 1), Case("logcumsumexp", (1021, 4099), 1), Case("matmul", (8191, 8, 8), 0, True)]
_SUMS = [Case("cumsum", (5_000_000,)), *[Case("cumsum", shape, 1) for shape in [(900, 5000), (300, 2**14), (12, 151_936), (12, 32_000), (8, 2**17),
                                                                                     (2, 2**21), (2**20, 4)]],
         Case("cumsum", (2**25,)), Case("cumsum", (8192, 4096), 1), Case("cumsum", (8192, 4096))]
_READOUTS = [*[Case("mamba", (1, 1024, 1536, 16), grad=grad) for grad in (False, True)],
             *[Case("gla", (4, 16, 1024, 32), grad=grad) for grad in (False, True)], Case("mlstm", (2, 4, 512, 64))]
_RECIPES = [Case("mingru", (8, 1024, 512)), Case("lru", (8, 1024, 256)), Case("gae", (2048, 1024))]
_RECURRENCES = [Case("matmul", (512, 256, 8, 8), 1), Case("matmul", (2**16, 2, 2)), Case("hmm", (4096, 8)),
                Case("hmm", (32, 256, 8)), Case("hmm", (32, 4096, 8)), Case("crf", (8, 128, 9), grad=True), Case("kalman", (4096, 4)),
                Case("kalman", (64, 512, 4))]
_MODELS = [Case(_model.PREFILL, (24, 512)), Case(_model.TOKEN, (24, 1)), Case(_model.TRAINING, (2, 128))]
_MATMULS = [*[Case(kind, shape) for shape in [(256,) * 3, (512, 768, 3072), (1001, 1333, 777), (4096,) * 3] for kind in MATMULS],
            *[Case("x @ w.T", (rows, 768, 3072)) for rows in (1, 16, 128)]]
_RNNS = [Case(kind, (batch, 100, width), grad=grad) for kind, batch, width in [
  ("lstm", 8, 64), ("lstm", 64, 64), ("lstm", 33, 200), ("lstm", 16, 512), ("lstm", 8, 1024), ("gru", 16, 64), ("gru", 64, 256), ("gru", 8, 1024),
  ("lstm", 1, 64), ("lstm", 1, 512), ("gru", 1, 1024)] for grad in (False, True)]
_MATRIX_STATES = [Case("grouped mamba2", (1, 24, 1024, 128, 64)), Case("mamba2", (2, 8, 1024, 64)), Case("gla", (2, 8, 1024, 64)),
                  *[Case(kind, (1, 16, 256, 128)) for kind in ("gla", "delta", "kda", "rwkv7")],
                  *[Case(kind, (1, 16, 1024, 64)) for kind in ("delta", "rwkv7")]]
_FORMS = [Case(kind, shape, grad=grad, coarse=True) for kind, shape, grad in [
  ("MambaBlock", (1, LENGTH, 768), False), ("MambaBlock", (4, LENGTH, 128), True), ("grouped mamba2", (1, 24, LENGTH, 128, 64), False),
  ("gla", (2, 8, LENGTH, 64), True), ("delta", (1, 16, LENGTH, 128), False), ("rwkv7", (1, 16, LENGTH, 64), True),
  ("mlstm", (2, 4, LENGTH, 64), False), ("mingru", (8, LENGTH, 512), False), ("lru", (16, LENGTH, 512), False),
  ("gru", (16, LENGTH, 64), False), ("lstm", (8, LENGTH, 256), True)]]
_INDEXING = [Case("scatter_reduce", (4_000_000,), bins=4096), Case("scatter_reduce", (4_000_000,), bins=1_000_000),
             Case("scatter", (4_000_000,), bins=4_000_000), Case("gather", (4_000_000,), bins=4_000_000),
             Case("embedding gradient", (8192, 256), bins=32_000), Case("segment_sum", (2**22,), bins=2**18),
             Case("argsort", (2**17,)), Case("top_p", (2**17,))]
_OTHER_INDEXING = [Case("Zipf embedding gradient", (8192, 256), bins=32_000), Case("argsort", (256, 1024), 1), Case("topk", (2**17,)),
                   Case("argsort", (512,)), Case("argsort", (1024, 64), 1), *[Case("scatter_reduce", (n,), bins=512) for n in (512, 1024)]]
_PROGRAMS = [*[Case("rnnt", shape, grad=True) for shape in [(8, 200, 51), (3, 411, 87), (16, 500, 101)]],
             *[Case("ctc", shape, grad=True) for shape in [(8, 200, 50), (3, 411, 87), (16, 500, 100)]],
             *[Case("edit distance", shape) for shape in [(1, 2000, 2000), (37, 301, 411), (1, 6400, 6400)]],
             *[Case("particle filter", shape) for shape in [(1, 100, 4000), (7, 61, 1500), (1, 100, 40_000)]],
             *[Case("dtw", shape) for shape in [(1, 100, 1500), (13, 211, 97), (1, 1000, 1500)]],
             *[Case("beam search", shape) for shape in [(1, 100, 1000), (5, 43, 777), (10, 100, 1000)]],
             *[Case("elo", (n,)) for n in (20_000, 77_777, 200_000)], *[Case("while_loop", (n,)) for n in (50_000, 7_001, 500_000)]]
_SELECTION = [*[Case("topk", shape, 1) for shape in [(32, 151_936), (7, 50_257), (320, 151_936)]],
              *[Case(kind, (n,), bins=bins) for kind in ("searchsorted", "multinomial")
                for n, bins in [(10**5, 50_257), (30_011, 999), (10**6, 500_000)]]]
_POINTWISE = [*[Case(kind, *layout) for kind in ("cumsum", "cumprod", "cummax", "logcumsumexp", "affine")
                for layout in [((2**22,), 0), ((1024, 4096), 1), ((4096, 1024), 0)]],
              Case("cumsum", (1021, 4099), 1, True), Case("cumsum", (64, 6553, 5), 1), Case("cummax", (64, 2730, 12), 1),
              Case("cumsum", (40_000_000,)), Case("cummax", (160, 100_003), 1), Case("cumprod", (2**21,), grad=True),
              Case("affine", (2, 2048, 1024), 1, grad=True), Case("affine", (1024, 4096), 1, grad=True), *_RECIPES]
_HEADLINE_LOOPS = [*_READOUTS[:4], Case("matmul", (512, 256, 8, 8), 1), Case("kalman", (64, 512, 4)), _MATMULS[5], *_RNNS[6:8],
                   _MATRIX_STATES[0]._replace(grad=True)]
_COMPACTION = [Case(kind, (10**6,)) for kind in ("masked_select", "masked_select size", "nonzero", "nonzero size")]

def _table(title:str, header:Iterable[str], rows:Iterable[Iterable[object]]) -> None:
  rows, header = list(rows), list(header)
  print(f"\n### {title}\n")
  for row in header, ["---"] * len(header), *rows: print("| " + " | ".join(map(str, row)) + " |", flush=True)

def _round(x:float) -> str: return f"{x:.0f}" if x >= 100 else f"{x:.3g}" if x >= 1 else f"{x:.2g}"
def _ms(result:Result|None) -> str: return _round(result.steady * 1e3) if result else ""
def _times(ratio:float) -> str: return f"{_round(ratio)}x"

def _versus_peers(title:str, cases:list[Case], args:argparse.Namespace,
                  others:Iterable[str]=("Tensor.scan", "one thread", "memory limit", "stock", "tinygrad loop")) -> dict[Case, dict[str, Result]]:
  names = ["ours", *others, *PEERS]
  races = {case: race(case, names, args.rounds) for case in cases if args.only in str(case)}
  names = [name for name in names if any(name in r for r in races.values())]
  def lead(r:dict[str, Result]) -> str: return _times(min(r[p].steady for p in PEERS if p in r) / r["ours"].steady)
  _table(f"{title}: steady state, ms", ["Work", "Speed over the fastest peer", *names],
         ([case, lead(r), *[_ms(r.get(name)) for name in names]] for case, r in races.items()))
  names = [name for name in names if name in ("ours", "stock", "jax op", "associative_scan", "lax.scan")]
  _table(f"{title}: kernels, and first call in s", ["Work", "Kernels", *names],
         ([case, r["ours"].kernels, *[_round(r[name].first) if name in r else "" for name in names]] for case, r in races.items()))
  return races

def _core(args:argparse.Namespace) -> None: _versus_peers("Scans", _CORE, args)
def _awkward(args:argparse.Namespace) -> None: _versus_peers("Awkward shapes", _AWKWARD, args)
def _sums(args:argparse.Namespace) -> None: _versus_peers("Sums of other shapes, and beyond the cache", _SUMS, args)
def _recurrences(args:argparse.Namespace) -> None: _versus_peers("Matrices and sequential scans", _RECURRENCES, args)
def _programs(args:argparse.Namespace) -> None: _versus_peers("Dynamic programs and simulations", _PROGRAMS, args)
def _selection(args:argparse.Namespace) -> None: _versus_peers("Selecting and searching", _SELECTION, args)
def _tree(args:argparse.Namespace) -> None: _versus_peers("Large matrices", [Case("matmul", (256, 64, 64))], args)
def _compaction(args:argparse.Namespace) -> None: _versus_peers("Stream compaction", _COMPACTION, args)
def _recipes(args:argparse.Namespace) -> None: _versus_peers("Recipes", _RECIPES, args)

def _models(args:argparse.Namespace) -> None: _versus_peers("A whole model", _MODELS, args, others=[])
def _matmuls(args:argparse.Namespace) -> None: _versus_peers("Matmuls", _MATMULS, args, others=["stock"])
def _rnns(args:argparse.Namespace) -> None: _versus_peers("LSTMs and GRUs", _RNNS, args, others=[])

def _matrix_states(args:argparse.Namespace) -> None:
  races = _versus_peers("A matrix state", [case._replace(grad=grad) for case in _MATRIX_STATES for grad in (False, True)], args, others=[])
  ours = {case: r["ours"] for case, r in races.items()}
  pairs = {case: (ours[case], ours[case._replace(grad=True)]) for case in _MATRIX_STATES if case in ours}
  _table("What training adds", ["Work", "Backward over forward", "Peak memory, of the states of all steps"],
         ([case, _times(both.steady / forward.steady - 1), f"{both.memory / _state_bytes(case):.2f}"] for case, (forward, both) in pairs.items()))

def _forms(args:argparse.Namespace) -> None:
  races = {case: race(case, ["ours", *NARROW, "Variable"], args.rounds) for case in _FORMS if args.only in str(case)}
  _table("Narrow floats and a Variable length: speed over float32 at a fixed length", ["Work", "float32, ms", *NARROW, "Variable"],
         ([case, _ms(r["ours"]), *[_times(r["ours"].steady / r[name].steady) for name in (*NARROW, "Variable")]] for case, r in races.items()))

def _indexing(args:argparse.Namespace) -> None:
  rows = []
  for case, r in _versus_peers("Scatter, gather and sort", _INDEXING, args).items():
    tenfold = race(case._replace(shape=(10 * case.shape[0], *case.shape[1:]), bins=10 * case.bins), ["ours", "torch"], args.rounds)
    rows.append([case, _ms(tenfold["ours"]), *[_times(tenfold[name].steady / r[name].steady) for name in tenfold],
                 _times(tenfold["ours"].memory / r["ours"].memory), tenfold["ours"].kernels, _round(tenfold["ours"].first)])
  _table("The same at 10n, with ten times the bins", ["Work at n", "ms", "Growth", "torch's growth", "Growth in memory", "Kernels", "First call, s"],
         rows)
  _versus_peers("Skewed, batched and small", _OTHER_INDEXING, args)

def _state_bytes(case:Case) -> int: return 4 * math.prod(case.shape) * (1 if case.kind in ("mamba", "grouped mamba2") else case.shape[-1])

def _readouts(args:argparse.Namespace) -> None:
  races = _versus_peers("States that are read out", _READOUTS, args)
  _table("Peak memory beyond the inputs", ["Work", "MB", "Of the states of all steps"],
         ([case, _round(r["ours"].memory / 1e6), f"{r['ours'].memory / _state_bytes(case):.3f}"] for case, r in races.items()))

def _clangs(args:argparse.Namespace) -> None:
  if missing := [clang for clang in args.clangs if not shutil.which(clang)]: return print(f"\nSkipped the study of clangs: no {missing[0]} on PATH")
  names = ["ours", *[f"CC={clang}" for clang in args.clangs]]
  for title, cases in ("Pointwise scans", _POINTWISE), ("Readouts and steps", [*_HEADLINE_LOOPS, *_PROGRAMS[::3], *_SELECTION[::3]]):
    races = {case: race(case, names, args.rounds) for case in cases if args.only in str(case)}
    _table(f"{title} by clang, ms", ["Work", *names, "Slowest over ours"],
           ([case, *map(_ms, r.values()), _times(max(r[name].steady for name in names[1:]) / r["ours"].steady)] for case, r in races.items()))

def _eager(args:argparse.Namespace) -> None:
  cases = [Case("cumsum", (8,)), Case("cumsum", (1024,)), Case("affine", (1024,))]
  races = {case: race(case, ["ours eager", "stock eager"], args.rounds) for case in cases}
  _table("A repeated small call outside TinyJit, ms", ["Work", "ours", "stock"],
         ([c, _ms(r["ours eager"]), _ms(r.get("stock eager"))] for c, r in races.items()))

def _scaling(args:argparse.Namespace) -> None:
  rows = []
  for kind in *CUMULATIVE, "masked_select size", "nonzero size":
    for grad in [False, True][:1 if kind == "nonzero size" else 2]:
      # cummax needs distinct values, and float32 has 2^24 integers
      small, large = (race(Case(kind, (n,), grad=grad), ["ours"], args.rounds)["ours"] for n in (1_600_000, 16_000_000))
      rows.append([kind + " +grad" * grad, _ms(small), _ms(large), _times(large.steady / small.steady),
                   _round(small.memory / 1e6), _round(large.memory / 1e6), _times(large.memory / small.memory)])
  _table("From n = 1.6 million to 10n", ["Work", "ms at n", "ms at 10n", "Growth", "MB at n", "MB at 10n", "Growth"], rows)

def _memory(args:argparse.Namespace) -> None:
  r = race(case := Case("pairwise", (4096, 16), 1), ["ours", "stock"], args.rounds)
  _table("A short axis that is then reduced", ["Work", "ours, MB", "stock, MB", "ours, ms", "stock, ms"],
         [[case, *[_round(result.memory / 1e6) for result in r.values()], *map(_ms, r.values())]])

def _chains(args:argparse.Namespace) -> None:
  from extra.benchmark._compiling import chain_seconds
  times = {shape: [min(chain_seconds(shape, steps) for _ in range(min(2, args.rounds))) for steps in (20, 200)] for shape in [(4, 16), (64, 4096)]}
  _table("Scheduling steps of x = (x.cumsum(1) - x.mean()).contiguous(), seconds", ["Shape", "20 steps", "200 steps", "Growth"],
         ([shape, _round(short), _round(long), _times(long / short)] for shape, (short, long) in times.items()))

def _compiling(args:argparse.Namespace) -> None:
  code = "from extra.benchmark._compiling import matmul_step_seconds; print(matmul_step_seconds())"
  seconds = float(subprocess.check_output([sys.executable, "-c", code], cwd=_ROOT, env=os.environ | {"CCACHE": "0"}))
  _table("A first call, seconds", ["Work", "Seconds"], [["Tensor.scan of a step with 14 matmuls of 16 to 32 on a side, +grad", _round(seconds)]])

def _alignment(args:argparse.Namespace) -> None:
  races = {n: race(Case("multiply-add", (n,)), ["one thread", "stock"], args.rounds) for n in (2**14, 2**18, 2**22)}
  _table("2*x + y on aligned buffers and one thread, ms", ["Elements", "ours, with unaligned loads", "stock"],
         ([n, *map(_ms, r.values())] for n, r in races.items()))

def _first_patch(args:argparse.Namespace) -> None:
  cases = [Case("cumprod", (2**22,)), Case("cumprod", (1024, 4096), 1), Case("affine", (2, 2048, 1024), 1), Case("matmul", (8192, 8, 8))]
  names = ["first patch", "ours", "stock", "tinygrad loop", "associative_scan"]
  races = {case: race(case, names, args.rounds) for case in cases}
  _table("Steady state in ms, and first call in seconds", ["Work", "Tree's kernels", "Tree", "All layers", "Stock", "Jitted loop", "JAX"],
         ([case, r["first patch"].kernels, *[f"{_ms(r[name])} ({_round(r[name].first)})" if name in r else "" for name in names]]
          for case, r in races.items()))

def _plans(args:argparse.Namespace) -> None:
  def candidates(**choices:list[int]) -> dict[str, dict[str, Any]]: return {f"{k}={v}": {k: v} for k, values in choices.items() for v in values}
  along = {f"no SIMD, rows={rows}": {"vectors": "NONE", "turn": 4, "rows": rows} for rows in (2, 4)} | candidates(rows=[2])
  across = candidates(turn=[1, 2, 4, 8], width=[256, 512, 1024])
  if not os.environ["DEV"].startswith("CPU"): along = across = {}
  chunks, rows = candidates(chunk=[2048, 32768]), []
  for case, plans in zip(_CORE, [along | chunks, along, across, across, along]):
    r = race(case, ["ours", *plans], args.rounds, plans)
    best = min(r, key=lambda name: r[name].steady)
    rows.append([case, _ms(r["ours"]), _ms(r[best]), best, f"{r['ours'].steady / r[best].steady:.2f}x", len(plans)])
  _table("The rules against other plans, ms", ["Work", "Rules", "Best", "Best plan", "Rules over best", "Candidates"], rows)

def _lanes(args:argparse.Namespace) -> None:
  kinds, size = ("cumsum", "cumprod", "cummax", "logcumsumexp"), 2**21
  layouts = [(1, 1), (3, 1), (4, 1), (12, 1), (64, 1), (1024, 1), (2**16, 1), (1, 2), (1, 5), (1, 8), (1, 12), (1, 64), (1, 1024),
             (64, 2), (64, 5), (64, 12)]
  shapes = [(before, size // (before * after), after) for before, after in layouts]
  _table("About 2^21 elements along axis 1, by the lanes before and after it, ms", ["Shape", *kinds],
         ([shape, *[_ms(race(Case(kind, shape, 1), ["ours"], args.rounds)["ours"]) for kind in kinds]] for shape in shapes))

def _sweep(args:argparse.Namespace) -> None:
  from matplotlib.figure import Figure
  lengths, lane_counts, rows = [2**k for k in (3, 6, 9, 12, 15, 18, 21, 24)], [2**k for k in (0, 4, 8, 12, 16)], []
  panels = (figure := Figure(figsize=(11, 4.2), layout="tight")).subplots(1, 2, sharey=True)
  for panel, axis, layout in zip(panels, (1, 0), ("lanes, length", "length, lanes")):
    for color, lanes in enumerate(lane_counts):
      cases = {n: Case("cumsum", (lanes, n) if axis else (n, lanes), axis) for n in lengths if n * lanes <= 2**24}
      races = {n: race(case, ["ours", "stock"], args.rounds) for n, case in cases.items()}
      cells = [f"{_ms(races[n]['ours'])} / {_ms(races[n]['stock'])}" if n in races else "" for n in lengths]
      rows.append([f"({layout.replace('lanes', str(lanes))})", *cells])
      for name, style, label in ("ours", "o-", f"lanes: {lanes}"), ("stock", ":", ""):
        panel.loglog(list(races), [r[name].steady * 1e3 for r in races.values()], style, color=f"C{color}", label=label)
    panel.set(title=f"cumsum of ({layout}): ours solid, stock dotted", xlabel="length", ylabel="ms")
  panels[1].legend(loc="upper left", bbox_to_anchor=(1, 1))
  _table("cumsum by length and lanes, ms: ours / stock", ["Shape", *map(str, lengths)], rows)
  figure.savefig(args.plot, dpi=90)

def _huge(args:argparse.Namespace) -> None:
  from tinygrad import Tensor, dtypes
  n, begin = 2**31 + 2**20 + 1, time.perf_counter()
  y = Tensor.ones(n, dtype=dtypes.uint8).realize().associative_scan(Tensor.add).realize()
  seconds, values = time.perf_counter() - begin, y.numpy()
  if not all((values[start::256] == (start + 1) % 256).all() for start in (0, 1, 127, 255)): raise AssertionError("an index wrapped")
  _table("Past 2^31 elements", ["Work", "Seconds, with allocation and compilation"], [[f"running sum of {n} uint8 ones, checked", _round(seconds)]])

def _beyond_memory(args:argparse.Namespace) -> None:
  from extra.benchmark._long import attention_beyond_memory
  run = attention_beyond_memory()
  _table("Gated linear attention with gradients, checked at both ends", ["Shape", "States, GB", "Machine, GB", "Peak, GB", "Seconds"],
         [[run.shape, *[_round(size / 1e9) for size in (run.state_bytes, run.machine_bytes, run.peak_bytes)], _round(run.seconds)]])

def _gpu_counts(args:argparse.Namespace) -> None:
  def rows(**env:str) -> list[list[str]]:
    printed = subprocess.check_output([sys.executable, "-m", "extra.benchmark._counts"], cwd=_ROOT, env=os.environ | env, text=True)
    return [line.split("|") for line in printed.splitlines()]
  if not shutil.which("ptxas"): return print("\nSkipped the counts for a GPU: no ptxas on PATH")
  cuda, metal = rows(DEV="NULL:CUDA:sm_90"), rows(DEV="NULL:METAL:Apple9", MAX_KERNEL_BUFFERS="31", PARALLEL="0")
  _table("Counts from the programs for a GPU", ["Work", "Count", "sm_90", "Metal", "Registers", "Spilled bytes", "Stack bytes"],
         ([*row[:3], other[2], *row[3:]] for row, other in zip(cuda, metal, strict=True)))

_STUDIES = {study.__name__[1:]: study for study in (
  _core, _awkward, _models, _matmuls, _rnns, _matrix_states, _forms, _sums, _readouts, _recurrences, _programs, _tree, _recipes, _compaction,
  _indexing, _selection, _clangs, _eager, _scaling, _memory, _chains, _compiling, _alignment, _first_patch, _plans, _lanes, _sweep, _huge,
  _beyond_memory, _gpu_counts)}

def _describe_machine() -> str:
  cpuinfo = pathlib.Path("/proc/cpuinfo")
  models = [line.split(": ")[1] for line in cpuinfo.read_text().splitlines() if line.startswith("model name")] if cpuinfo.exists() else []
  versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "jax"))
  if clang := shutil.which(os.environ.get("CC", "clang")):
    versions += ", clang " + subprocess.check_output([clang, "-dumpversion"], text=True).strip()
  return f"DEV={os.environ['DEV']}, {os.cpu_count()} cores of {(models or [platform.processor()])[0]}, Python {platform.python_version()}, {versions}"

def _rewrite_docs(args:argparse.Namespace) -> None:
  """Fills each block between <!-- bench NAME --> and <!-- /bench --> with what that study prints."""
  for page in _ROOT / "docs/performance.md", _ROOT / "PR_DESCRIPTION.md":
    for name, old in re.findall(r"<!-- bench (\w+) -->(.*?)<!-- /bench -->", page.read_text(), flags=re.S):
      with contextlib.redirect_stdout(printed := io.StringIO()): (_STUDIES | {"machine": _machine})[name](args)
      page.write_text(page.read_text().replace(f"<!-- bench {name} -->{old}", f"<!-- bench {name} -->\n{printed.getvalue()}\n"))

def _machine(args:argparse.Namespace) -> None: print(f"\n{_describe_machine()}, {args.rounds} rounds.")

def _main() -> None:
  parser = argparse.ArgumentParser(prog="python -m extra.benchmark", description=__doc__)
  parser.add_argument("studies", nargs="*", default=["core", "awkward"],
                      help=f"any of {', '.join(_STUDIES)}, or all (default: core awkward). Or gpu by itself, which times a card")
  parser.add_argument("--only", default="", help="in the tables with peers, only the rows whose name has this in it")
  parser.add_argument("--rounds", type=int, default=10, help="turns that each contender gets (default: 10)")
  parser.add_argument("--clangs", nargs="+", default=["clang-14", "clang-15"], help="that the study of clangs sets beside CC (default: 14 and 15)")
  parser.add_argument("--plot", default="sweep.png", help="where the sweep draws its plot")
  parser.add_argument("--small", action="store_true", help="rehearse gpu at small sizes, with peers on any device")
  parser.add_argument("--docs", action="store_true", help="run the studies that the docs show, and rewrite their tables")
  args = parser.parse_args()
  if "gpu" in args.studies and len(args.studies) > 1: parser.error("gpu runs by itself")
  if unknown := set(args.studies) - {*_STUDIES, "all", "gpu"}: parser.error(f"unknown study {unknown.pop()!r}, choose from {', '.join(_STUDIES)}")
  if args.rounds < 1: parser.error(f"--rounds must be at least 1, got {args.rounds}")
  try: _check_import()
  except _VendorError as e: sys.exit(f"error: {e}")
  if args.studies == ["gpu"]: return _gpu.run(args.only, args.small)
  os.environ.setdefault("DEV", "CPU")
  if args.docs: return _rewrite_docs(args)
  print(_describe_machine())
  for name in _STUDIES if "all" in args.studies else args.studies: _STUDIES[name](args)

if __name__ == "__main__": _main()
