import contextlib, os, threading, time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, Sequence
from tinygrad.helpers import NUM_CPU_THREADS

WAKE_SECONDS = 200e-6  # the least work that pays for waking a thread

_pools: dict[int, ThreadPoolExecutor] = {}  # by size

def _pool(size:int) -> ThreadPoolExecutor: return _pools.get(size) or _pools.setdefault(size, ThreadPoolExecutor(size))

def _stop_pools() -> None:
  while _pools: _pools.popitem()[1].shutdown()

# a forked child has none of its parent's threads, and Python warns of a fork while there are any
if hasattr(os, "register_at_fork"): os.register_at_fork(before=_stop_pools, after_in_child=_pools.clear)

def start_helper(work:Callable[..., object], *args:object) -> None:
  with contextlib.suppress(RuntimeError):  # the pool takes no work during a fork, or once the interpreter is exiting
    _pool(NUM_CPU_THREADS.value - 1).submit(work, *args)

def aliased(bufs:Sequence[Any], outs:Sequence[int]) -> bool:
  """Whether a buffer that is written shares memory with another argument."""
  spans = [(b.va_addr, b.va_addr + b.size) for b in bufs]
  return any(i != out and start < spans[out][1] and spans[out][0] < end for out in outs for i,(start,end) in enumerate(spans))

def _drain(todo:deque[int]) -> Iterator[int]:
  """A deque gives each id to one thread. A shared iterator does that only under a GIL."""
  with contextlib.suppress(IndexError):
    while True: yield todo.popleft()

def _help(run:Callable[[int], object], todo:deque[int], busy:threading.Lock, errors:list[Exception]) -> None:
  with busy:
    try:
      for tid in _drain(todo): run(tid)
    except Exception as e: errors.append(e)

def _join(todo:deque[int], helpers:list[threading.Lock]) -> None:
  """Drops the launches that have not started and waits for the others, through any number of interrupts."""
  try:
    todo.clear()
    for busy in helpers:
      with busy: pass
  except BaseException:
    _join(todo, helpers)
    raise

def launch(run:Callable[[int], object], count:int, concurrently:bool) -> bool:
  """Calls `run` for each thread id below `count`. Returns whether they take long enough in all to pay for waking a thread."""
  todo, errors = deque(range(count)), list[Exception]()
  helpers = [threading.Lock() for _ in range(min(count, NUM_CPU_THREADS.value)-1 if concurrently else 0)]
  try:
    for busy in helpers: start_helper(_help, run, todo, busy, errors)
    start = time.perf_counter()
    ran = len([run(tid) for tid in _drain(todo)])
    seconds = time.perf_counter() - start
    _join(todo, helpers)
  except BaseException:
    # the caller is about to free the buffers
    _join(todo, helpers)
    raise
  if errors: raise errors[0]
  return seconds * count >= WAKE_SECONDS * ran
