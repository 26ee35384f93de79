# The elementwise ops after a readout run in its kernel too, just before it is stored.
from tinygrad.schedule.scan.readout.jobs import Jobs
from tinygrad.schedule.scan.readout.job import Job
from tinygrad.uop.ops import GroupOp, Ops, UOp, resolve

def with_epilogues(found:Jobs) -> list[Job]:
  jobs = [*found.first.values(), *found.second]
  for i,job in enumerate(jobs):
    longer = job._replace(readouts=tuple(r._replace(after=_chain(found, job, r.node)) for r in job.readouts))
    # their operands are more for the kernel to wait for
    if not found.order.waits_for_itself(longer, jobs): jobs[i] = longer
  return jobs

def _chain(found:Jobs, job:Job, node:UOp) -> tuple[UOp, ...]:
  """The ops after `node` that are each the only use of the last."""
  chain = [node]
  while len(users:=list(found.graph.users[chain[-1]])) == 1 and _joins(found, job, users[0], chain[-1]): chain.append(users[0])
  while chain[-1] is not node and chain[-1].op in GroupOp.Movement: chain.pop()
  return tuple(chain[1:])

def _joins(found:Jobs, job:Job, u:UOp, last:UOp) -> bool:
  if u.op not in GroupOp.Elementwise|{Ops.RESHAPE, Ops.PERMUTE} or resolve(u.numel() != last.numel()): return False
  if u.is_virtual or u in found.owner: return False
  return not any(found.order.of(s) & found.order.made_by(job) for s in u.src if s is not last)
