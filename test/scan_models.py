"""Models whose states are only read out, and checks that no buffer holds them all."""
from tinygrad import Tensor
from tinygrad.uop.ops import Ops
from test.scan_helpers import affine, compare, gates, kernels, leaves, uniform

def attention(scan, q, k, v, g, **kwargs): return q, scan((g[..., None], k[..., None] * v[..., None, :]), affine, 1, **kwargs)[1]
def attention_inputs(n=21, keys=8, values=16, gate=None):
  return uniform(2, n, keys), uniform(2, n, keys, seed=1), uniform(2, n, values, seed=2), gates(2, n, gate or keys)

def amax(x, axis): return x.max(axis) if isinstance(x, Tensor) else x.amax(axis)

READOUTS = {
  "sum over keys": lambda q, S: (q[..., None] * S).sum(-2),
  "sum over values": lambda q, S: S.tanh().sum(-1) * q,
  "matmul": lambda q, S: q[..., None, :] @ S,
  "transposed matmul": lambda q, S: S.transpose(-1, -2) @ q[..., None],
  "merged axes": lambda q, S: (S * S).flatten(2).sum(-1),
  "sum over the batch": lambda q, S: (q[..., None] * S).sum(0).sum(1),
  "sum over steps": lambda q, S: (q[..., None] * S).sum(1),
  "everything": lambda q, S: (S * S).mean(),
  "last step": lambda q, S: S[:, -1] * 2,
  "part of the last step": lambda q, S: S[1, -1, 2:5] * 2,
  "together": lambda q, S: ((q[..., None] * S).sum(-2), S.sum(-1), S[:, -1].exp()),
}

def mamba(scan, u, dt, A, B, C, state=None):
  _, h = scan(((dt[..., None] * A).exp(), (dt * u)[..., None] * B[:, :, None]), affine, 1, initial=None if state is None else (1, state))
  return (h * C[:, :, None]).sum(-1) + u, h[:, -1] * 1.5

def mamba_inputs(n, width, size):
  return uniform(2, n, width), uniform(2, n, width, low=0), uniform(width, size, high=0), uniform(2, n, size), uniform(2, n, size, seed=1)

def largest_buffer(*outs): return max(b.max_numel() for call in kernels(*outs) for b in call.src[1:])

def tensors(arrays): return [Tensor(a).realize() for a in arrays]

def with_gradients(ys, xs):
  return [*leaves(ys), *sum(y.square().sum() for y in leaves(ys)).gradient(*[x for x in xs if x.is_floating_point()])]

def check(program, *arrays, states, order):
  """The values are right, and no buffer has as many elements as `states`."""
  ys = program(Tensor.associative_scan, *(xs := tensors(arrays)))
  assert largest_buffer(*(with_gradients(ys, xs) if order else leaves(ys))) < states
  compare(program, *arrays, order=order)

def resumed(reverse):
  def program(scan, q, k, v, g, state):
    S = attention(scan, q, k, v, g, reverse=reverse, initial=(1, state))[1]
    return (q[..., None] * S).sum(-2), S[:, 0 if reverse else -1] * 2
  return program

# lengths around a stretch and a chunk, and sizes that leave a remainder in a register and in a tile
SIZES = [(3, 3, 5), (16, 9, 4), (17, 70, 67), (48, 5, 300), (131, 33, 18), (259, 5, 9)]

def large_attention(n):
  """Returns the inputs, the result, and the bytes of all states."""
  xs = [Tensor.empty(16, n, 64) for _ in "qkvg"]
  return xs, READOUTS["sum over keys"](*attention(Tensor.associative_scan, *xs[:3], xs[3].exp())), 4 * 16 * n * 64 * 64

def large_mamba(n):
  xs = [Tensor.empty(shape) for shape in [(2, n, 768), (2, n, 768), (768, 16), (2, n, 16), (2, n, 16)]]
  return xs, mamba(Tensor.associative_scan, *xs)[0], 4 * 2 * n * 768 * 16

def bytes_written(*outs):
  def outputs(call): return {u.src[0].buf_uop for u in call.src[0].toposort() if u.op is Ops.STORE}
  return sum(b.max_numel() * b.element_size() for call in kernels(*outs) for b in outputs(call) if b.op is Ops.PARAM)
