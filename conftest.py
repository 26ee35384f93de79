import os
import pytest
from extra.vendor import _VendorError, _check_import

# an installed OpenCL would otherwise become the default device
os.environ.setdefault("DEV", "CPU")
try: _check_import()
except _VendorError as e: raise pytest.UsageError(str(e)) from None
