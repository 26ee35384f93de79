"""Lays tinygrad 0.14.0 down beside our modules and applies extra/_edits.py to it. With --check, only reports a stale tree."""
import argparse, ast, functools, hashlib, importlib.metadata, pathlib, re, runpy, shutil, subprocess, sys, tempfile, textwrap
from typing import Any, Iterable

_ROOT = pathlib.Path(__file__).resolve().parent.parent
_STOCK = _ROOT / ".stock"
_STAMP = _STOCK / "laid-down"
_VERSION = "0.14.0"
_CONTENT_SHA256 = "146b79617096e6539bd6d39f8474648c72bde7f86a8a4bfcdac96fca75e2cc0a"

class _VendorError(Exception): pass

def _read_tree(base:pathlib.Path) -> dict[str, bytes]:
  paths = [p for p in (base / "tinygrad").rglob("*") if p.is_file() and "__pycache__" not in p.parts]
  return {p.relative_to(base).as_posix(): p.read_bytes() for p in paths}

def _write_tree(base:pathlib.Path, files:dict[str, bytes]) -> None:
  for name, data in files.items():
    if (path := base / name).is_file() and path.read_bytes() == data: continue
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)

def _content_hash(files:dict[str, bytes]) -> str:
  return hashlib.sha256(b"".join(name.encode() + hashlib.sha256(files[name]).digest() for name in sorted(files))).hexdigest()

def _keep_pristine(dist:importlib.metadata.Distribution) -> None:
  if dist.version != _VERSION:
    raise _VendorError(f"found tinygrad {dist.version}, but the patch is for {_VERSION}. Run: pip install tinygrad==={_VERSION}")
  if (found := _content_hash(files := _read_tree(pathlib.Path(str(dist.locate_file("")))))) != _CONTENT_SHA256:
    raise _VendorError(f"tinygrad {_VERSION} has content hash {found}, not the pinned {_CONTENT_SHA256}. "
                       f"Run: pip install --force-reinstall tinygrad==={_VERSION}. To move to a new release, see docs/upgrading.md")
  shutil.rmtree(_STOCK, ignore_errors=True)
  _write_tree(_STOCK, {**files, "LICENSE.tinygrad": (dist.read_text("licenses/LICENSE") or "").encode()})

def _stock() -> dict[str, bytes]:
  """The release's files, from the pristine copy, else from the installed distribution, else from PyPI."""
  if _content_hash(files := _read_tree(_STOCK)) == _CONTENT_SHA256: return files
  if installed := [d for d in importlib.metadata.distributions(name="tinygrad") if "+scan" not in d.version]:
    _keep_pristine(next((d for d in installed if d.version == _VERSION), installed[0]))
  else:
    with tempfile.TemporaryDirectory() as target:
      if subprocess.call([sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, f"tinygrad==={_VERSION}"]):
        raise _VendorError(f"could not download tinygrad {_VERSION}. Run: pip install tinygrad==={_VERSION}")
      _keep_pristine(next(iter(importlib.metadata.distributions(name="tinygrad", path=[target]))))
  return _read_tree(_STOCK)

def _defined_name(node:ast.AST) -> str|None:
  if isinstance(node, ast.Assign): return getattr(node.targets[0], "id", None)
  return getattr(node, "name", None)

def _locate(source:str, edit:Any) -> Any:
  scope: Any = ast.parse(source)
  for name in filter(None, edit.scope.split(".")):
    if (scope := next((node for node in scope.body if _defined_name(node) == name), None)) is None: break
  found = [] if scope is None else [scope]
  if found and edit.node:
    kind, *words = edit.node.split()
    found = [node for node in ast.walk(scope) if type(node).__name__ == kind and set(words) <= set(re.findall(r"\w+", ast.unparse(node)))]
    found = [node for node in found if not any(inner is not node and inner in found for inner in ast.walk(node))]
  if len(found) != 1:
    raise _VendorError(f"{edit.path}: {len(found)} matches for {edit.node or 'the definition'} in {edit.scope or 'the module'}, "
                       "expected 1. Update that edit in extra/_edits.py")
  return found[0]

