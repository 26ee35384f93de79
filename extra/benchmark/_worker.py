"""Each library runs in a process of its own, so that their threads do not fight and stock tinygrad can stand beside ours."""
import contextlib, gc, importlib, os, pathlib, pickle, subprocess, sys, threading, time
from typing import Any, Callable, Iterator, NamedTuple
import numpy as np
from extra.benchmark._cases import Case, inputs
from extra.vendor import _ROOT

class Worker:
  """The parent's handle on a process that serves `_Server`'s methods, with the tinygrad that is in `tree`."""
  def __init__(self, library:str, tree:pathlib.Path, **env:str):
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [tree, _ROOT])), "CCACHE": "0", **env}
    self.spawn = lambda: subprocess.Popen([sys.executable, "-P", "-m", __name__, library, str(tree)], env=env, stdin=-1, stdout=-1)
    self.process = self.spawn()

  def restart(self) -> None:
    self.process.kill()
    self.process = self.spawn()

  @contextlib.contextmanager
  def limited_to(self, seconds:float) -> Iterator[None]:
    (timer := threading.Timer(seconds, self.process.kill)).start()
    try: yield
    finally: timer.cancel()

  def __call__(self, method:str, *args:Any, **kwargs:Any) -> Any:
    assert self.process.stdin is not None and self.process.stdout is not None
    pickle.dump((method, args, kwargs), self.process.stdin)
    self.process.stdin.flush()
    try: return pickle.load(self.process.stdout)
    except (EOFError, pickle.UnpicklingError):
      raise RuntimeError(f"a benchmark process failed in {method}{args}, see its traceback above") from None

class _Entry(NamedTuple):
  run: Callable[..., Any]
  scale: float

class _Server:
  def __init__(self, library:str):
    self.library, self.entries = importlib.import_module(f"extra.benchmark._{library}"), dict[str, _Entry]()
    self.counters: Callable[[], tuple[int, int]] = getattr(self.library, "counters", lambda: (0, 0))
    self.library.warm_up()

  def start(self, case:Case, contender:str, **options:Any) -> tuple[float, int, int, list[np.ndarray]]|None:
    """Builds a contender. Returns the time of its first call, its kernels and bytes in steady state, and its results there."""
    if (built := self.library.build(case, contender, inputs(case), **options)) is None: return None
    run, scale = self.entries[contender] = _Entry(*built)
    held, begin = self.counters()[1], time.perf_counter()
    ys, first = run(), time.perf_counter() - begin
    launched = 0
    for _ in range(2 if hasattr(self.library, "counters") else 0):  # TinyJit captures on the second call
      del ys
      launched, ys = self.counters()[0], run()
    kernels, memory = self.counters()
    return first, round((kernels - launched) * scale), memory - held, [self.library.to_numpy(y) for y in ys]

  def time(self, contender:str, seconds:float) -> float:
    """The best of as many calls as fit in `seconds`."""
    run, scale = self.entries[contender]
    times, end = list[float](), time.perf_counter() + seconds
    while (begin := time.perf_counter()) < end or not times:
      run()
      times.append(time.perf_counter() - begin)
    return min(times) * scale

  def time_queued(self, contender:str, seconds:float) -> tuple[float, float]:
    """
    The mean of calls that wait for the device only at the end, so that it works while the host prepares the next. And the host's part of that.
    The best of three.
    """
    run, calls, times = self.entries[contender].run, min(50, int(seconds / self.time(contender, 0))) + 1, list[tuple[float, float]]()
    for _ in range(3 if calls > 1 else 1):
      begin = time.perf_counter()
      for _ in range(calls): run(wait=False)
      queued = time.perf_counter()
      run()
      times.append(((time.perf_counter() - begin) / (calls + 1), (queued - begin) / calls))
    return min(times)

  def results(self, contender:str) -> list[np.ndarray]: return [self.library.to_numpy(y) for y in self.entries[contender].run()]

  def free(self) -> None:
    """Gives the device's memory back, for the other processes."""
    self.clear()
    gc.collect()
    self.library.free()

  def on_gpu(self) -> bool: return self.library.on_gpu()
  def device_name(self) -> str: return self.library.device_name()

  def clear(self) -> None: self.entries.clear()

if __name__ == "__main__":
  replies = os.fdopen(os.dup(1), "wb")
  os.dup2(2, 1)  # what a library prints must not end up among the replies
  server = _Server(sys.argv[1])
  if sys.argv[1] == "tinygrad" and os.path.dirname(sys.modules["tinygrad"].__path__[0]) != sys.argv[2]:
    sys.exit(f"imported {sys.modules['tinygrad'].__file__}, not the tinygrad in {sys.argv[2]}")
  while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
    method, args, kwargs = pickle.load(sys.stdin.buffer)
    pickle.dump(getattr(server, method)(*args, **kwargs), replies)
    replies.flush()
