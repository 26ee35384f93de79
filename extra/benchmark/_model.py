"""Mamba-130M with random weights. A case's shape is (layers, tokens). Its arrays are the tokens, the weights, and for one token the states."""
import numpy as np

PREFILL, TOKEN, TRAINING = KINDS = "Mamba-130M prefill", "Mamba-130M token", "Mamba-130M AdamW step"
VOCABULARY, DIM, WIDTH, STATE, KERNEL, EPS = 50_280, 768, 1536, 16, 4, 1e-5
RATE = 1e-9  # so that every step has about the same results

def mixer_shapes(dim:int) -> dict[str, tuple[int, ...]]:
  width, rank = 2 * dim, dim // 16
  return {"in_proj.weight": (2 * width, dim), "conv1d.weight": (width, 1, KERNEL), "conv1d.bias": (width,),
          "x_proj.weight": (rank + 2 * STATE, width), "dt_proj.weight": (width, rank), "dt_proj.bias": (width,),
          "A_log": (width, STATE), "D": (width,), "out_proj.weight": (dim, width)}

LAYER = {"norm.weight": (DIM,)} | {f"mixer.{name}": shape for name, shape in mixer_shapes(DIM).items()}

def shapes(layers:int) -> dict[str, tuple[int, ...]]:
  """By transformers' names."""
  blocks = {f"backbone.layers.{i}.{name}": shape for i in range(layers) for name, shape in LAYER.items()}
  return {"backbone.embeddings.weight": (VOCABULARY, DIM), "backbone.norm_f.weight": (DIM,), **blocks}

def drawn(rng:np.random.Generator, name:str, shape:tuple[int, ...]) -> np.ndarray:
  uniform = 2 * rng.random(shape, np.float32) - 1
  if name.endswith("dt_proj.bias"): return 2 * uniform - 4.5
  return uniform + 1 if len(shape) == 1 or name.endswith("A_log") else uniform * shape[-1] ** -.5

def arrays(kind:str, layers:int, tokens:int) -> list[np.ndarray]:
  rng = np.random.default_rng(0)
  states = [drawn(rng, "state", shape) for _ in range(layers * (kind == TOKEN)) for shape in [(1, KERNEL - 1, WIDTH), (1, WIDTH, STATE)]]
  weights = [drawn(rng, *item) for item in shapes(layers).items()]
  return [rng.integers(0, VOCABULARY, (1, tokens + (kind == TRAINING)), np.int32), *weights, *states]

def split(layers:int, xs:list) -> tuple[list, list[tuple]]:
  """What follows the tokens, as the weights and a pair of states for each layer, if there are any."""
  count = len(shapes(layers))
  return xs[:count], list(zip(xs[count::2], xs[count+1::2]))

def by_layer(weights:list) -> list[list]: return [weights[first:first + len(LAYER)] for first in range(2, len(weights), len(LAYER))]