@functools.cache
def _apply(source:str, edit:Any) -> str:
  node, lines = _locate(source, edit), source.splitlines(keepends=True)
  if edit.action in ("append", "argument", "swap"):
    line, right = lines[node.end_lineno-1].encode(), node.end_col_offset - (edit.action == "argument")  # ast columns count bytes
    left = node.col_offset if edit.action == "swap" else right
    lines[node.end_lineno-1] = (line[:left] + edit.text.encode() + line[right:]).decode()
    return "".join(lines)
  first = node.body[1 if isinstance(node, ast.FunctionDef) and ast.get_docstring(node) else 0] if edit.action == "body" else node
  start, end = first.lineno-1, (node.body[-1] if edit.action == "body" else node).end_lineno
  while edit.action in ("replace", "body") and lines[start-1].lstrip().startswith("#"): start -= 1  # a comment goes with its code
  if edit.action == "before": end = start
  if edit.action == "after": start = end
  if edit.text: lines[start:end] = [textwrap.indent(textwrap.dedent(edit.text).removeprefix("\n").removesuffix("\n") + "\n", " " * first.col_offset)]
  else: del lines[start:end + (lines[start-1] == "\n" and lines[end:end+1] == ["\n"])]
  return "".join(lines)

def _all_edits() -> list[Any]:
  # loaded by path: in an isolated build the root is not on sys.path
  return [edit for edits in runpy.run_path(str(_ROOT / "extra" / "_edits.py"))["EDITS"].values() for edit in edits]

def _edited(base:dict[str, bytes], edits:Iterable[Any]) -> dict[str, bytes]:
  files = dict(base)
  for edit in dict.fromkeys(edits):
    if edit.path not in files: raise _VendorError(f"{edit.path} is not in the release. Update its edits in extra/_edits.py")
    files[edit.path] = _apply(files[edit.path].decode(), edit).encode()
  return files

def _fingerprint() -> str:
  """Of the laid-down files and of what makes them. It takes far less time than applying the edits."""
  names = [*_stock(), "tinygrad/.gitignore", "extra/_edits.py", "extra/vendor.py"]
  return _content_hash({name: (_ROOT / name).read_bytes() for name in names if (_ROOT / name).is_file()})

def _is_untouched() -> bool: return _STAMP.is_file() and _STAMP.read_text() == _fingerprint()

def _lay_down() -> None:
  if _is_untouched(): return
  files = _edited(_stock(), _all_edits())
  # the ignore list goes first, so that an interrupted run leaves nothing for `git add -A` to pick up
  ignore = "".join(f"{name.removeprefix('tinygrad')}\n" for name in sorted(files)).encode()
  _write_tree(_ROOT, {"tinygrad/.gitignore": ignore, **files})
  _STAMP.write_text(_fingerprint())

def _check() -> None:
  if _is_untouched(): return
  files = _edited(_stock(), _all_edits())
  if stale := [name for name, data in files.items() if not (path := _ROOT / name).is_file() or path.read_bytes() != data]:
    raise _VendorError(f"the laid-down tree is stale: {', '.join(stale[:3])}{' and more' if len(stale) > 3 else ''}. "
                       "Move any hand edit into extra/_edits.py, then run: python extra/vendor.py")

def _check_import() -> None:
  """Refuses to go on with a stale tree, or with some other tinygrad that Python found first."""
  _check()
  import tinygrad
  if pathlib.Path(tinygrad.__file__).resolve().parent != _ROOT / "tinygrad":
    raise _VendorError(f"imported {tinygrad.__file__}, not this checkout. Run from {_ROOT}, or: pip install -e {_ROOT}")

if __name__ == "__main__":
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("--check", action="store_true")
  try: (_check if parser.parse_args().check else _lay_down)()
  except _VendorError as e: sys.exit(f"error: {e}")
