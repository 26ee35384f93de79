"""Prints the patch as a diff for `git apply` on tinygrad 0.14.0, or with --count its size as upstream counts lines."""
import argparse, difflib, io, pathlib, sys, token, tokenize
from typing import Any, Iterator
sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent))
from extra.vendor import _ROOT, _VendorError, _parts, _patched, _stock

_BUDGET = 400

def _changes(parts:list[Any]) -> dict[str, tuple[str, str]]:
  """The old and new text of each file that changes. A new file's old text is empty."""
  stock, patched = _stock(), _patched(parts)
  patched |= {p.relative_to(_ROOT).as_posix(): p.read_bytes() for part in parts for glob in part.new_files for p in _ROOT.glob(glob)}
  return {name: (stock.get(name, b"").decode(), data.decode()) for name, data in sorted(patched.items()) if data != stock.get(name)}

def _diff(name:str, old:str, new:str) -> Iterator[str]:
  yield f"diff --git a/{name} b/{name}\n" + ("" if old else "new file mode 100644\n")
  yield from difflib.unified_diff(old.splitlines(True), new.splitlines(True), f"a/{name}" if old else "/dev/null", f"b/{name}")

def _code_lines(source:str) -> int:
  """Lines that hold more than a comment or a docstring."""
  lines: set[int] = set()
  for t in tokenize.generate_tokens(io.StringIO(source).readline):
    is_docstring = t.type == token.STRING and t.string.startswith('"""') and t.line.lstrip().startswith('"""')
    if t.type in (token.OP, token.NAME, token.NUMBER, token.STRING) and not is_docstring: lines.update(range(t.start[0], t.end[0]+1))
  return len(lines)

def _main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--part", choices=list(parts := _parts()), help="one of the changes that stand alone (default: all)")
  parser.add_argument("--count", action="store_true", help=f"fails above {_BUDGET} lines")
  args = parser.parse_args()
  changes = _changes([parts[args.part]] if args.part else list(parts.values()))
  if not args.count:
    sys.stdout.buffer.write("".join(line for name, texts in changes.items() for line in _diff(name, *texts)).encode())
    return
  growth = {name: _code_lines(new) - _code_lines(old) for name, (old, new) in changes.items() if name.startswith("tinygrad/")}
  for name, lines in growth.items(): print(f"{lines:+5d}  {name}")
  print(f"{sum(growth.values()):+5d}  lines in tinygrad/, of {_BUDGET} allowed")
  if sum(growth.values()) > _BUDGET: sys.exit("error: the patch is over its line budget")

if __name__ == "__main__":
  try: _main()
  except _VendorError as e: sys.exit(f"error: {e}")
