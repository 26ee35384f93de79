"""export.py --onto, on checkouts made from the pristine release."""
import shutil
import pytest
from extra import vendor
from extra._edits import EDITS
from extra._stack import FIXES, LAYERS, STACK, UNTIL
from extra.export import _added, stage
from test.project.commands import commit_all, python, run

pytestmark = pytest.mark.slow

ROOT = vendor._ROOT
# keeps about 60 tests of a layer
SAMPLE = """
def pytest_collection_modifyitems(items): items[:] = items[::max(1, len(items) // 60)]
"""
PINNED = """class TestSchedule:
  def test_simplify_padded_const(self): assert count() == 3
  def test_logcumsumexp_backward(self): assert count() == 3
"""
EMULATOR = """def _compile_mem_op():
  def make_srcs(lane): return {'vgpr_a': 0}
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
  upstream_tests = {"test/null/test_schedule.py": PINNED, "test/mockgpu/amd/emu.py": EMULATOR}
  export("--onto", folder := make_checkout(tmp_path_factory.mktemp("stacked"), **upstream_tests))
  return folder

def test_every_edit_and_file_is_in_one_patch():
  assert list(EDITS) == [patch.name for patch in STACK]
  listed = [name for patch in STACK for name in _added(patch, upstream_layout=False)]
  ours = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "tinygrad", "test", cwd=ROOT).split()
  assert sorted(listed) == sorted(name for name in ours if not name.startswith("test/project/") and (ROOT / name).stat().st_size)

def test_the_whole_stack_is_the_product(stacked):
  assert vendor._read_tree(stacked) | {"tinygrad/.gitignore": (ROOT / "tinygrad/.gitignore").read_bytes()} == vendor._read_tree(ROOT)
  assert len(state(stacked)[0].split()) == 1 + len(STACK) and state(stacked)[1] == ""
  assert (stacked / "test/backend/test_associative_scan.py").exists() and not (stacked / "test/test_ops.py").exists()
  assert "== 3" not in (stacked / "test/null/test_schedule.py").read_text() and "_active" in (stacked / "test/mockgpu/amd/emu.py").read_text()

def test_the_tree_touches_no_compiler_file_and_only_adds():
  before, after = (stage(vendor._stock(), UNTIL["tree"][:end], upstream_layout=False) for end in (-1, None))
  assert [name for name in before if before[name] != after[name]] == [name for name in before if name.endswith(("mixin/op.py", "tinygrad/tensor.py"))]
  assert {edit.action for edit in EDITS["tree"]} <= {"before", "after", "append"}

@pytest.mark.parametrize("name,layer", [("loop", "pointwise"), ("cumulative", "pointwise"), ("sort", "index"), ("sequential", "loops")])
def test_an_earlier_name_means_the_layer_that_holds_it(name, layer): assert export("--until", name, "--count") == export("--until", layer, "--count")

def files_to_run(patch): return [name for name in _added(patch, upstream_layout=True) if "/test_" in name]

def run_tests_of(patch, folder): assert " passed" in python("-m", "pytest", "-q", *files_to_run(patch), cwd=folder, DEV="CPU")

@pytest.mark.parametrize("patch", LAYERS, ids=lambda patch: patch.name)
def test_each_layer_passes_its_own_tests(patch, stacked, tmp_path):
  run("git", "clone", "-q", stacked, ".", cwd=tmp_path)
  run("git", "checkout", "-q", f"HEAD~{len(STACK) - 1 - STACK.index(patch)}", cwd=tmp_path)
  run_tests_of(patch, tmp_path)

@pytest.mark.parametrize("patch", [patch for patch in FIXES if EDITS[patch.name]], ids=lambda patch: patch.name)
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
