from typing import NamedTuple
from tinygrad.schedule.scan.readout.cone import Readout
from tinygrad.schedule.scan.turn import State
from tinygrad.uop.ops import UOp

class Job(NamedTuple):
  """One run of a scan."""
  scan: UOp
  readouts: tuple[Readout, ...]
  replays: UOp|None = None        # a scan that runs the other way, whose states this one reads
  checkpoints: State|None = None  # of that scan, once its kernel is built
  saves: bool = False             # checkpoints, for the job that replays this scan
  replay_vector: int|None = None  # that job's vector axis, which is contiguous in the checkpoints

  @property
  def scans(self) -> list[UOp]: return [self.scan] if self.replays is None else [self.scan, self.replays]
