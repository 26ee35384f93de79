"""
IIR filters along the last axis, as scipy.signal has them. Each returns its output and its last state, which is scipy's `zf`.

`lengths` (...) gives the samples that count in each signal. Past those the output is 0, and the state stays.
"""
from tinygrad import Tensor, dtypes
from tinygrad.dtype import least_upper_dtype, least_upper_float

def _filter(b:Tensor, a:Tensor, x:Tensor, state:Tensor|None, lengths:Tensor|None) -> tuple[Tensor, Tensor]:
  """Sections (sections, order + 1) in series, each in transposed direct form II. The state is (sections, ..., order)."""
  if x.ndim == 0: raise ValueError("x must have a last axis of samples, got a 0-d tensor")
  (*batch, length), (sections, taps) = x.shape, b.shape
  if lengths is not None and (lengths.shape != tuple(batch) or not dtypes.is_int(lengths.dtype)):
    raise ValueError(f"lengths must be integers of shape {tuple(batch)}, got {lengths.dtype} of shape {lengths.shape}")
  dtype = least_upper_float(least_upper_dtype(b.dtype, a.dtype, x.dtype))
  if state is None: state = Tensor.zeros(sections, *batch, taps - 1, dtype=dtype, buffer=False)
  if state.shape != (sections, *batch, taps - 1):
    raise ValueError(f"the state of {sections} sections has shape {state.shape}, not {(sections, *batch, taps - 1)}")
  wide = least_upper_dtype(dtype, state.dtype, dtypes.float32)
  b, a = (coefficients.cast(wide) / a[:, :1].cast(wide) for coefficients in (b, a))

  def step(delays:list[Tensor], x:tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
    sample, is_live = x
    sample, after = is_live.where(sample, 0), []
    for i, held in enumerate(delays):
      held_on = held.pad((0, 1))
      out = b[i, 0] * sample + held_on[..., :1]
      after.append(is_live.where(held_on[..., 1:] + b[i, 1:] * sample - a[i, 1:] * out, held))
      sample = out
    return after, is_live.where(sample, 0)
  live = (Tensor.arange(length) < (int(length) if lengths is None else lengths.unsqueeze(-1))).expand(x.shape)
  last, y = Tensor.scan((x.cast(wide).unsqueeze(-1), live.unsqueeze(-1)), step, [state[i].cast(wide) for i in range(sections)], len(batch))
  return y.squeeze(-1).cast(dtype), Tensor.stack(*last).cast(least_upper_dtype(dtype, state.dtype))

def lfilter(b:Tensor, a:Tensor, x:Tensor, state:Tensor|None=None, lengths:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """`a[0]*y[n] = b[0]*x[n] + b[1]*x[n-1] + ... - a[1]*y[n-1] - ...`. The state is (..., order). Above an order of 4 or so, use `sosfilt`."""
  if b.ndim != 1 or a.ndim != 1 or 0 in b.shape + a.shape: raise ValueError(f"b and a must be 1-D and not empty, got shapes {b.shape} and {a.shape}")
  taps = max(int(b.shape[0]), int(a.shape[0]))
  y, last = _filter(b.pad_to(taps)[None], a.pad_to(taps)[None], x, None if state is None else state[None], lengths)
  return y, last[0]

def sosfilt(sos:Tensor, x:Tensor, state:Tensor|None=None, lengths:Tensor|None=None) -> tuple[Tensor, Tensor]:
  """Each row of `sos` (sections, 6) is the `b` and then the `a` of a filter of order 2. The state is (sections, ..., 2)."""
  if sos.ndim != 2 or sos.shape[0] == 0 or sos.shape[1] != 6: raise ValueError(f"sos must have shape (sections, 6), got {sos.shape}")
  return _filter(sos[:, :3], sos[:, 3:], x, state, lengths)

if __name__ == "__main__":
  print("step response of a low-pass filter:", lfilter(Tensor([.5]), Tensor([1, -.5]), Tensor.ones(6))[0].tolist())
