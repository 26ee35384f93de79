import concurrent.futures, contextlib, functools, os, threading, time
from typing import Any, Callable, Iterator, Sequence
from tinygrad.helpers import NUM_CPU_THREADS

WAKE_SECONDS = 200e-6  # the least work that pays for waking a thread

# keyed by pid because a forked child has none of its parent's threads
@functools.cache
def _pool(pid:int, size:int) -> concurrent.futures.ThreadPoolExecutor: return concurrent.futures.ThreadPoolExecutor(size)

def aliased(bufs:Sequence[Any], outs:Sequence[int]) -> bool:
  """Whether a buffer that is written shares memory with another argument."""
  spans = [(b.va_addr, b.va_addr + b.size) for b in bufs]
  return any(i != out and start < spans[out][1] and spans[out][0] < end for out in outs for i,(start,end) in enumerate(spans))

def _help(run:Callable[[int], object], todo:Iterator[int], busy:threading.Lock, errors:list[Exception]) -> None:
  with busy:
    try:
      for tid in todo: run(tid)
    except Exception as e: errors.append(e)

def _join(todo:Iterator[int], helpers:list[threading.Lock]) -> None:
  """Drops the launches that have not started and waits for the others, through any number of interrupts."""
  try:
    for _ in todo: pass
    for busy in helpers:
      with busy: pass
  except BaseException:
    _join(todo, helpers)
    raise

def launch(run:Callable[[int], object], count:int, concurrently:bool) -> bool:
  """Calls `run` for each thread id below `count`. Returns whether they take long enough in all to pay for waking a thread."""
  # the threads share one iterator, from which the GIL lets each id be taken once
  todo, size, errors = iter(range(count)), NUM_CPU_THREADS.value, list[Exception]()
  helpers = [threading.Lock() for _ in range(min(count, size)-1 if concurrently else 0)]
  try:
    with contextlib.suppress(RuntimeError):  # the pool takes no work once the interpreter is exiting
      for busy in helpers: _pool(os.getpid(), size).submit(_help, run, todo, busy, errors)
    start = time.perf_counter()
    ran = len([run(tid) for tid in todo])
    seconds = time.perf_counter() - start
    _join(todo, helpers)
  except BaseException:
    # the caller is about to free the buffers
    _join(todo, helpers)
    raise
  if errors: raise errors[0]
  return seconds * count >= WAKE_SECONDS * ran
