"""ruff on all our code, mypy on our source, and the line budgets."""
import subprocess, sys
from extra.vendor import _ROOT, _all_edits

if __name__ == "__main__":
  ours = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.py"], cwd=_ROOT, text=True).split()
  # git ignores the upstream files that we edit, so ruff has to be given them by name
  edited = sorted({edit.path for edit in _all_edits()})
  source = [name for name in ours if not name.startswith(("test/", "conftest"))]
  checks = ["ruff", "check", *ours, *edited], ["mypy", *source], ["extra.export", "--count"]
  sys.exit(max(subprocess.call([sys.executable, "-m", *check], cwd=_ROOT) != 0 for check in checks))
