"""
Draws programs around Tensor.scan and Tensor.associative_scan. A program is Python source that runs on tinygrad and on torch,
so the text that a failure prints is the text that ran. drawn_oracle.py defines the functions that it calls.
"""
import random
from typing import NamedTuple

Shape = tuple[int, ...]

class Input(NamedTuple):
  """Uniform random values."""
  shape: Shape
  low: float
  high: float

class Program(NamedTuple):
  method: str               # of Tensor, which the source calls as `scan`
  inputs: dict[str, Input]
  lines: list[str]          # they end by setting `results` and `loss`
  gradients: list[str]      # the inputs that the loss is differentiated by
  second_order: list[str]   # the inputs that those gradients are differentiated by
  together: bool            # one schedule realizes everything. otherwise each tensor has its own, results first

  @property
  def source(self) -> str:
    return "\n  ".join([f"def program(scan, {', '.join(self.inputs)}):", *self.lines, "return results, loss"])

  def __str__(self) -> str:
    notes = [f"scan: Tensor.{self.method}"]
    notes += [f"{name}: {x.shape} in [{x.low}, {x.high})" for name, x in self.inputs.items()]
    notes += [f"gradients to {self.gradients}, then to {self.second_order}"]
    notes += ["realized together" if self.together else "realized one after another"]
    return "\n".join([*(f"# {note}" for note in notes), self.source])

def as_tuple(names:list[str]) -> str: return f"({', '.join(names)}{',' * (len(names) == 1)})"
def without(shape:Shape, axis:int) -> Shape: return shape[:axis] + shape[axis+1:]

# ***** what both kinds of program share *****

# Rewrites fold these away, and with them whole statements of a kernel
NEUTRAL = ["1.0 * {a}", "1.0 * {a}", "0.0 * {a}", "-1.0 * {a}", "{a} + 0.0", "1.0 * {a} + {b}", "{a} + 0.0 * {b}", "{a} - 1.0"]
# A plain sum has a constant gradient, which folds too
LOSSES = ["weighted({a})"] * 4 + ["{a}.sum()"] * 3 + ["{a}.square().sum()"] * 2 + ["0.0 * {a}.sum()"]

class Draft:
  """A program that is being drawn."""
  def __init__(self, seed:int):
    self.rng = random.Random(seed)
    self.inputs: dict[str, Input] = {}
    self.lines: list[str] = []
    self.starts: list[str] = []  # the inputs that `initial` is made of

  def pick(self, *options): return self.rng.choice(options)
  def chance(self, probability:float) -> bool: return self.rng.random() < probability

  def some(self, names:list[str]) -> list[str]:
    """Any subset that is not empty, in any order. It is often all of them."""
    return self.rng.sample(names, self.pick(len(names), self.rng.randint(1, len(names))))

  def thinned(self, shape:Shape, keep:int|None=None) -> Shape:
    """A shape that broadcasts to this one, and has its size along the axis `keep`."""
    return tuple(size if axis == keep or self.chance(.6) else 1 for axis, size in enumerate(shape))

  def new_input(self, name:str, shape:Shape, low:float=-1, high:float=1) -> str:
    self.inputs[name] = Input(shape, low, high)
    return name

  def new_start(self, name:str, shape:Shape) -> str:
    self.starts.append(name)
    return self.new_input(name, shape)

  def targets(self) -> list[str]:
    """The inputs that get a gradient. With those of `initial` alone, the backward pass has the least to store."""
    if self.chance(.05): return []
    return self.some(self.starts if self.starts and self.chance(.25) else [*self.inputs])

  def finish(self, method:str, results:list[str]) -> Program:
    loss = " + ".join(self.pick(*LOSSES).format(a=result) for result in self.some(results))
    lines = [*self.lines, f"results = {as_tuple(results)}", f"loss = {loss}"]
    gradients, together = self.targets(), self.chance(.65)
    # compiling takes nearly all the time, and both of these multiply the kernels
    if not together: gradients = gradients[:2]
    if self.chance(.1): return Program(method, self.inputs, lines, gradients[:1], self.some([*self.inputs])[:2], together)
    return Program(method, self.inputs, lines, gradients, [], together)

