"""Statements run in an order that keeps what they read and write, at any depth."""
import pytest
from tinygrad import Device, Tensor, UOp, dtypes
from tinygrad.schedule.kernel.builder import Builder
from tinygrad.schedule.kernel.machine import Machine
from tinygrad.schedule.kernel.statements import Assign, For, If, While, emit
from tinygrad.uop.ops import KernelInfo, Ops

def run(program, values):
  def kernel(x):
    k = Builder(Machine(Device.DEFAULT))
    return emit(k, program(k, x)).sink(arg=KernelInfo(), tag=1)
  return Tensor(values).realize().custom_kernel(fxn=kernel)[0].tolist()

def register(k): return k.scratch((1,), dtypes.int).index(0)

def test_a_write_waits_for_the_reads_before_it():
  def swap(k, x): return [Assign(spare := register(k), x[0]), Assign(x[0], x[1]), Assign(x[1], spare)]
  assert run(swap, [1, 2]) == [2, 1]

def test_a_store_that_folds_away_keeps_the_order():
  def program(k, x): return [Assign(total := register(k), x[0] + 1), Assign(total, total * 1), Assign(x[1], total)]
  assert run(program, [1, 0]) == [1, 2]

def test_loops_nest_and_an_inner_bound_follows_the_outer_counter():
  def horner(k, x):
    (row,), total = k.loops(4), register(k)
    column, = k.loops(4 - row)
    digits = For((column,), [Assign(total, total * 10 + x[column])])
    return [For((row,), [Assign(total, UOp.const(0, dtypes.int)), digits, Assign(x[3 - row], total)])]
  assert run(horner, [1, 2, 3, 4]) == [1, 12, 123, 1234]

def test_conditions_see_the_writes_before_them():
  def program(k, x):
    (counter,), position = k.loops(4), register(k)
    body = [Assign(x[counter], x[counter] - 2), If(x[counter] > 0, [Assign(x[counter], x[counter] * 10)]),
            Assign(position, counter.cast(dtypes.int) + 1)]
    return [Assign(position, UOp.const(0, dtypes.int)), While(counter, position, body, x[2] > 0)]
  assert run(program, [5, 1, 2, 7]) == [30, -1, 0, 7]

@pytest.mark.parametrize("dependent", [False, True])
def test_a_team_meets_only_between_statements_that_depend_on_each_other(dependent):
  k = Builder(Machine(Device.DEFAULT))
  a, b, c = (register(k) for _ in range(3))
  done = emit(k, [Assign(a, c), Assign(b, a if dependent else c)], in_team=True)
  assert sum(u.op is Ops.BARRIER for u in done.toposort()) == 1 + dependent
