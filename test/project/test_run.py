"""extra/run.py picks a clang that can do the task."""
import sys
import pytest
from extra import run

@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script")
def test_a_clang_that_only_stores_bfloat16_is_too_old_for_the_tests(tmp_path, monkeypatch):
  # like clang 15, it takes the type and refuses to convert to it
  (clang := tmp_path / "clang").write_text("#!/bin/sh\n! grep -q '(__bf16)'\n")
  clang.chmod(0o755)
  monkeypatch.setenv("CC", str(clang))
  assert run._has_clang(bfloat16=False) and not run._has_clang(bfloat16=True)
