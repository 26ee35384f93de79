"""Runs a drawn program on tinygrad and as a torch loop, and finds inputs on which float32 can be held to the loop's float64 values."""
from typing import NamedTuple
import numpy as np
import torch
from tinygrad import Tensor
from test.project.drawn_programs import Program
from test.loop_helpers import python_loop, python_while
from test.scan_helpers import affine, sequential, uniform, where
from test.scan_models import amax

Arrays = dict[str, np.ndarray]

# ***** what a program may call, on either library *****

def at(x, axis, index): return x[(slice(None),) * axis + (index,)]
def full_like(x, value): return torch.full_like(x, value) if torch.is_tensor(x) else x.full_like(value)
def max_plus(l, r): return l[0] + r[0], (l[1] + r[0]).maximum(r[1])
def largest(x, axis, keepdim=False): return amax(x, axis).unsqueeze(axis) if keepdim else amax(x, axis)

def shift(x, axis, by):
  """Moves the elements up an axis, and fills in zeros."""
  if abs(by) >= x.shape[axis]: return 0.0 * x
  padding = (0, 0) * (x.ndim - 1 - axis % x.ndim) + (by, -by)
  return torch.nn.functional.pad(x, padding) if torch.is_tensor(x) else x.pad(padding)

def places(x, axis):
  """Fixed indices along an axis, of the shape of `x`, with duplicates."""
  index = np.random.default_rng(0).integers(0, x.shape[axis], tuple(x.shape))
  return torch.tensor(index) if torch.is_tensor(x) else Tensor(index.astype(np.int32))

def written(x, axis, index, value):
  (x := x.clone())[(slice(None),) * axis + (index,)] = value
  return x

def while_loop(x, *args, **kwargs): return (python_while if torch.is_tensor(x) else Tensor.while_loop)(x, *args, **kwargs)[0]
def searched(edges, x): return torch.searchsorted(edges.detach(), x.detach().contiguous()) if torch.is_tensor(x) else edges.searchsorted(x)
def is_drawn(x): return (torch.rand_like(x) if torch.is_tensor(x) else x.rand_like()) < 1

def weighted(x):
  """A sum in which every element has a weight of its own, so that a gradient in the wrong place shows."""
  weights = np.asarray(uniform(*x.shape, low=.5, high=1.5))
  return (x * (torch.tensor(weights) if torch.is_tensor(x) else Tensor(weights))).sum()

FUNCTIONS = {fn.__name__: fn for fn in (affine, at, full_like, is_drawn, max_plus, places, searched, shift, weighted, where, while_loop, written)}
FUNCTIONS |= {"amax": largest}

# ***** running *****

def outputs(program:Program, scan, gradient, inputs:dict) -> dict:
  """The results and the gradients by name, in the order in which they are realized."""
  exec(program.source, scope := dict(FUNCTIONS))
  results, loss = scope["program"](scan, **inputs)
  named = {f"results[{i}]": result for i, result in enumerate(results)}
  for label, names in ("gradient", program.gradients), ("second gradient", program.second_order):
    if not names: break
    gradients = gradient(loss, *[inputs[name] for name in names])
    named |= {f"{label} to {name}": g for name, g in zip(names, gradients)}
    loss = sum(map(weighted, gradients))
  return named

def on_tinygrad(program:Program, arrays:Arrays) -> Arrays:
  inputs = {name: Tensor(a).realize() for name, a in arrays.items()}
  named = outputs(program, getattr(Tensor, program.method), Tensor.gradient, inputs)
  if program.together: Tensor.realize(*named.values())
  return {name: t.realize().numpy() for name, t in named.items()}

def torch_gradient(loss, *xs):
  if not loss.requires_grad: return [torch.zeros_like(x) for x in xs]
  return torch.autograd.grad(loss, xs, create_graph=True, materialize_grads=True)

def on_torch(program:Program, arrays:Arrays, dtype=torch.float64) -> Arrays:
  inputs = {name: torch.tensor(a, dtype=dtype, requires_grad=True) for name, a in arrays.items()}
  named = outputs(program, python_loop if program.method == "scan" else sequential, torch_gradient, inputs)
  return {name: t.detach().numpy() for name, t in named.items()}

# ***** judging *****

TOLERANCE = 1e-3   # of a tensor's largest value
LEAST_SCALE = .1   # terms that cancel leave their rounding behind, so a smaller tensor is judged as if it were this large
NUDGE = 1e-5       # about a hundred roundings
ATTEMPTS = 4

def differences(got:Arrays, want:Arrays, tolerance:float=TOLERANCE) -> list[str]:
  """A line for each tensor that is wrong."""
  return [f"{name}: {line}" for name in want if (line := difference(got[name], want[name], tolerance))]

def difference(got:np.ndarray, want:np.ndarray, tolerance:float) -> str|None:
  if got.shape != want.shape: return f"has the shape {got.shape}, not {want.shape}"
  wrong = ~(np.abs(got - want) <= tolerance * max(LEAST_SCALE, np.abs(want).max()))  # so that NaN is wrong
  if not wrong.any(): return None
  first = tuple(np.argwhere(wrong)[0].tolist())
  return f"{wrong.sum()} of {wrong.size} are wrong. At {first} it is {got[first]:.6g}, not {want[first]:.6g}"

def is_well_conditioned(program:Program, arrays:Arrays, want:Arrays) -> bool:
  """
  Whether the loop keeps its values in float32, and when the inputs are nudged either way. One of the two nudges flips a near tie.
  A tie that outlasts both is between equal functions of the inputs, so it does not matter which of them gets the gradient.
  """
  rng = np.random.default_rng(0)
  nudges = {name: NUDGE * rng.uniform(-1, 1, a.shape) for name, a in arrays.items()}
  runs = [on_torch(program, {name: a + sign * nudges[name] for name, a in arrays.items()}) for sign in (1, -1)]
  runs.append(on_torch(program, arrays, torch.float32))
  return not any(differences(run, want, TOLERANCE / 2) for run in runs)

class Case(NamedTuple):
  arrays: Arrays
  want: Arrays

def fair_case(program:Program, seed:int) -> Case|None:
  """Inputs that are ill-conditioned are drawn again, so that the program is still checked, and in full."""
  rng = np.random.default_rng(seed)
  for _ in range(ATTEMPTS):
    arrays = {name: rng.uniform(x.low, x.high, x.shape).astype(np.float32) for name, x in program.inputs.items()}
    if is_well_conditioned(program, arrays, want := on_torch(program, arrays)): return Case(arrays, want)
  return None