# ***** steps of Tensor.scan *****

CARRY_SHAPES = [(1,), (2,), (5,), (16,), (2, 2), (3, 3), (8, 8), (4, 3), (7, 8), (17, 4), (1, 20), (9, 16), (2, 4, 4), (3, 2, 5), (70,)]
STEP_COUNTS = [1, 1, 2, 3, 3, 4, 7]

# Each has the carry's shape, as {a} does. {b} broadcasts to it
POINTWISE = ["{a} + {b}", "{a} * {b}", "({a} + {b}) * 2", "{a} - 0.5 * {b}", "({a} + {b}).tanh()", "{a} * {b}.sigmoid()",
             "{a}.maximum({b})", "where({b} > 0.1, {a}, -{b})"]
MIXING = ["{a}.flip({axis})", "shift({a}, {axis}, 1)", "{a}.roll(1, {axis})", "{a}.softmax({axis})", "{a}.cumsum({axis}) / 4",
          "{a} - {a}.mean({axis}, keepdim=True)", "{a} * ({a} * {b}).mean()", "{a} - amax({a} + {b}, {axis}, keepdim=True)"]
LOOPS = ["({a} + {b}).logcumsumexp({axis}) / 4", "({a} + {b}).cummax({axis})[0]", "({a} * {b}).sort({axis})[0]",
         "{a} - ({a} + {b}).topk(1, {axis})[0]", "{a}.gather({axis}, places({a}, {axis}))",
         "{a}.scatter_reduce({axis}, {a}.argmax({axis}, True), amax({a} * {b}, {axis}, True), 'sum')",
         "{a}.scatter({axis}, {a}.argmin({axis}, True), ({a} + {b}).mean({axis}, True))",
         "written({a}, {axis}, ({a} * {b}).argmax() % {a}.shape[{axis}], {b}.mean())",
         "scan({a}, lambda g, v: ((g := (g + v).tanh()), g), ({a} * {b}).mean({axis}), {axis})[1]",
         "while_loop({a}, lambda v: v.abs() > .3, lambda v: v * .6 + {b} * .1, max_steps=3)",
         "{a} + searched({a}.flatten().sort()[0], {b} - .37) * .01", "where(is_drawn({a}), {a} + {b}, 0 * {a})"]
BIASED = ["({a} + {b}) * 2", "({a} - {b}) * 0.5", "({a} + {b}).tanh()"]
TRANSPOSE = "{a}.transpose(-1, -2).reshape({a}.shape)"

