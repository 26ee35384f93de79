# Moves the views and elementwise ops after a loop's output into its step, and finds where the result is stored.
from __future__ import annotations
import functools
from dataclasses import dataclass, replace
from typing import Sequence
from tinygrad.schedule.fuse.graph import Graph
from tinygrad.schedule.kernel.builder import new_buffer, written_by
from tinygrad.uop.loop import Input, Keep, Loop, Output, steps_first
from tinygrad.uop.ops import Ops, UOp
from tinygrad.uop.scan import stand_in
from tinygrad.uop.writes import unviewed

@dataclass(frozen=True)
class Epilogue:
  graph: Graph
  node: UOp                    # the LOOP
  end: UOp                     # the node that `output` stands for
  output: Output
  views: tuple[UOp, ...] = ()  # from the layout of the output to that of `end`
  inputs: tuple[Input, ...] = ()

  def extended(self) -> Epilogue:
    user, *others = self.graph.users[self.end]
    if not others and user.op in (Ops.RESHAPE, Ops.PERMUTE): return replace(self, end=user, views=(*self.views, user)).extended()
    ops = self.graph.elementwise_after(self.node, self.end) if self.output.keep is Keep.EVERY else []
    return self._through(ops).extended() if ops else self

  def _through(self, ops:list[UOp]) -> Epilogue:
    values, inputs = {self.end: self.output.value}, list(self.inputs)
    def current(x:UOp) -> UOp:
      if x.shape == () and x.device is None: return x
      steps = steps_first(self._unviewed(x._broadcast_to(self.end.shape)), self.output.axis)
      inputs.append(Input(param:=stand_in(x, self.node.device, steps.shape[1:]), steps.cast(param.dtype)))
      return param.cast(x.dtype)
    for u in ops: values[u] = u.replace(src=tuple(values[s] if s in values else current(self.graph.rebuild(s)) for s in u.src))
    return replace(self, end=ops[-1], output=self.output._replace(value=values[ops[-1]]), inputs=tuple(inputs))

  def _unviewed(self, x:UOp) -> UOp:
    for view in reversed(self.views): x = unviewed(x, view)
    return x

  # ***** where it is stored *****

  @functools.cached_property
  def _store(self) -> UOp|None:
    """The only use of `end`, if that is a STORE which the kernel can make."""
    user, *others = self.graph.users[self.end]
    return user if user.op is Ops.STORE and not others and self.graph.joins(user, {self.end}, self.node, fuse=False) else None

  @functools.cached_property
  def dest(self) -> UOp:
    """A view of a buffer, in the layout of the output."""
    if self._store is not None: return self._unviewed(self.graph.rebuild(self._store.src[0]))
    return new_buffer(self.end, self._unviewed(self.end).shape, self.node.device or self.node.arg.device)

  def written_by(self, call:UOp) -> tuple[UOp, UOp]:
    """A node of the graph, and its replacement."""
    return self.given(written_by(self.dest, call)) if self._store is None else (self._store, call)

  def given(self, output:UOp) -> tuple[UOp, UOp]:
    for view in self.views: output = output._mop(view.op, view.marg)
    return self.end, output

def with_epilogues(loop:Loop, epilogues:Sequence[Epilogue]) -> Loop:
  return replace(loop, inputs=loop.inputs + tuple(x for e in epilogues for x in e.inputs), outputs=tuple(e.output for e in epilogues))
