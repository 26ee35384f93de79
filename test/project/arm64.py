"""Compiles the CPU's kernels for an Apple M1, and runs them in Unicorn."""
import contextlib, ctypes, struct
from unittest import mock
import unicorn
from unicorn import arm64_const as arm
from tinygrad import Context, Device
from tinygrad.engine import realize
from tinygrad.helpers import round_up
from tinygrad.runtime.support.elf import jit_loader

PAGE = 4096
# these are far below the host's buffers, which keep their addresses
RETURN_ADDRESS, CODE, STACK, STACK_BYTES = 0x1000, 0x100000, 0x1000000, 2**17
ARGUMENT_REGISTERS = [getattr(arm, f"UC_ARM64_REG_X{i}") for i in range(8)]

def page_spans(buffers):
  """The pages that hold the buffers, as disjoint ranges: two views of one allocation can share a page."""
  spans = []
  for buffer in sorted(buffers, key=lambda b: b.va_addr):
    start, stop = buffer.va_addr // PAGE * PAGE, round_up(buffer.va_addr + buffer.size, PAGE)
    if spans and start <= spans[-1].stop: spans[-1] = range(spans[-1].start, max(stop, spans[-1].stop))
    else: spans.append(range(start, stop))
  return spans

def new_machine(code, buffers):
  """Nothing else is mapped, so an access far outside a buffer raises."""
  machine = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM)
  machine.ctl_set_cpu_model(arm.UC_CPU_ARM64_MAX)
  machine.mem_map(RETURN_ADDRESS, PAGE)
  machine.mem_map(STACK, STACK_BYTES)
  machine.mem_map(CODE, round_up(len(code), PAGE))
  machine.mem_write(CODE, code)
  for span in page_spans(buffers): machine.mem_map_ptr(span.start, len(span), unicorn.UC_PROT_ALL, ctypes.c_void_p(span.start))
  return machine

def call(machine, arguments):
  """The first eight arguments go in registers, and the others on the stack."""
  for register, value in zip(ARGUMENT_REGISTERS, arguments): machine.reg_write(register, value)
  on_stack = b"".join(struct.pack("<q", value) for value in arguments[len(ARGUMENT_REGISTERS):])
  stack_pointer = STACK + STACK_BYTES - PAGE
  machine.mem_write(stack_pointer, on_stack)
  machine.reg_write(arm.UC_ARM64_REG_SP, stack_pointer)
  machine.reg_write(arm.UC_ARM64_REG_LR, RETURN_ADDRESS)
  machine.emu_start(CODE, RETURN_ADDRESS)

class EmulatedProgram:
  """Takes the place of the CPU's program. The threads of a launch run one after another."""
  def __init__(self, _, elf):
    self.code = jit_loader(elf.lib, base=CODE)
    self.thread_slot = next((slot for name, slot, *_ in elf.signature if name == "core_id"), None)

  def __call__(self, *buffers, global_size=(1, 1, 1), vals=(), **_):
    machine = new_machine(self.code, buffers)
    arguments = [*(buffer.va_addr for buffer in buffers), *vals]
    for thread in range(global_size[0]): call(machine, [thread if slot == self.thread_slot else x for slot, x in enumerate(arguments)])

@contextlib.contextmanager
def on_an_m1():
  """Fails if no kernel was emulated."""
  cpu = Device["CPU"]  # it is opened first, since it compiles some code of its own that the host runs
  with contextlib.ExitStack() as stack:
    stack.enter_context(Context(DEV="CPU:CLANG:arm64,apple-m1", SCACHE=0))
    stack.enter_context(mock.patch.dict(realize.runtime_cache, clear=True))
    loaded = stack.enter_context(mock.patch.object(cpu, "runtime_t", side_effect=EmulatedProgram))
    yield
    assert loaded.called, "no kernel was emulated"