class StepDraft(Draft):
  def __init__(self, seed:int):
    super().__init__(seed)
    self.shape = self.pick(*CARRY_SHAPES)
    self.values: list[str] = []    # of the carry's shape
    self.operands: list[str] = []  # that only broadcast to it

  def draw(self) -> Program:
    axis, count = self.rng.randint(0, len(self.shape)), self.pick(*STEP_COUNTS)
    carries = [f"c{i}" for i in range(self.pick(1, 2, 2, 3))]
    initial = [self.initial(i) for i in range(len(carries))]
    xs = [self.scanned(i, axis, count) for i in range(self.pick(1, 1, 2))]
    self.values += carries
    for i in range(self.pick(0, 1, 2)): self.capture(i)
    ys = self.step(carries, xs)
    lasts = [f"last{i}" for i in range(len(carries))]
    self.lines.append(f"{as_tuple(lasts)}, ys = scan({as_tuple(xs)}, step, {as_tuple(initial)}, {axis}, reverse={self.chance(.3)}, redraw=True)")
    return self.finish("scan", self.some(lasts + [self.after(i, axis) for i in range(ys)]))

  def initial(self, i:int) -> str:
    name = self.new_start(f"h{i}", self.shape)
    return name if self.chance(.85) else f"full_like({name}, {self.pick(0., 1., -1.)})"

  def scanned(self, i:int, axis:int, count:int) -> str:
    shape = self.shape if self.chance(.7) else self.thinned(self.shape)
    (self.values if shape == self.shape else self.operands).append(f"x{i}")
    return self.new_input(f"x{i}", (*shape[:axis], count, *shape[axis:]))

  def capture(self, i:int) -> None:
    shape = self.pick(self.shape, self.shape, self.shape[-1:], ())
    (self.values if shape == self.shape else self.operands).append(self.new_input(f"w{i}", shape))

  def step(self, carries:list[str], xs:list[str]) -> int:
    """Writes the step, and returns how many leaves its `y` has."""
    self.lines += ["def step(carry, x):", f"  {as_tuple(carries)}, {as_tuple(xs)} = carry, x"]
    for i in range(self.pick(0, 0, 1, 2, 4)):
      self.lines.append(f"  v{i} = {self.expression(self.recent())}")
      self.values.append(f"v{i}")
    # carries swap when each is updated from another
    sources = carries[1:] + carries[:1] if self.chance(.5) else carries
    update = self.biased if self.chance(.25) else self.update
    updates = [update(source) for source in sources]
    ys = [self.update(self.recent()) for _ in range(self.pick(0, 1, 1, 2))]
    self.lines.append(f"  return {as_tuple(updates)}, {as_tuple(ys) if ys else None}")
    return len(ys)

  def recent(self) -> str: return self.pick(self.values[-1], self.pick(*self.values))

  def update(self, source:str) -> str:
    if self.chance(.15): return source
    if self.chance(.15): return self.recent()
    return self.expression(source)

  def biased(self, source:str) -> str:
    """With a captured tensor of its own, whose gradient then shares its terms with the carry's."""
    return self.pick(*BIASED).format(a=source, b=self.new_input(f"bias_{source}", self.shape))

  def expression(self, a:str) -> str:
    if self.chance(.08): return f"{a} @ {self.new_input('W', (self.shape[-1],) * 2, -.4, .4)}"
    if self.chance(.12) and len(self.shape) > 1: return TRANSPOSE.format(a=a)
    form = self.pick(*self.pick(NEUTRAL, POINTWISE, POINTWISE, MIXING, LOOPS))
    b = self.pick(self.recent(), *self.values, *self.operands)
    return form.format(a=a, b=b, axis=self.rng.randrange(len(self.shape)))

  def after(self, i:int, axis:int) -> str:
    """What becomes of one leaf of `ys`."""
    form = self.pick("{a}", "{a}", "{a}", "{a}.tanh()", "{a}.sum({axis})", "amax({a}, {axis})", "amax({a} - shift({a}, {axis}, 1), {axis})")
    self.lines.append(f"y{i} = " + form.format(a=f"ys[{i}]", axis=self.pick(axis, -1)))
    return f"y{i}"

# ***** readouts of Tensor.associative_scan *****

# On both sides of the 8 lanes that a fused readout needs, of a SIMD register, and of the 16 steps between checkpoints
LANE_SHAPES = [(3,), (8,), (24,), (67,), (2, 4), (3, 5), (4, 16), (9, 8), (2, 3, 4), (2, 8, 16)]
LENGTHS = [1, 2, 3, 8, 12, 15, 17, 33, 50]

# Each has the shape of the states, as {a} does. {b} broadcasts to it
MAPS = ["{a} * {b}", "{a} * {b}", "{a} * {b} + {b} * {b}", "{a} + {b}", "{a}.tanh()", "{a}.square()", "where({b} > 0.1, {a}, 0.5 * {a})"]
MOVES = ["{a} - shift({a}, {axis}, {by})", "{a} - shift({a}, {axis}, {by})", "shift({a}, {axis}, {by})", "{a}.flip({axis})",
         "{a} - {a}.mean({axis}, keepdim=True)"]
REDUCES = ["{a}.sum({axis})", "{a}.sum({axis})", "{a}.mean({axis}).tanh()", "amax({a}, {axis})", "amax({a}, {axis})", "amax({a}, {axis})",
           "{a}.sum()", "2 * at({a}, {axis}, -1)", "at({a}, {axis}, 0)", "{a}"]

