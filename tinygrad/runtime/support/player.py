# A C loop over a list of calls to CPU kernels. The calling thread leads, and helpers take launches of the call that it is at.
# The leader takes every launch that is left, and waits only for one that is running. So it finishes with any number of cores, or no helper.
import ctypes, functools, sys
from typing import Any, Callable
from tinygrad.device import Device, TinyELF
from tinygrad.helpers import NUM_CPU_THREADS
from tinygrad.runtime.ops_cpu import MAX_ARGS
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.runtime.support.threads import start_helper

WORK_PER_PAUSE = 2**28  # ops, after which the leader lets Python see a Ctrl-C
IDLE_SPINS = 2**12      # after which a helper leaves. about 0.2 ms
NO_CORE = MAX_ARGS      # a spare place after the arguments

WORD = ctypes.c_int64

class Entry(ctypes.Structure):
  _fields_ = [
    ("kernel", WORD),     # its address, or zero at the end of a repeat
    ("launches", WORD),
    ("core", WORD),       # the argument that numbers the launch
    ("is_shared", WORD),  # its launches may overlap
    ("work", WORD),       # in ops
    ("runs", WORD),       # for the counters
    ("start", WORD),      # a repeat goes back to this entry,
    ("rounds", WORD),     # until it has made so many rounds
    ("goes_on", WORD),    # or the int at this address, if any, is zero
    ("made", WORD),       # the rounds so far
    ("args", ctypes.c_uint64 * MAX_ARGS)]

class Tape(ctypes.Structure):
  _fields_ = [
    ("entries", WORD),
    ("length", WORD),
    ("place", WORD),       # of the next entry
    ("give_way", WORD),    # the function that yields a core
    ("helpers", WORD),     # the most
    ("awake", WORD),       # those that were asked for and have not left
    ("current", WORD),     # the entry that is being shared,
    ("unclaimed", WORD),   # its launches that no thread has taken,
    ("unfinished", WORD)]  # and those that have not returned

def _declared(struct:Any) -> str:
  return f"typedef struct {{ word {', '.join(name + f'[{MAX_ARGS}]' * (name == 'args') for name,_ in struct._fields_)}; }} {struct.__name__};"

_SOURCE = f"""
#define ABI {"__attribute__((ms_abi))" * (sys.platform == "win32")}
#define INLINE static inline __attribute__((always_inline))
#define LOAD(x) __atomic_load_n(&(x), __ATOMIC_ACQUIRE)
#define ADD(x, n) __atomic_fetch_add(&(x), n, __ATOMIC_ACQ_REL)
typedef long long word;
{_declared(Entry)}
{_declared(Tape)}

INLINE void launch(Entry *e, word id) {{
  word a[{MAX_ARGS + 1}];
  for (int i = 0; i < {MAX_ARGS}; i++) a[i] = e->args[i];
  a[e->core] = id;
  ((void (ABI *)({", ".join(["word"] * MAX_ARGS)}))e->kernel)({", ".join(f"a[{i}]" for i in range(MAX_ARGS))});
}}

INLINE int take_a_launch(Tape *t) {{
  word left = LOAD(t->unclaimed) > 0 ? ADD(t->unclaimed, -1) : 0;
  if (left <= 0) return 0;
  launch((Entry *)t->current, left - 1);
  ADD(t->unfinished, -1);
  return 1;
}}

INLINE void spin(Tape *t, word spins) {{
  for (volatile int i = 0; i < 32; i++);
  if (spins % 64 == 63) ((int (ABI *)(void))t->give_way)();
}}

// a claim acquires all that came before the release here, and the last load acquires what the launches wrote
INLINE void share(Tape *t, Entry *e) {{
  t->current = (word)e;
  t->unfinished = e->launches;
  __atomic_store_n(&t->unclaimed, e->launches, __ATOMIC_RELEASE);
  while (take_a_launch(t));
  for (word spins = 0; LOAD(t->unfinished); spins++) spin(t, spins);
}}

// returns how many helpers to start before it is called again
INLINE word lead(Tape *t) {{
  for (word work = 0; t->place < t->length && work < {WORK_PER_PAUSE}; t->place++) {{
    Entry *e = (Entry *)t->entries + t->place;
    word missing = e->is_shared ? (e->launches - 1 < t->helpers ? e->launches - 1 : t->helpers) - LOAD(t->awake) : 0;
    if (missing > 0) {{
      ADD(t->awake, missing);
      return missing;
    }}
    if (e->is_shared) share(t, e);
    else if (e->kernel) for (word id = 0; id < e->launches; id++) launch(e, id);
    else if (++e->made < e->rounds && (!e->goes_on || *(int *)e->goes_on)) t->place = e->start - 1;
    else e->made = 0;
    e->runs++;
    work += e->work;
  }}
  return 0;
}}

ABI word play(Tape *t, word leads) {{
  if (leads) return lead(t);
  for (word spins = 0; spins < {IDLE_SPINS}; spins = take_a_launch(t) ? 0 : spins + 1) spin(t, spins);
  return ADD(t->awake, -1);
}}
"""

@functools.cache
def _loop() -> tuple[Callable[[Any, int], int], object]:
  """The function, and what keeps its memory."""
  target = (device:=Device["CPU"]).renderer.target
  program:Any = device.runtime(TinyELF(ClangCompiler(target.arch.split(",")).compile_cached(_SOURCE), "play", target, ()))
  return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(Tape), ctypes.c_int64)(program.addr), program

def new_tape(entries:ctypes.Array) -> Tape:
  give_way = getattr(ctypes, "windll").kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
  return Tape(entries=ctypes.addressof(entries), length=len(entries), give_way=ctypes.cast(give_way, ctypes.c_void_p).value)

def play(tape:Tape) -> None:
  """No launch is running when this raises. Helpers linger a little, and may serve the next play of the same tape."""
  loop = _loop()[0]
  tape.place, tape.helpers = 0, NUM_CPU_THREADS.value - 1
  while tape.place < tape.length:
    for _ in range(loop(tape, True)): start_helper(loop, tape, False)
