"""Matrix states in chunks, packed sequences, layers of RNNs, and whole language models."""
import collections, functools, json, runpy
import numpy as np
import pytest
import torch
from tinygrad import Context, Tensor, TinyJit, Variable, nn
from extra.recipes import linear_attention, mamba, recurrent, rnn
from extra.recipes.mamba2 import Mamba2Block
from extra.recipes.mamba_lm import MambaLM
from test.scan_helpers import compare, gates, kernels, leaves, uniform
from test.scan_models import with_gradients

pytestmark = pytest.mark.slow

def close(got, want, tol=1e-4): np.testing.assert_allclose(got.numpy(), want, rtol=tol, atol=tol)

# ***** matrix states *****

def loop(q, k, v, log_gate, S, update):
  q, k, log_gate = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k, log_gate))
  ys = []
  for t in range(v.shape[2]):
    S = update(t, S, log_gate[:, :, t, :, None].exp(), k[:, :, t, :, None], v[:, :, t, None])
    ys.append(q[:, :, t, None] @ S)
  return torch.cat(ys, 2), S

def attention(q, k, v, log_gate, S): return loop(q, k, v, log_gate, S, lambda t, S, gate, k, v: gate * S + k * v)

def delta_rule(q, k, v, log_gate, beta, S):
  beta = beta.repeat_interleave(v.shape[1] // beta.shape[1], 1)
  return loop(q, k, v, log_gate, S, lambda t, S, gate, k, v: gate * S + beta[:, :, t, None] * k * (v - k.mT @ (gate * S)))

def rwkv7(q, k, v, log_gate, a, b, S):
  return loop(q, k, v, log_gate, S, lambda t, S, gate, k, v: gate * S + b[:, :, t, :, None] * (a[:, :, t, None] @ S) + k * v)

def inputs(gate, *others, heads=2, n=10):
  """Among the gates are 1, 0, and one whose inverse is no float32."""
  log_gate = uniform(1, heads, n, gate, high=0)
  log_gate[0, 0, 2], log_gate[0, 1, 5, 0], log_gate[0, 0, 6:8] = 0, -np.inf, -70
  keys = [uniform(1, heads, n, size, seed=seed) / 2 for seed, size in enumerate((3, 3, *others))]
  return [*keys[:2], uniform(1, 2 if heads == 1 else 4 if len(others) < 2 else heads, n, 5), log_gate, *keys[2:]]

MODELS = {"Mamba-2": (linear_attention.gated_linear_attention, attention, inputs(1)),
          "GLA": (linear_attention.gated_linear_attention, attention, inputs(3)),
          "delta rule": (linear_attention.gated_delta_rule, delta_rule, inputs(1, 1)),
          "KDA": (linear_attention.gated_delta_rule, delta_rule, inputs(3, 1)),
          "RWKV-7": (linear_attention.rwkv7, rwkv7, inputs(3, 3, 3))}

@pytest.fixture(params=["in order", "side by side"])
def either_way(request, monkeypatch): monkeypatch.setattr(linear_attention, "_is_on_cpu", lambda _: request.param == "in order")

@pytest.mark.parametrize("name", MODELS)
def test_chunks_against_a_loop(name, either_way): against_a_loop(name, 4)

@pytest.mark.parametrize("name", ["KDA", "RWKV-7"])
def test_steps_against_a_loop(name): against_a_loop(name, 0)

def against_a_loop(name, chunk):
  ours, theirs, arrays = MODELS[name]
  compare(lambda _, *xs: ours(*xs, chunk=chunk), *arrays, uniform(1, arrays[2].shape[1], 3, 5), reference=lambda _, *xs: theirs(*xs))

def test_the_gradient_of_a_tiny_gate_is_exact(either_way):
  q, k, v, log_gate = map(Tensor, inputs(3))
  gate = log_gate.maximum(-40).exp().realize()
  got, want = (linear_attention.gated_linear_attention(q, k, v, gate.log(), chunk=chunk)[0].sum().gradient(gate)[0] for chunk in (4, 0))
  close(got, want.numpy())

@pytest.mark.parametrize("name", ["Mamba-2", "KDA"])
def test_a_nan_reaches_no_earlier_step(name, either_way):
  run, _, arrays = MODELS[name]
  spoiled = [np.where(np.arange(10)[:, None] < 6, a, np.float32(np.nan)) for a in arrays]
  got, want = (run(*map(Tensor, xs), chunk=4)[0].numpy() for xs in (spoiled, arrays))
  np.testing.assert_allclose(got[:, :, :6], want[:, :, :6], atol=1e-6)
  assert np.isnan(got[:, :, 6:]).all()

def test_chunks_broadcast_as_steps_do(either_way):
  _, k, v, log_gate = map(Tensor, inputs(1))
  got, want = (linear_attention.gated_linear_attention(Tensor(uniform(3, 1, 10, 1)), k, v, log_gate, .5, chunk=chunk) for chunk in (4, 0))
  for g, w in zip(got, want): np.testing.assert_allclose(g.numpy(), w.numpy(), atol=1e-5, strict=True)

def test_chunks_of_a_variable_length(either_way):
  run, _, arrays = MODELS["Mamba-2"]
  xs = [Tensor(a).realize() for a in arrays]
  jit = TinyJit(lambda n: run(*[x[:, :, :n] for x in xs], chunk=4)[1].contiguous())
  for n in 10, 1, 6: close(jit(Variable("n", 1, 10).bind(n)), run(*[x[:, :, :n] for x in xs])[1].numpy())

def test_chunks_of_a_variable_batch(either_way):
  run, _, arrays = MODELS["delta rule"]
  xs = [Tensor(np.concatenate([a, a / 2, a])).realize() for a in arrays]
  y, _ = run(*[x[:(n := Variable("n", 1, 3).bind(2))] for x in xs], chunk=4)
  assert y.shape[0] is n
  close(y.sum(0), run(*[x[:2] for x in xs])[0].sum(0).numpy())

def test_chunks_of_variable_keys_and_values(either_way):
  run, _, arrays = MODELS["KDA"]
  def outputs(keys, values, chunk):
    q, k, v, log_gate, beta = (Tensor(a).realize() for a in arrays)
    return run(q[..., :keys], k[..., :keys], v[..., :values], log_gate[..., :keys], beta, chunk=chunk)[0].sum(-1)
  close(outputs(Variable("keys", 1, 3).bind(2), Variable("values", 1, 5).bind(4), 4), outputs(2, 4, 0).numpy())

def test_chunks_of_an_empty_batch(either_way):
  run, _, arrays = MODELS["GLA"]
  assert [y.numpy().shape for y in run(*[Tensor(a[:0]) for a in arrays], chunk=4)] == [(0, 4, 10, 5), (0, 4, 3, 5)]

@pytest.mark.parametrize("name,sizes", [("Mamba-2", (128, 128, 64, 1)), ("KDA", (128, 128, 128, 128, 1))])
def test_training_stores_under_half_the_states(name, sizes):
  xs = [Tensor.empty(1, 8, 512, size) for size in sizes]
  with Context(NUM_CPU_THREADS=2): calls = kernels(*with_gradients(MODELS[name][0](*xs)[0], xs))
  assert sum(b.nbytes() for b in {b.base for call in calls for b in call.src[1:]}) < 4 * 8 * 512 * sizes[1] * sizes[2] / 2

def test_mlstm_goes_on_from_its_state():
  xs = [Tensor(a) for a in (*inputs(1)[:2], uniform(1, 2, 10, 5), uniform(1, 2, 10, 1) * 50, inputs(1)[3])]
  _, state = linear_attention.mlstm_with_state(*[x[:, :, :4] for x in xs])
  close(linear_attention.mlstm_with_state(*[x[:, :, 4:] for x in xs], state)[0], linear_attention.mlstm(*xs).numpy()[:, :, 4:])

# ***** packed sequences *****

def weights(gates, features=3, hidden=4, seed=0):
  return [uniform(gates * hidden, *more, seed=seed + i) for i, more in enumerate([(features,), (hidden,), (), ()])]

ROWS = uniform(1, 10, 3), uniform(1, 10, 3, seed=1)
PACKED = {
  **{name: lambda name=name: (MODELS[name][0], MODELS[name][2], 2) for name in ("GLA", "delta rule", "RWKV-7")},
  "in chunks": lambda: (functools.partial(MODELS["KDA"][0], chunk=4), MODELS["KDA"][2], 2),
  "mlstm": lambda: (linear_attention.mlstm, [*inputs(1)[:2], uniform(1, 2, 10, 5), uniform(1, 2, 10, 1), inputs(1)[3]], 2),
  "mingru": lambda: (recurrent.mingru, ROWS, 1),
  "mingru_log": lambda: (recurrent.mingru_log, ROWS, 1),
  "MinGRU": lambda: (recurrent.MinGRU(3), ROWS[:1], 1),
  "LRU": lambda: (recurrent.LRU(3), ROWS[:1], 1),
  "MambaBlock": lambda: (mamba.MambaBlock(3, state=2), ROWS[:1], 1),
  "Mamba2Block": lambda: (Mamba2Block(3, state=2, head_dim=3), ROWS[:1], 1),
  "gru": lambda: (functools.partial(rnn.gru, weights=rnn.Weights(*map(Tensor, weights(3)))), ROWS[:1], 1),
  "lstm": lambda: (functools.partial(rnn.lstm, weights=[[*map(Tensor, weights(4, seed=s))] for s in (0, 4)], bidirectional=True), ROWS[:1], 1),
}

@pytest.mark.parametrize("name", PACKED)
def test_packed_sequences_equal_separate_ones(name):
  run, arrays, axis = PACKED[name]()
  apart = [leaves(run(*map(Tensor, halves)))[0].numpy() for halves in zip(*[np.split(a, 2, axis) for a in arrays])]
  close(leaves(run(*map(Tensor, arrays), starts=Tensor(np.arange(10) == 5)[None]))[0], np.concatenate(apart, axis))
  with pytest.raises(ValueError, match="starts must have shape"): run(*map(Tensor, arrays), starts=Tensor.zeros(1, 9))

# ***** layers, directions and lengths *****

@pytest.mark.parametrize("name,count", [("gru", 3), ("lstm", 4)])
def test_two_bidirectional_layers_with_lengths(name, count):
  lengths, module = [6, 2, 4], getattr(torch.nn, name.upper())(3, 4, 2, batch_first=True, bidirectional=True).double()
  def ours(_, x, h, *flat):
    padded = (Tensor.arange(6)[:, None] < Tensor(lengths)[:, None, None]).where(x, np.nan)
    layers = [rnn.Weights(*flat[i:i+4]) for i in range(0, 16, 4)]
    return getattr(rnn, name)(padded, layers, h if name == "gru" else (h, h * 2), lengths=Tensor(lengths), bidirectional=True)
  def theirs(_, x, h, *flat):
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    y, last = torch.func.functional_call(module, dict(zip(module.state_dict(), flat)), (packed, h if name == "gru" else (h, h * 2)))
    return torch.nn.utils.rnn.pad_packed_sequence(y, batch_first=True)[0], last
  flat = [w for i, features in enumerate((3, 3, 8, 8)) for w in weights(count, features, seed=4 * i)]
  compare(ours, uniform(3, 6, 3), uniform(4, 3, 4), *flat, reference=theirs, order=int(name == "gru"))

@pytest.mark.parametrize("options,error,message", [
  ({"bidirectional": True}, ValueError, "2 directions"), ({"lengths": Tensor([1.])}, TypeError, "ints"),
  ({"lengths": Tensor([1, 2])}, ValueError, "lengths must have shape"), ({"state": Tensor.ones(1, 4)}, ValueError, r"\(1, batch, hidden\)")])
def test_bad_layers(options, error, message):
  with pytest.raises(error, match=message): rnn.gru(Tensor(ROWS[0]), [rnn.Weights(*map(Tensor, weights(3)))], **options)

def test_any_named_tuple_of_weights():
  own = collections.namedtuple("Own", rnn.Weights._fields)(*map(Tensor, weights(3)))
  close(rnn.gru(Tensor(ROWS[0]), own)[1], rnn.gru(Tensor(ROWS[0]), rnn.Weights(*own))[1].numpy())

# ***** language models *****

def test_dt_starts_in_mambas_range():
  dt = mamba.MambaBlock(256).dt_proj.bias.softplus().numpy()
  assert .00099 < dt.min() < .0012 and .08 < dt.max() < .101

def test_a_convolution_goes_on_from_its_state():
  def ours(_, x, weight, bias):
    first, state = mamba.causal_conv(x[:, :2], weight, bias)
    return first.cat(mamba.causal_conv(x[:, 2:], weight, bias, state)[0], dim=1)
  def theirs(_, x, weight, bias): return torch.nn.functional.conv1d(x.mT, weight[:, None], bias, padding=3, groups=3)[..., :10].mT
  compare(ours, ROWS[0], gates(3, 4), uniform(3), reference=theirs)

def saved(kind, folder):
  import transformers
  sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "state_size": 4}
  config = transformers.MambaConfig(**sizes) if kind == "mamba" else transformers.Mamba2Config(**sizes, num_heads=4, head_dim=8, n_groups=2)
  torch.manual_seed(0)
  model = transformers.AutoModelForCausalLM.from_config(config).eval()
  for weight in model.parameters(): torch.nn.init.normal_(weight, std=.5)
  model.save_pretrained(folder)
  return model

