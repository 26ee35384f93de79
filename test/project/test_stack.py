"""export.py --onto, on checkouts made from the pristine release."""
import shutil
import pytest
from extra import vendor
from extra._edits import EDITS
from extra._stack import STACK
from extra._stages import _in_backend
from extra._unhooks import UNHOOKS
from test.project.commands import commit_all, python, run

ROOT = vendor._ROOT
# keeps one test in so many of a long file
SAMPLE = """
def pytest_collection_modifyitems(items): items[:] = items[::max(1, len(items) // 20)]
"""
PINNED = """class TestSchedule:
  def test_simplify_padded_const(self): assert count() == 3
  def test_logcumsumexp_backward(self): assert count() == 3
"""

def make_checkout(folder, **more_files):
  shutil.copytree(vendor._STOCK / "tinygrad", folder / "tinygrad", ignore=shutil.ignore_patterns("__pycache__"))
  files = {".gitignore": "__pycache__\n.*_cache\n.hypothesis\n", "conftest.py": SAMPLE, "test/__init__.py": "", **more_files}
  for name, text in files.items():
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text)
  commit_all(folder)
  return folder

def export(*arguments, **kwargs): return python("extra/export.py", *arguments, cwd=ROOT, **kwargs)
def state(folder): return run("git", "log", "--format=%H", cwd=folder), run("git", "status", "--porcelain", cwd=folder)

@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
  export("--onto", folder := make_checkout(tmp_path_factory.mktemp("stacked"), **{"test/null/test_schedule.py": PINNED}))
  return folder

def test_every_edit_and_file_is_in_one_patch():
  names = [patch.name for patch in STACK]
  assert list(EDITS) == [name for name in names if name in EDITS] and set(UNHOOKS) <= set(names)
  listed = [name for patch in STACK for name in (*[f"tinygrad/{name}" for name in patch.files], *patch.tests, *patch.value_tests)]
  ours = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "tinygrad", "test", cwd=ROOT).split()
  assert sorted(listed) == sorted(name for name in ours if not name.startswith("test/project/") and (ROOT / name).stat().st_size)

def test_the_whole_stack_is_the_product(stacked):
  assert vendor._read_tree(stacked) | {"tinygrad/.gitignore": (ROOT / "tinygrad/.gitignore").read_bytes()} == vendor._read_tree(ROOT)
  assert len(state(stacked)[0].split()) == 1 + len(STACK) and state(stacked)[1] == ""
  assert (stacked / "test/backend/test_associative_scan.py").exists() and not (stacked / "test/test_ops.py").exists()
  assert "== 3" not in (stacked / "test/null/test_schedule.py").read_text()

def files_to_run(patch): return [name for name in (*patch.tests, *map(_in_backend, patch.value_tests)) if "/test_" in name]

def run_tests_of(patch, folder):
  assert " passed" in python("-m", "pytest", "-q", *files_to_run(patch), cwd=folder, DEV="NULL:WGSL" if patch.name == "gpu" else "CPU")

@pytest.mark.parametrize("patch", STACK, ids=lambda patch: patch.name)
def test_each_patch_passes_its_own_tests(patch, stacked, tmp_path):
  run("git", "clone", "-q", stacked, ".", cwd=tmp_path)
  run("git", "checkout", "-q", f"HEAD~{len(STACK) - 1 - STACK.index(patch)}", cwd=tmp_path)
  run_tests_of(patch, tmp_path)

@pytest.mark.parametrize("patch", [patch for patch in STACK if patch.alone], ids=lambda patch: patch.name)
def test_a_fix_stands_alone_and_its_tests_need_it(patch, tmp_path):
  export("--onto", make_checkout(tmp_path), "--part", patch.name)
  run_tests_of(patch, tmp_path)
  run("git", "checkout", "-q", "HEAD~1", "--", "tinygrad", cwd=tmp_path)
  python("-m", "pytest", "-qx", *files_to_run(patch), cwd=tmp_path, fails=True)

class TestRefusals:
  def refuses(self, folder, message):
    before = state(folder)
    assert message in export("--onto", folder, fails=True) and state(folder) == before

  def test_dirty(self, tmp_path):
    (make_checkout(tmp_path) / "notes").touch()
    self.refuses(tmp_path, "not committed, such as notes")
  def test_edit_with_no_target(self, tmp_path):
    self.refuses(make_checkout(tmp_path, **{"tinygrad/nn/onnx.py": ""}), "0 matches for the definition in get_onnx_ops.CumSum")
  def test_applied_twice(self, stacked): self.refuses(stacked, "is there already")
  def test_commit_fails_midway(self, tmp_path):
    (hook := make_checkout(tmp_path) / ".git/hooks/pre-commit").write_text("#!/bin/sh\ntest ! -e tinygrad/uop/scan.py\n")
    hook.chmod(0o755)
    self.refuses(tmp_path, "git commit failed")
  def test_no_checkout(self, tmp_path):
    assert "is not a checkout of tinygrad" in export("--onto", tmp_path / "nowhere", fails=True) and not list(tmp_path.iterdir())
