"""The bound or the condition of a loop may depend on an outer loop."""
from tinygrad import Tensor, UOp, dtypes
from tinygrad.uop.ops import AxisType, KernelInfo

def test_a_triangle():
  def kernel(out, x):
    row = UOp.range(4, 0, AxisType.LOOP)
    column = UOp.range(row + 1, 1, AxisType.LOOP)
    total = out.after(row, column)[row]
    summed = total.store(total + x[column]).end(column)
    return out.after(summed)[row].store(out.after(summed)[row] * 2).end(row).sink(arg=KernelInfo(), tag=1)
  assert Tensor([0, 0, 0, 0]).realize().custom_kernel(Tensor([1, 2, 3, 4]).realize(), fxn=kernel)[0].tolist() == [2, 6, 12, 20]

def test_a_loop_of_one_pass_or_none_holds_only_its_own_body():
  def kernel(out, marks, x):
    row = UOp.range(4, 0, AxisType.LOOP)
    odd = UOp.range(row % 2, 1, AxisType.LOOP)
    marked = marks.after(odd)[row].store(x[row] * 3).end(odd)
    return UOp.group(marked, out[row].store(x[row] * 3 + 1)).end(row).sink(arg=KernelInfo(), tag=1)
  out, marks, _ = Tensor.custom_kernel(*[Tensor(x).realize() for x in ([0] * 4, [0] * 4, [1, 2, 3, 4])], fxn=kernel)
  assert (out.realize(marks).tolist(), marks.tolist()) == ([4, 7, 10, 13], [0, 6, 0, 12])

def test_a_condition_that_reads_an_outer_loop_leaves_it_open():
  row, again, x = UOp.range(4, 0, AxisType.LOOP), UOp.loop(1), UOp.placeholder((4,), dtypes.int, 0)
  halved = x.after(again)[row].store(x.after(again)[row] // 2)
  assert list(halved.end(again, x.after(halved)[row] > 1).ranges) == [row]
