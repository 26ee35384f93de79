"""The tree as it is after some of the patches. Git holds our files in their final form, so the later patches are taken back out of them."""
import ast, collections, copy, functools, re
from typing import Iterator, NamedTuple
from extra._edits import EDITS
from extra._stack import STACK, Patch
from extra.vendor import _ROOT, _VendorError, _apply, _defined_name, _edited

Files = dict[str, bytes]

def stage(base:Files, patches:list[Patch], upstream_layout:bool) -> Files:
  edits = [edit for patch in patches for edit in EDITS.get(patch.name, ())]
  edits += [edit for patch in patches for edit in patch.upstream_tests if edit.path in base]
  ours = _sources(patches, used_upstream=" ".join(edit.text for edit in edits))
  for patch in patches:
    for name in patch.tests: ours[name] = (_ROOT / name).read_text()
    for name in patch.value_tests: ours[_in_backend(name) if upstream_layout else name] = (_ROOT / name).read_text()
  if taken := sorted(set(ours) & set(base)): raise _VendorError(f"{taken[0]} is there already. Has the stack been applied before?")
  return _edited(base, edits) | {name: text.encode() for name, text in ours.items()}

def _in_backend(name:str) -> str:
  return "test/backend/" + ("test_associative_scan.py" if name == "test/test_ops.py" else name.rpartition("/")[2])

def _sources(patches:list[Patch], used_upstream:str) -> dict[str, str]:
  sources = {f"tinygrad/{name}": (_ROOT / "tinygrad" / name).read_text() for patch in patches for name in patch.files}
  for edit in (edit for patch in reversed(STACK) if patch not in patches for edit in patch.unhook):
    if edit.path in sources: sources[edit.path] = _apply(sources[edit.path], edit)
  while (pruned := _without_unused(sources, used_upstream)) != sources: sources = pruned
  return sources

def _names(node:ast.AST) -> collections.Counter[str]:
  """How often each name is read, in code or in a quoted annotation."""
  def read(n:ast.AST) -> object:
    return n.id if isinstance(n, ast.Name) else n.attr if isinstance(n, ast.Attribute) else n.value if isinstance(n, ast.Constant) else None
  return collections.Counter(name for n in ast.walk(node) if isinstance(name := read(n), str))

def _definitions(tree:ast.Module) -> Iterator[ast.stmt]:
  for node in tree.body:
    if isinstance(node, (ast.FunctionDef, ast.ClassDef, ast.Assign)): yield node
    if isinstance(node, ast.ClassDef): yield from (n for n in node.body if isinstance(n, ast.FunctionDef) and not n.name.startswith("__"))

class _Module(NamedTuple):
  names: collections.Counter[str]
  definitions: list[tuple[ast.stmt, str, int]]  # each with its name, and how often it reads that name itself
  imports: list[ast.Import|ast.ImportFrom]

# most files are the same from one patch to the next
@functools.cache
def _parse(source:str) -> _Module:
  tree = ast.parse(source)
  definitions = [(node, name, _names(node)[name]) for node in _definitions(tree) if (name := _defined_name(node))]
  imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom)) and getattr(node, "module", "") != "__future__"]
  return _Module(_names(tree), definitions, imports)

def _without_unused(sources:dict[str, str], used_upstream:str) -> dict[str, str]:
  """Drops the definitions and imports that only a later patch has a use for."""
  used = collections.Counter(re.findall(r"\w+", used_upstream))
  for source in sources.values(): used.update(_parse(source).names)
  pruned = {}
  for path, source in sources.items():
    module, lines = _parse(source), source.splitlines(keepends=True)
    for node, name, own_uses in module.definitions:
      if used[name] == own_uses: _blank(lines, node, "")
    for node in module.imports: _trim_import(lines, node, module.names)
    pruned[path] = _tidy("".join(lines))
  return pruned

def _blank(lines:list[str], node:ast.stmt, text:str) -> None:
  """Puts `text` in place of the node, and keeps the numbering of the lines."""
  first = min(n.lineno for n in (node, *getattr(node, "decorator_list", ()))) - 1
  while not isinstance(node, (ast.Import, ast.ImportFrom)) and lines[first-1].lstrip().startswith("#"): first -= 1
  for i in range(first, node.end_lineno or 0): lines[i] = text if i == first else ""

def _trim_import(lines:list[str], node:ast.Import|ast.ImportFrom, used:collections.Counter[str]) -> None:
  kept = [alias for alias in node.names if used[alias.asname or alias.name.partition(".")[0]]]
  if kept == node.names: return
  trimmed = copy.copy(node)
  trimmed.names = kept
  _blank(lines, node, ast.unparse(trimmed) + "\n" if kept else "")

def _tidy(source:str) -> str:
  source = re.sub(r"^# \*{5}.*\n(?=\s*(# \*{5}|\Z))", "", source, flags=re.M)  # a heading with nothing under it
  return re.sub(r"\n{3,}", "\n\n", source).rstrip("\n") + "\n"
