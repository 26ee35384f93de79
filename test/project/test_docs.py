"""Runs every Python example in the docs and in our docstrings, and the demo."""
import inspect, re, runpy, textwrap
import pytest
from tinygrad import Tensor
from extra.vendor import _ROOT

def examples(text): return [textwrap.dedent(code) for code in re.findall(r"```python.*?\n(.*?)```", text, re.S)]
PAGES = [*_ROOT.glob("*.md"), *_ROOT.glob("docs/*.md")]

@pytest.mark.parametrize("page", [p for p in sorted(PAGES) if examples(p.read_text())], ids=lambda p: p.name)
def test_page(page, capsys):
  """A page's examples run in order. The comment after a print is what it prints."""
  scope = {}
  for code in examples(page.read_text()):
    exec(code, scope)
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)

def test_docstring(capsys):
  for code in examples(inspect.getdoc(Tensor.associative_scan)): exec(code, {"Tensor": Tensor})
  assert capsys.readouterr().out.splitlines() == ["[1 3 3 5]", "[5.   4.5  5.25]", "[[1 1]", " [1 2]]"]

def test_docstring_of_scan(capsys):
  for code in examples(inspect.getdoc(Tensor.scan)): exec(code, {"Tensor": Tensor})
  assert capsys.readouterr().out.splitlines() == ["5.25 [8.  5.  4.5]", "[1.5 1.  1. ]"]

@pytest.mark.parametrize("name,printed", [("while_loop", "[ 1  1 53] [  0   8 100]"), ("searchsorted", "[0 1 4] [0 3 4]")])
def test_docstrings_of_the_other_loops(name, printed, capsys):
  for code in examples(inspect.getdoc(getattr(Tensor, name))): exec(code, {"Tensor": Tensor})
  assert capsys.readouterr().out.strip() == printed

@pytest.mark.parametrize("op", ["cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "masked_select", "nonzero"])
def test_docstrings_of_the_rewired_ops(op, capsys):
  scope = {"Tensor": Tensor}
  for code in examples(inspect.getdoc(getattr(Tensor, op))): exec(code, scope)
  assert capsys.readouterr().out

def test_links_resolve():
  links = [page.parent / link for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
  assert links and [link for link in links if not link.exists()] == []

def test_demo(capsys):
  runpy.run_path(str(_ROOT / "extra/demo.py"), run_name="__main__")
  assert "the results agree" in capsys.readouterr().out