class ReadoutDraft(Draft):
  def __init__(self, seed:int):
    super().__init__(seed)
    lanes = self.pick(*LANE_SHAPES)
    self.axis = self.rng.randint(0, len(lanes))
    self.shape = (*lanes[:self.axis], self.pick(*LENGTHS), *lanes[self.axis:])

  def draw(self) -> Program:
    states = self.scan_of_pairs() if self.chance(.75) else self.scan_of_one()
    results = [self.readout(f"y{i}", self.pick(*states)) for i in range(self.pick(1, 1, 2))]
    return self.finish("associative_scan", results)

  def scan_of_pairs(self) -> list[str]:
    """Writes the scan, and returns the names to read out, each as often as it should be picked."""
    gate_shape = self.shape if self.chance(.5) else self.thinned(self.shape, self.axis)
    gate = self.pick(*["{a}"] * 10, "({a} - 1).exp()", "full_like({a}, 1.0)", "full_like({a}, 0.0)", "-1.0 * {a}")
    leaves = [gate.format(a=self.new_input("a", gate_shape, .6, 1)), self.term()]
    initial = [self.initial("a0", gate_shape), self.initial("h0", self.shape)] if self.chance(.45) else []
    fn = self.pick("affine", "affine", "affine", "affine", "max_plus")
    self.lines.append(f"A, h = scan({as_tuple(leaves)}, {fn}, {self.options(as_tuple(initial) if initial else None)})")
    return ["h"] * 6 + ["A"]

  def scan_of_one(self) -> list[str]:
    leaf, fn = self.pick(("{a}", "l + r"), ("{a}", "l.maximum(r)"), ("1 + 0.2 * {a}", "l * r"), ("0.2 * {a}", "l + r + w * l * r"))
    if "w" in fn: self.new_input("w", ())
    initial = self.initial("h0", self.shape) if self.chance(.45) else None
    self.lines.append(f"h = scan({leaf.format(a=self.term())}, lambda l, r: {fn}, {self.options(initial)})")
    return ["h"]

  def term(self) -> str:
    """A leaf of the shape of the states: an input, or an outer product as in linear attention."""
    if self.chance(.6): return self.new_input("b", self.shape)
    keys = self.thinned(self.shape, self.axis)
    values = tuple(size if key == 1 or self.chance(.5) else 1 for size, key in zip(self.shape, keys))
    return f"{self.new_input('k', keys)} * {self.new_input('v', values)}"

  def initial(self, name:str, leaf_shape:Shape) -> str:
    if self.chance(.2): return str(self.pick(0., 1., -1.))
    shape = without(leaf_shape, self.axis)
    return self.new_start(name, shape if self.chance(.7) else self.thinned(shape))

  def options(self, initial:str|None) -> str:
    options = f"{self.axis}, reverse={self.chance(.3)}"
    return options if initial is None else f"{options}, initial={initial}, exclusive={self.chance(.2)}"

  def readout(self, name:str, state:str) -> str:
    forms = [self.pick(*self.pick(MAPS, MAPS, MOVES, MOVES, NEUTRAL)) for _ in range(self.pick(0, 1, 1, 2))]
    for form in [*forms, self.pick(*REDUCES)]:
      axis = self.pick(self.axis, self.rng.randrange(len(self.shape)))
      b = self.operand() if "{b}" in form else None
      value = form.format(a=state, b=b, axis=axis, by=self.pick(1, 2, -1))
      if value != name: self.lines.append(f"{name} = {value}")
      state = name
    return name

  def operand(self) -> str:
    """A new input, or one that the scan reads too."""
    known = [name for name, x in self.inputs.items() if len(x.shape) == len(self.shape)]
    return self.pick(*known) if self.chance(.5) else self.new_input(f"q{len(known)}", self.thinned(self.shape))

KINDS = {"step": StepDraft, "readout": ReadoutDraft}

def draw(kind:str, seed:int) -> Program: return KINDS[kind](seed).draw()
