"""Our modules inside tinygrad/ have an order, and no type name of theirs means two things."""
import ast, collections, graphlib
from extra.vendor import _ROOT
from test.project.commands import run

PATHS = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "tinygrad", cwd=_ROOT).split()
MODULES = {path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): ast.parse((_ROOT / path).read_text()) for path in PATHS}

def imported(tree):
  """Inside functions too. A name that is a module stands for that, and not for its package."""
  named = [(node.module, f"{node.module}.{alias.name}") for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) for alias in node.names]
  return {member if member in MODULES else module for module, member in named} & set(MODULES)

def test_no_modules_import_each_other_in_a_circle():
  assert len(list(graphlib.TopologicalSorter({name: imported(tree) for name, tree in MODULES.items()}).static_order())) == len(MODULES) > 1

def test_no_type_name_is_defined_twice():
  def name(node): return node.name if isinstance(node, ast.ClassDef) else getattr(node.targets[0], "id", "") if isinstance(node, ast.Assign) else ""
  names = collections.Counter(name(node).lstrip("_") for tree in MODULES.values() for node in tree.body)
  assert [name for name, count in names.items() if count > 1 and name[:1].isupper() and not name.isupper()] == []
