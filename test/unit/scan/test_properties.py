"""Drawn scans on every lowering against the sequential oracle."""
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st
from tinygrad import dtypes, getenv
from test.scan_helpers import add, affine, compare, leaves, matmul, mul, segmented, supports, where
from test.scan_lowerings import forced, lowerings

def keep_first_max(l, r): return where(l < r, r, l)
def last_nonzero(l, r): return where(r != 0, r, l)

# each operator with the kinds of its leaves: n is the drawn dtype, b is bool, m is a 2x2 matrix of the drawn dtype
OPERATORS = {"lone": [(add, "n"), (mul, "n")], "slices": [(matmul, "m")],
             "pointwise": [(keep_first_max, "n"), (last_nonzero, "n"), (affine, "nn"), (segmented, "bn")]}
DTYPES = [np.float32, np.int32, np.int64] + [np.float64] * supports(dtypes.double)
STRUCTURES = {
  "tuple": (tuple, list),
  "dict": (lambda xs: {str(i): x for i, x in reversed(list(enumerate(xs)))}, lambda d: [d[k] for k in sorted(d)]),
  "nested": (lambda xs: [xs[0], {"rest": tuple(xs[1:])}], lambda s: [s[0], *s[1]["rest"]]),
}
# how to store an array so that a view of it gives the array back
VIEWS = {
  "plain": (lambda a: a, lambda t: t),
  "flipped": (lambda a: a[::-1], lambda t: t.flip(0)),
  "strided": (lambda a: a.repeat(2, 0), lambda t: t[::2]),
  "transposed": (lambda a: a.swapaxes(0, -1), lambda t: t.transpose(0, -1)),
}

@pytest.mark.parametrize("lowering", lowerings("lone"))
@settings(max_examples=getenv("EXAMPLES", 10), derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_agrees_with_a_loop(lowering, data):
  def pick(*options): return data.draw(st.sampled_from(options))
  op, kinds = pick(*[operator for body, some in OPERATORS.items() if lowering in lowerings(body) for operator in some])
  (pack, unpack), (store, view) = pick(*STRUCTURES.values()), pick(*VIEWS.values())
  shape = data.draw(st.lists(st.sampled_from([3, 1, 2, 9]), max_size=2))
  shape.insert(axis := data.draw(st.integers(0, len(shape))), pick(5, 2, 3, *([] if lowering in ("batched", "tree") else [13, 8, 19, 24])))
  dtype, reverse, start = pick(*DTYPES), pick(False, True), pick(None, "initial", "exclusive")
  rng = np.random.default_rng(data.draw(st.integers(0, 99)))
  def draw(kind, shape):
    if kind == "b": return np.asarray(rng.random(shape) < .3)
    shape = [*shape, 2, 2] if kind == "m" else shape
    return np.asarray(rng.uniform(-1, 1, shape) if np.dtype(dtype).kind == "f" else rng.integers(-1, 2, shape), dtype)
  # the first of two leaves may broadcast against the second
  shapes = [[1 if i + 1 < len(kinds) and d != axis and pick(False, True) else s for d, s in enumerate(shape)] for i in range(len(kinds))]
  arrays = [store(draw(kind, s)).copy() for kind, s in zip(kinds, shapes)]
  arrays += [draw(kind, s[:axis] + s[axis+1:]) for kind, s in zip(kinds, shapes) if start]
  used = pick(slice(None), slice(-1, None))

  def fn(l, r): return pack(leaves(op(unpack(l), unpack(r)) if len(kinds) > 1 else op(unpack(l)[0], unpack(r)[0])))
  def program(scan, *xs):
    initial = pack(xs[len(kinds):]) if start else None
    return unpack(scan(pack([view(x) for x in xs[:len(kinds)]]), fn, axis, reverse, initial=initial, exclusive=start == "exclusive"))[used]
  with forced(lowering): compare(program, *arrays)
