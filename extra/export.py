"""
Exports the stack of patches. By default prints it as one diff, for `git apply` on tinygrad 0.14.0.
With --onto, commits it patch by patch. With --count, prints each patch's size as upstream counts lines.
"""
import argparse, difflib, functools, io, pathlib, subprocess, sys, token, tokenize
from typing import Iterator, NamedTuple
sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent))
from extra._edits import EDITS
from extra._stack import PARTS, SPARE_LINES, STACK, UNTIL, Patch
from extra.vendor import _ROOT, _VendorError, _edited, _read_tree, _stock

Files = dict[str, bytes]

def _matching(*patterns:str) -> list[str]: return [path.relative_to(_ROOT).as_posix() for pattern in patterns for path in sorted(_ROOT.glob(pattern))]

def _in_backend(name:str) -> str:
  """Upstream's folder is flat, so the subject goes into the name."""
  subject, test = pathlib.PurePosixPath(name).parts[-2:]
  return "test/backend/" + {"test": "test_associative_scan.py", "fixes": test}.get(subject, test.replace("test_", f"test_{subject}_", 1))

def _added(patch:Patch, upstream_layout:bool) -> dict[str, str]:
  """Where each of the patch's files goes, and where it is here."""
  files = {name: name for name in _matching(*[f"tinygrad/{name}" for name in patch.files], *patch.tests)}
  return files | {_in_backend(name) if upstream_layout else name: name for name in _matching(*patch.value_tests)}

def stage(base:Files, patches:list[Patch], upstream_layout:bool) -> Files:
  """The tree after `patches`."""
  edits = [edit for patch in patches for edit in EDITS[patch.name]]
  edits += [edit for patch in patches for edit in patch.upstream_tests if edit.path in base]
  ours = {to: (_ROOT / name).read_bytes() for patch in patches for to, name in _added(patch, upstream_layout).items()}
  if taken := sorted(set(ours) & set(base)): raise _VendorError(f"{taken[0]} is there already. Has the stack been applied before?")
  return _edited(base, edits) | ours

def _changes(old:Files, new:Files) -> dict[str, tuple[str, str]]:
  """The old and new text of each file that changes. A new file's old text is empty."""
  return {name: (old.get(name, b"").decode(), data.decode()) for name, data in sorted(new.items()) if data != old.get(name)}

@functools.cache
def _code_lines(source:str) -> int:
  """Lines that hold more than a comment or a docstring."""
  lines: set[int] = set()
  for t in tokenize.generate_tokens(io.StringIO(source).readline):
    is_docstring = t.type == token.STRING and t.string.startswith('"""') and t.line.lstrip().startswith('"""')
    if t.type in (token.OP, token.NAME, token.NUMBER, token.STRING) and not is_docstring: lines.update(range(t.start[0], t.end[0]+1))
  return len(lines)

class _Step(NamedTuple):
  patch: Patch
  changes: dict[str, tuple[str, str]]
  lines: int  # that it adds to tinygrad/
  total: int  # with the patches before it

def _steps(base:Files, patches:list[Patch]) -> Iterator[_Step]:
  before, total = base, 0
  for count, patch in enumerate(patches, 1):
    changes = _changes(before, before := stage(base, patches[:count], upstream_layout=True))
    lines = sum(_code_lines(new) - _code_lines(old) for name, (old, new) in changes.items() if name.startswith("tinygrad/"))
    yield _Step(patch, changes, lines, total := total + lines)

# ***** one diff *****

def _print_diff(patches:list[Patch]) -> None:
  for name, (old, new) in _changes(stock := _stock(), stage(stock, patches, upstream_layout=False)).items():
    header = f"diff --git a/{name} b/{name}\n" + ("" if old else "new file mode 100644\n")
    lines = difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{name}" if old else "/dev/null", f"b/{name}")
    sys.stdout.buffer.write("".join([header, *lines]).encode())

# ***** sizes *****

def _print_sizes(patches:list[Patch]) -> None:
  over = []
  print("lines  total  patch")
  for patch, _, lines, total in _steps(_stock(), patches):
    print(f"{lines:+5d}  {total:5d}  {patch.name}" + (f", of at most {patch.budget}" if patch.budget else ""))
    if patch.budget and lines > patch.budget: over.append(patch.name)
  if over: raise _VendorError(f"over the line budget: {', '.join(over)}")

# ***** commits *****

def _git(checkout:pathlib.Path, *arguments:str) -> str:
  done = subprocess.run(["git", "-C", str(checkout), *arguments], capture_output=True, text=True)
  if done.returncode: raise _VendorError(f"git {arguments[0]} failed in {checkout}: {(done.stderr or done.stdout).strip()}")
  return done.stdout.strip()

def _read_checkout(checkout:pathlib.Path) -> Files:
  if not (checkout / "tinygrad/tensor.py").is_file(): raise _VendorError(f"{checkout} is not a checkout of tinygrad: it has no tinygrad/tensor.py")
  if _git(checkout, "rev-parse", "--show-prefix"): raise _VendorError(f"{checkout} is not the root of a git checkout")
  if dirty := _git(checkout, "status", "--porcelain", "--untracked-files=all"):
    raise _VendorError(f"{checkout} has changes that are not committed, such as {dirty.splitlines()[0].split(maxsplit=1)[1]}")
  tests = {p.relative_to(checkout).as_posix(): p.read_bytes() for p in checkout.glob("test/**/*.py")}
  return _read_tree(checkout) | tests

def _commit_onto(checkout:pathlib.Path, patches:list[Patch]) -> None:
  steps, start = list(_steps(_read_checkout(checkout), patches)), _git(checkout, "rev-parse", "HEAD")
  try:
    for patch, changes, lines, total in (step for step in steps if step.changes):
      for name, (_, text) in changes.items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        (checkout / name).write_bytes(text.encode())
      _git(checkout, "add", "--force", "--", *changes)
      _git(checkout, "commit", "--quiet", "--message", patch.commit_message(over_cap=lines > 0 and total > SPARE_LINES))
  except BaseException:
    # the checkout was clean, so all that this drops is ours
    _git(checkout, "reset", "--quiet", "--hard", start)
    _git(checkout, "clean", "--quiet", "--force", "-d", "--", *[name for step in steps for name in step.changes])
    raise
  print(_git(checkout, "log", "--oneline", "--reverse", f"{start}.."))

def _main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  which, action = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
  which.add_argument("--part", choices=list(PARTS), help="only a change that stands alone (default: all)")
  which.add_argument("--until", choices=list(UNTIL), help="only the stack up to this patch")
  action.add_argument("--onto", type=pathlib.Path, metavar="DIR", help="a clean git checkout of tinygrad")
  action.add_argument("--count", action="store_true", help="fails if a patch is over its budget")
  args = parser.parse_args()
  patches = PARTS[args.part] if args.part else UNTIL[args.until] if args.until else STACK
  if args.onto: _commit_onto(args.onto, patches)
  elif args.count: _print_sizes(patches)
  else: _print_diff(patches)

if __name__ == "__main__":
  try: _main()
  except _VendorError as e: sys.exit(f"error: {e}")
