"""Sets up .venv with all that a task needs, a clang included, and runs the task there. Needs only Python 3.11 or newer."""
import argparse, hashlib, os, pathlib, shlex, shutil, subprocess, sys

_ROOT = pathlib.Path(__file__).resolve().parent.parent
_VENV = _ROOT / ".venv"
_WINDOWS = os.name == "nt"
_SCRIPTS = _VENV / ("Scripts" if _WINDOWS else "bin")
_PYTHON = str(_SCRIPTS / "python")
# each task's extra in pyproject.toml, and its arguments to Python
_TASKS = {
  "demo": ("demo", ["-m", "extra.demo"]),
  "test": ("test", ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8"]),
  "bench": ("bench", ["-m", "extra.benchmark"]),
  "lint": ("lint", ["-m", "extra._lint"]),
}

def _run(*command:str, env:dict[str, str]|None=None) -> None:
  if status := subprocess.call(command, cwd=_ROOT, env=env): sys.exit(status)

def _install(extra:str) -> None:
  stamp, wanted = _VENV / f"installed-{extra}", hashlib.sha256((_ROOT / "pyproject.toml").read_bytes()).hexdigest()
  if stamp.exists() and stamp.read_text() == wanted: return
  print(f"installing .[{extra}] into {_VENV}", file=sys.stderr)
  _run(_PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--editable", f".[{extra}]")
  stamp.write_text(wanted)

def _has_clang(bfloat16:bool=True) -> bool:
  """Whether there is a clang. With `bfloat16`, it has to be new enough for tinygrad's kernels of that type."""
  if (clang := shutil.which(os.environ.get("CC", "clang"))) is None: return False
  probe = [clang, "-c", "-x", "c", "--target=x86_64-none-unknown-elf", "-", "-o", os.devnull]
  return not bfloat16 or subprocess.run(probe, input=b"__bf16 one = (__bf16)1.0f;", capture_output=True).returncode == 0

def _provide_clang() -> pathlib.Path:
  _install("clang")
  package = subprocess.check_output([_PYTHON, "-c", "import ziglang; print(ziglang.__path__[0])"], text=True).strip()
  wrapper = _SCRIPTS / ("clang.bat" if _WINDOWS else "clang")
  wrapper.write_text(f'@"{package}\\zig.exe" clang %*\n' if _WINDOWS else f'#!/bin/sh\nexec {shlex.quote(package)}/zig clang "$@"\n')
  wrapper.chmod(0o755)
  return wrapper

def _in_this_python(*command:str) -> None:
  """A GPU's builds of torch and JAX are there already, and its machine may have no network."""
  _run(sys.executable, "extra/vendor.py")
  _run(sys.executable, *command)

def _main() -> None:
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("task", choices=list(_TASKS))
  parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the task")
  args = parser.parse_args()
  if tuple(sys.version_info) < (3, 11): sys.exit(f"error: tinygrad needs Python 3.11 or newer, and this is {sys.version.split()[0]}")
  if args.task == "bench" and "gpu" in args.arguments: return _in_this_python(*_TASKS["bench"][1], *args.arguments)
  if not shutil.which("pip", path=_SCRIPTS): _run(sys.executable, "-m", "venv", str(_VENV))
  extra, command = _TASKS[args.task]
  _install(extra)
  env = {"DEV": "CPU", **os.environ}
  if not _has_clang(bfloat16=args.task in ("test", "bench")):
    env["CC"] = str(_provide_clang())
    print(f"found no clang that is new enough, so using {env['CC']}", file=sys.stderr)
  # a pull can change the edits. a hand edit of a laid-down file is overwritten here
  _run(_PYTHON, "extra/vendor.py")
  _run(_PYTHON, *command, *args.arguments, env=env)

if __name__ == "__main__": _main()
