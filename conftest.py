import os
import hypothesis
import pytest
from extra.vendor import _VendorError, _check_import

# an installed OpenCL would otherwise become the default device
os.environ.setdefault("DEV", "CPU")
# pytest's workers fill the cores already, and tinygrad's compile pool would start a new Python for every 16 kernels
os.environ.setdefault("PARALLEL", "0")
try: _check_import()
except _VendorError as e: raise pytest.UsageError(str(e)) from None

def pytest_itemcollected(item):
  # marked here, as upstream takes these tests but not our markers
  if hypothesis.is_hypothesis_test(item.obj): item.add_marker("slow")
