"""A language model of Mamba or Mamba-2 blocks, which loads transformers' weights. As a script, it learns a sentence and recites it."""
from __future__ import annotations
import functools, json, math, os, pathlib
from typing import Any, Callable, Iterator, Sequence
from tinygrad import Context, Tensor, TinyJit, dtypes, nn
from .mamba import MambaBlock, MambaState, _dtype, _flags, _widen
from .mamba2 import Mamba2Block

Block = MambaBlock|Mamba2Block

class _Layer:
  def __init__(self, dim:int, mixer:Block, eps:float): self.norm, self.mixer = nn.RMSNorm(dim, eps), mixer

class _Backbone:
  def __init__(self, vocabulary:int, dim:int, layers:int, block:Callable[[int], Block], eps:float):
    self.embeddings, self.norm_f = nn.Embedding(vocabulary, dim), nn.RMSNorm(dim, eps)
    self.layers = [_Layer(dim, block(dim), eps) for _ in range(layers)]

class MambaLM:
  """`block(dim)` makes each layer's mixer. With `tied`, the embeddings also give the logits."""
  def __init__(self, vocabulary:int, dim:int, layers:int, block:Callable[[int], Block]=MambaBlock, tied:bool=True, eps:float=1e-5):
    self.backbone = _Backbone(vocabulary, dim, layers, block, eps)
    self.lm_head = None if tied else nn.Linear(dim, vocabulary, bias=False)

  @staticmethod
  def from_pretrained(folder:str|os.PathLike) -> MambaLM:
    """From the config.json and the safetensors of transformers' MambaForCausalLM or Mamba2ForCausalLM."""
    config = json.loads((pathlib.Path(folder) / "config.json").read_text(), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x)
    weights = {name: x for file in sorted(pathlib.Path(folder).glob("*.safetensors")) for name, x in nn.state.safe_load(file).items()}
    model = MambaLM(config["vocab_size"], config["hidden_size"], config["num_hidden_layers"], _block_of(config), "lm_head.weight" not in weights,
                    config.get("layer_norm_epsilon", 1e-5))
    if odd := weights.keys() ^ nn.state.get_state_dict(model).keys():
      raise ValueError(f"the safetensors in {folder} and a model of its config differ in {len(odd)} weights, such as {min(odd)}")
    nn.state.load_state_dict(model, weights, verbose=False)
    return model

  def __call__(self, tokens:Tensor, *, starts:Tensor|None=None) -> Tensor: return self.run(tokens, starts=starts)[0]

  def run(self, tokens:Tensor, state:Sequence[MambaState]|None=None, *, starts:Tensor|None=None) -> tuple[Tensor, list[MambaState]]:
    """The logits (batch, length, vocabulary) after each of `tokens` (batch, length), and the last state of each layer."""
    layers, embeddings = self.backbone.layers, self.backbone.embeddings
    if tokens.ndim != 2: raise ValueError(f"tokens must have shape (batch, length), got {tokens.shape}")
    if state is not None and len(state) != len(layers): raise ValueError(f"state must have one entry for each of {len(layers)} layers")
    (x,), last = _widen(embeddings(tokens)), list[MambaState]()
    for i, layer in enumerate(layers):
      y, after = layer.mixer.run(layer.norm(x), None if state is None else state[i], starts=starts)
      x, last = x + y, [*last, after]
    head = (self.lm_head or embeddings).weight
    return (self.backbone.norm_f(x) @ head.T).cast(_dtype(head)), last

  def loss(self, tokens:Tensor, *, starts:Tensor|None=None) -> Tensor:
    """The mean cross-entropy of each token after the first of its sequence. It is NaN if a token is not in the vocabulary."""
    if tokens.ndim != 2 or tokens.max_shape[1] < 2: raise ValueError(f"tokens must have shape (batch, at least 2), got {tokens.shape}")
    if starts is not None: starts = _flags(starts, *tokens.shape)
    logits, = _widen(self(tokens[:, :-1], starts=None if starts is None else starts[:, :-1]))
    losses = logits.logsumexp(-1) - logits.gather(-1, tokens[:, 1:, None])[..., 0]
    losses = losses + ((0 <= tokens) & (tokens < logits.shape[2])).all().where(0, math.nan)
    if starts is None: return losses.mean()
    counts = ~starts[:, 1:].expand(losses.shape)
    return counts.where(losses, 0).sum() / counts.sum().maximum(1)

  def generate(self, prompt:Tensor, temperature:float=0) -> Iterator[list[int]]:
    """Yields the next token of each row of `prompt` (batch, length), without end. At a temperature of 0 that is the likeliest."""
    def drawn(logits:Tensor) -> Tensor:
      last = logits[:, -1].float()
      return (last / temperature).softmax().multinomial() if temperature > 1e-20 else last.argmax(-1, keepdim=True)

    @TinyJit
    def step() -> None:
      logits, after = self.run(token, state)
      Tensor.realize(token.assign(drawn(logits)), *[old.assign(new) for layer in zip(state, after) for old, new in zip(*layer)])

    def tokens() -> Iterator[list[int]]:
      while True:
        yield token.flatten().data().tolist()
        step()
    if not temperature >= 0: raise ValueError(f"temperature must not be negative, got {temperature}")
    logits, state = self.run(prompt)
    token, state = drawn(logits).cast(dtypes.int32).clone(), [MambaState(*map(Tensor.clone, layer)) for layer in state]
    token.realize(*[x for layer in state for x in layer])
    return tokens()

def _block_of(config:dict[str, Any]) -> Callable[[int], Block]:
  supported = {"use_bias": False, "use_conv_bias": True, "hidden_act": "silu", "time_step_limit": [0, math.inf]}
  for name, value in supported.items():
    if config.get(name, value) != value: raise ValueError(f"the config has {name} = {config[name]}, and only {value} is supported")
  sizes = {"state": config["state_size"], "expand": config["expand"], "kernel": config["conv_kernel"]}
  match config.get("model_type"):
    case "mamba": return functools.partial(MambaBlock, **sizes, dt_rank=None if (rank := config["time_step_rank"]) == "auto" else rank)
    case "mamba2":
      return functools.partial(Mamba2Block, **sizes, head_dim=config["head_dim"], groups=config["n_groups"], eps=config["layer_norm_epsilon"])
    case other: raise ValueError(f"model_type must be mamba or mamba2, got {other!r}")

def train(model:MambaLM, tokens:Tensor, steps:int, rate:float=1e-2) -> float:
  """Takes `steps` of AdamW on one batch, and returns the last loss."""
  optimizer = nn.optim.AdamW(nn.state.get_parameters(model), lr=rate)

  @TinyJit
  def step(tokens:Tensor) -> Tensor:
    optimizer.zero_grad()
    return model.loss(tokens).backward().realize(*optimizer.schedule_step())
  with Context(TRAINING=1): return [float(step(tokens).item()) for _ in range(steps)][-1]

if __name__ == "__main__":
  Tensor.manual_seed(0)
  text, model = b"each step goes on from the state of the last", MambaLM(256, 32, 1)
  loss = train(model, Tensor([list(text)]), steps=60)
  recited = bytes(token for _, (token,) in zip(text[4:], model.generate(Tensor([list(text[:4])]))))
  print(f"loss {loss:.3f}: {text[:4].decode()}|{recited.decode(errors='replace')}")
