"""A long linear recurrence, h[t] = a[t]*h[t-1] + b[t], by associative_scan and by a sequential loop."""
import sys, time
import numpy as np
from tinygrad import Device, Tensor, TinyJit

def _affine(left:tuple[Tensor, Tensor], right:tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
  return left[0] * right[0], right[0] * left[1] + right[1]

def _main(length:int=2**22) -> None:
  if not hasattr(Tensor, "associative_scan"): sys.exit("error: this is stock tinygrad. Run: python3 extra/run.py demo")
  rng = np.random.default_rng(0)
  a, b = rng.uniform(.9, 1, length).astype(np.float32), rng.uniform(-1, 1, length).astype(np.float32)
  print(f"h[t] = a[t]*h[t-1] + b[t] for {length:,} steps on {Device.DEFAULT}")

  steps, h, expected = zip(a.tolist(), b.tolist()), 0., []
  start = time.perf_counter()
  for a_t, b_t in steps: expected.append(h := a_t * h + b_t)
  print(f"  sequential Python loop {(time.perf_counter() - start) * 1e3:8.1f} ms")

  scan, inputs, times = TinyJit(lambda a, b: Tensor.associative_scan((a, b), _affine)[1]), (Tensor(a).realize(), Tensor(b).realize()), []
  for _ in range(10):
    start, result = time.perf_counter(), scan(*inputs)
    Device.default.synchronize()
    times.append(time.perf_counter() - start)
  print(f"  associative_scan       {min(times) * 1e3:8.1f} ms (the first call, which compiles, took {times[0]:.1f} s)")

  if not (error := np.abs(result.numpy() - expected).max()) < 1e-4: sys.exit(f"error: the results differ by {error}")
  print(f"  the results agree, to {error:.1e}")

if __name__ == "__main__": _main()
