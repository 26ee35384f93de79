import functools, subprocess
from tinygrad.helpers import getenv

@functools.cache
def loop_idiom_flags() -> list[str]:
  """A new clang searches each loop for a CRC, in time that is exponential in the depth of its body. An old one lacks the flag."""
  version = subprocess.check_output([getenv("CC", "clang"), "-dumpversion"], text=True)
  return ["-mllvm", "-disable-loop-idiom-all"] if int(version.split(".")[0]) >= 21 else []
