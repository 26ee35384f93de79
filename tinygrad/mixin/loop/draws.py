# Random numbers in a step. A fresh draw is a function of the step's position, so the gradient draws it again and nothing is stored.
import contextlib, inspect, math, traceback, warnings
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Iterator
from tinygrad.device import canonicalize_device
from tinygrad.dtype import DType, dtypes
from tinygrad.helpers import all_int, polyN, prod, to_tuple

@dataclass
class Draws:
  position: Any  # the param for the step's position, or None if all steps see one draw
  seen: bool = False

_traced: ContextVar[tuple[Draws, ...]] = ContextVar("steps that are being traced", default=())

@contextlib.contextmanager
def watching(draws:Draws) -> Iterator[None]:
  token = _traced.set((*_traced.get(), draws))
  try: yield
  finally: _traced.reset(token)

def warn_of_one_draw() -> None:
  packages = [frame.f_globals.get("__name__", "").split(".")[0] for frame,_ in traceback.walk_stack(inspect.currentframe())]
  caller = next((depth for depth,name in enumerate(packages, 1) if name not in ("tinygrad", "contextlib")), 1)
  warnings.warn("fn draws random numbers, and every step sees the same ones. pass redraw=True for fresh ones, or redraw=False", stacklevel=caller)

def redraws() -> bool: return any(draws.position is not None for draws in _traced.get())

def takes_fresh_draw() -> bool:
  """Notes a draw in each step around it."""
  for draws in _traced.get(): draws.seen = True
  return redraws()

# ***** fresh draws. they are on the loop's device, and elementwise, so they hide no batch axis *****

def fresh_uniform(tensor:Any, shape:tuple[int, ...], dtype:DType, device:Any) -> Any:
  return _uniform(_bits(tensor, shape, device), dtype).reshape(shape)

def fresh_normal(tensor:Any, shape:tuple[int, ...], device:Any) -> Any:
  """Box-Muller, on an angle within a quarter turn of zero. A few terms give its sine, which would otherwise take most of the time."""
  if not all_int(shape): raise ValueError(f"invalid input {shape=}")
  bits = _bits(tensor, shape, device)
  radius, angle = (-2 * (1 - _uniform(bits, dtypes.float32)).log()).sqrt(), (_uniform(bits >> 32, dtypes.float32) - .5) * math.pi
  sine = angle * polyN(angle * angle, [(-1)**i / math.factorial(2*i + 1) for i in reversed(range(6))])
  return (radius * sine).reshape(shape)

def _uniform(bits:Any, dtype:DType) -> Any:
  return type(bits)._bits_to_rand(bits.cast(next(dt for dt in dtypes.uints if dt.itemsize == dtype.itemsize)), bits.shape, dtype)

def _bits(tensor:Any, shape:tuple[int, ...], device:Any) -> Any:
  *outer, position = [tensor(draws.position).cast(dtypes.uint64) for draws in _traced.get() if draws.position is not None]
  key = _new_key(tensor, position.device or device)
  for level in outer: key = level.threefry(key)
  return ((position << 32) | tensor.arange(prod(shape)).cast(dtypes.uint64).reshape(shape or (1,))).threefry(key)

def _new_key(tensor:Any, device:Any) -> Any:
  """It takes one value of the device's counter. It is stored, as the counter may have moved on by the time of the gradient."""
  pairs = tensor._next_counter(canonicalize_device(to_tuple(device)[0]), 1)
  seed, counter = ((pair[1].cast(dtypes.uint64) << 32) | pair[0].cast(dtypes.uint64) for pair in pairs)
  return counter.threefry(seed).contiguous().to(device)
