import concurrent.futures, contextlib, functools, os, time
from typing import Callable
from tinygrad.helpers import NUM_CPU_THREADS

# keyed by pid because a forked child has none of its parent's threads
@functools.cache
def _pool(pid:int, size:int) -> concurrent.futures.ThreadPoolExecutor: return concurrent.futures.ThreadPoolExecutor(size)

def launch(run:Callable[[int], object], count:int, concurrently:bool) -> bool:
  """Calls `run` for each thread id below `count`. Returns whether they take long enough in all to pay for waking a thread."""
  todo, helpers, size = iter(range(count)), [], NUM_CPU_THREADS.value
  with contextlib.suppress(RuntimeError):  # the pool takes no work once the interpreter is exiting
    for _ in range(min(count, size)-1 if concurrently else 0): helpers.append(_pool(os.getpid(), size).submit(list, map(run, todo)))
  start, ran, end = time.perf_counter(), len(list(map(run, todo))), time.perf_counter()
  for helper in helpers: helper.cancel() or helper.result()
  return (end - start) * count >= 200e-6 * ran
