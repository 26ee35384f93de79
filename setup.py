import pathlib, runpy, shutil, sys
from setuptools import find_namespace_packages, setup

root = pathlib.Path(__file__).resolve().parent
# loaded by path: in an isolated build the root is not on sys.path
vendor = runpy.run_path(str(root / "extra" / "vendor.py"))
try: vendor["_lay_down"]()
except vendor["_VendorError"] as e: sys.exit(f"error: {e}")
# setuptools would ship what an earlier build left here
shutil.rmtree(root / "build" / "lib", ignore_errors=True)

setup(
  packages=find_namespace_packages(include=["tinygrad", "tinygrad.*"], exclude=["*.__pycache__"]) + ["scan_recipes"],
  # without the first, an editable install breaks in a clone that is itself named tinygrad
  package_dir={"tinygrad": "tinygrad", "scan_recipes": "extra/recipes"},
  package_data={"": ["*"], "tinygrad.viz": ["assets/**/*"]},
  exclude_package_data={"": [".gitignore"]},
)
