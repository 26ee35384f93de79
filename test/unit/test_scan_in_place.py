"""In-place operators on an operand of `fn` make a new tensor."""
from tinygrad import Tensor

def test_operand_keeps_its_value():
  def fn(l, r):
    a, b = r
    a *= l[0]
    b.assign(b + r[0] * l[1])
    return a, b
  a, b = Tensor([.5, .5, .5]).realize(), Tensor([1., 2, 3]).realize()
  assert [y.tolist() for y in (*Tensor.associative_scan((a, b), fn), a, b)] == [[.5, .25, .125], [1, 2.5, 4.25], [.5] * 3, [1, 2, 3]]

def test_it_broadcasts():
  def fn(l, r):
    scale = r[0]
    scale *= l[1]
    return l[0] * r[0], scale + r[1]
  assert Tensor.associative_scan((Tensor([[2], [3]]), Tensor([[1, 2], [1, 1]])), fn)[1].tolist() == [[1, 2], [4, 7]]
