"""Laying the tree down, exporting the patch, and each way to install. All of it happens in copies of the repository."""
import hashlib, shutil, tarfile, zipfile
import pytest
from extra import vendor
from test.project.commands import commit_all, python, run

pytestmark = pytest.mark.slow

ROOT, STOCK = vendor._ROOT, vendor._STOCK
SCAN = "import tinygrad; print(tinygrad.Tensor([1, 2, 3]).associative_scan(lambda a, b: a * b).tolist(), tinygrad.__file__)"
RECIPES = """from tinygrad import Tensor
from scan_recipes import alignment, associativity, decoding, distance, filters, hmm, kalman, linear_attention, mamba, particles, recurrent
from scan_recipes import mamba2, mamba_lm, returns, rnn, sampling, segmented
associativity.check_associative(Tensor([1., 2., 3.]), Tensor.add)
print(returns.discounted_returns(Tensor([1., 1.]), Tensor([0, 0]), .5).tolist())"""

@pytest.fixture
def clone(tmp_path):
  """What a fresh clone holds. It is named tinygrad, which is the hard case for an editable install."""
  for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
    (path := tmp_path / "tinygrad" / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / name, path)
  commit_all(tmp_path / "tinygrad")
  return tmp_path / "tinygrad"

@pytest.fixture
def offline_clone(clone):
  shutil.copytree(STOCK, clone / ".stock", ignore=shutil.ignore_patterns("__pycache__"))
  return clone

def test_git_sees_none_of_upstream(offline_clone):
  python("extra/vendor.py", cwd=offline_clone)
  assert (offline_clone / "tinygrad/tensor.py").exists() and run("git", "status", "--porcelain", cwd=offline_clone) == ""
  assert not set(run("git", "ls-files", cwd=ROOT).split()) & set(vendor._stock())

def test_stale_tree(offline_clone):
  assert "python extra/vendor.py" in python("-m", "pytest", "test/unit/scan/test_api.py", cwd=offline_clone, fails=True)
  python("extra/vendor.py", cwd=offline_clone)
  python("extra/vendor.py", "--check", cwd=offline_clone)
  with open(offline_clone / "tinygrad/tensor.py", "a") as f: f.write("# by hand\n")
  assert "stale: tinygrad/tensor.py. Move any hand edit" in python("extra/vendor.py", "--check", cwd=offline_clone, fails=True)

@pytest.mark.parametrize("old,new,message", [("OpMixin.cumprod", "OpMixin.gone", "0 matches for the definition in OpMixin.gone"),
                                             ("Tuple UNSHARD", "Tuple ctx", "matches for Tuple ctx in pm_gradient, expected 1"),
                                             ("nn/onnx.py", "nn/gone.py", "tinygrad/nn/gone.py is not in the release")])
def test_edit_without_a_target(offline_clone, old, new, message):
  (path := offline_clone / "extra/_edits.py").write_text(path.read_text().replace(old, new))
  assert message in (output := python("extra/vendor.py", cwd=offline_clone, fails=True)) and "extra/_edits.py" in output

@pytest.mark.parametrize("version,message", [("0.13.0", "found tinygrad 0.13.0"), ("0.14.0", "not the pinned")])
def test_wrong_upstream(clone, tmp_path, version, message):
  (info := tmp_path / "site" / f"tinygrad-{version}.dist-info").mkdir(parents=True)
  (info / "METADATA").write_text(f"Name: tinygrad\nVersion: {version}\n")
  output = python("-S", "extra/vendor.py", cwd=clone, fails=True, PYTHONPATH=str(info.parent))
  assert message in output and "pip install" in output and not (clone / "tinygrad/tensor.py").exists()

@pytest.mark.parametrize("part,tests", [([], ["test/unit/scan/test_backends.py", "-k", "tiled or logcumsumexp"]),
                                        (["--part", "threads"], ["test/unit/fixes/test_threads.py", "-k", "overlap or exit"]),
                                        (["--part", "scan"], ["test/test_ops.py", "-k", "test_zero_dim or test_log_matmul"])])
def test_exported_diff_applies_to_stock(tmp_path, part, tests):
  shutil.copytree(STOCK / "tinygrad", tmp_path / "tinygrad", ignore=shutil.ignore_patterns("__pycache__"))
  (tmp_path / "test").mkdir()
  (tmp_path / "test/__init__.py").touch()  # upstream's repository has one, and its release does not
  (tmp_path / "change").write_text(python("extra/export.py", *part, cwd=ROOT))
  run("git", "init", "-q", cwd=tmp_path)
  run("git", "apply", "--whitespace=error", "change", cwd=tmp_path)
  assert (vendor._read_tree(tmp_path) | {"tinygrad/.gitignore": (ROOT / "tinygrad/.gitignore").read_bytes()} == vendor._read_tree(ROOT)) == (not part)
  assert " passed" in python("-m", "pytest", "-q", *tests, cwd=tmp_path)

@pytest.mark.network
@pytest.mark.parametrize("way", ["directory", "editable", "git", "wheel"])
def test_install(clone, tmp_path, way):
  python("-m", "venv", tmp_path / "venv", cwd=tmp_path)
  target = {"directory": [clone], "editable": ["-e", clone], "git": [f"git+file://{clone}"]}.get(way)
  if way == "wheel":
    python("-m", "build", cwd=clone)  # by way of the sdist
    names = zipfile.ZipFile(*(target := list(clone.glob("dist/*.whl")))).namelist()
    assert set(vendor._stock()) <= set(names) and not any(name.startswith(("test/", "extra/")) for name in names)
  run(tmp_path / "venv/bin/pip", "install", *target, cwd=tmp_path)
  (outside := tmp_path / "outside").mkdir()
  assert run(tmp_path / "venv/bin/python", "-c", SCAN, cwd=outside).startswith(f"[1, 2, 6] {clone if way == 'editable' else tmp_path / 'venv'}")
  assert run(tmp_path / "venv/bin/python", "-c", RECIPES, cwd=outside).startswith("[1.5, 1.0]")
  (licence,) = (tmp_path / "venv").rglob("LICENSE.tinygrad")
  assert "the tiny corp" in licence.read_text()

@pytest.mark.network
def test_the_releases_own_tests(tmp_path):
  python("-m", "pip", "download", "--no-deps", "--no-binary", "tinygrad", "tinygrad===0.14.0", cwd=tmp_path)
  (sdist,) = tmp_path.glob("*.tar.gz")
  assert hashlib.sha256(sdist.read_bytes()).hexdigest() == "437be6bb7481ec26e332e4f4342f6ea09e41258e62c5c09f4a9ed7aeb7829a07"
  (tmp_path / "test_tiny.py").write_bytes(tarfile.open(sdist).extractfile("tinygrad-0.14.0/test/test_tiny.py").read())
  assert python("-c", SCAN, cwd=tmp_path, PYTHONPATH=str(ROOT)).startswith(f"[1, 2, 6] {ROOT}")
  assert " passed" in python("-m", "pytest", "-q", "test_tiny.py", cwd=tmp_path, PYTHONPATH=str(ROOT))