@pytest.mark.parametrize("kind", ["mamba", "mamba2"])
def test_logits_loss_and_generation_match_transformers(kind, tmp_path):
  theirs, tokens = saved(kind, tmp_path), np.random.default_rng(0).integers(2, 50, (2, 7), np.int32)
  ours, given = MambaLM.from_pretrained(tmp_path), torch.tensor(tokens).long()
  want = theirs(given, labels=given)
  close(ours(Tensor(tokens)), want.logits.detach())
  close(ours.loss(Tensor(tokens)), want.loss.detach())
  generated = theirs.generate(given, max_new_tokens=5, do_sample=False, eos_token_id=None)[:, 7:]
  assert [row for _, row in zip(range(5), ours.generate(Tensor(tokens)))] == generated.T.tolist()

@pytest.mark.parametrize("change,message", [({"use_bias": True}, "use_bias"), ({"model_type": "gpt2"}, "gpt2"),
                                            ({"num_hidden_layers": 1}, "layers.1")])
def test_a_config_that_does_not_fit(change, message, tmp_path):
  saved("mamba", tmp_path)
  (file := tmp_path / "config.json").write_text(json.dumps(json.loads(file.read_text()) | change))
  with pytest.raises(ValueError, match=message): MambaLM.from_pretrained(tmp_path)

def test_the_loss_of_packed_sequences():
  model, tokens = MambaLM(9, 4, 1), Tensor(np.arange(8, dtype=np.int32))
  Tensor.realize(*nn.state.get_parameters(model))
  close(model.loss(tokens[None], starts=tokens[None] == 4), model.loss(tokens.reshape(2, 4)).numpy())
  assert np.isnan(model.loss(Tensor([[1, 2, -100]])).item())

def test_the_language_model_learns_a_sentence(capsys):
  runpy.run_module("extra.recipes.mamba_lm", run_name="__main__")
  assert "each| step goes on from the state of the last" in capsys.readouterr().out
