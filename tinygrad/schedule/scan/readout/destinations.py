# Where a readout is stored, and what takes its place in the graph.
from typing import Callable, NamedTuple
from tinygrad.helpers import ceildiv, prod, unwrap
from tinygrad.schedule.scan.builder import Index, Output, new_buffer
from tinygrad.schedule.scan.graph import Graph
from tinygrad.schedule.scan.readout.cone import Readout, index_in
from tinygrad.schedule.scan.readout.step import StepReader
from tinygrad.schedule.scan.readout.tile import Tile
from tinygrad.uop.axis import put
from tinygrad.uop.ops import Ops, UOp, to_max_shape

class Destination(NamedTuple):
  node: UOp                          # that is replaced
  replacement: Callable[[UOp], UOp]  # given the kernel's call
  address: UOp
  finish: Callable[[UOp], UOp] = lambda result: result  # gives the value to store

def destination(graph:Graph, tile:Tile, reader:StepReader, readout:Readout) -> Destination:
  if readout.is_last: return _of_last_step(graph, reader, readout)
  counts = {d: ceildiv(to_max_shape(tile.tiling.lanes)[d], tile.sizes[d]) for d in sorted(readout.reduced)}
  return _whole(graph, reader, readout, readout.kept) if prod(counts.values()) == 1 else _in_parts(tile, reader, readout, counts)

def _whole(graph:Graph, reader:StepReader, readout:Readout, index:Index) -> Destination:
  index = _follow(index, [readout.node, *readout.after])
  def run_epilogue(result:UOp) -> UOp: return reader.but({}, {readout.node: result}).behind(readout.stored, index)
  views = [readout.stored]
  while len(users:=list(graph.users[views[-1]])) == 1 and users[0].op in (Ops.RESHAPE, Ops.PERMUTE): views.append(users[0])
  if len(users) == 1 and users[0].op is Ops.STORE and users[0].src[1] is views[-1] and graph.is_unread(users[0].src[0]):
    return Destination(users[0], lambda call: call, reader.value(users[0].src[0], _follow(index, views)), run_epilogue)
  out = Output(new_buffer(readout.stored, readout.stored.shape, readout.stored.device), readout.stored)
  return Destination(readout.stored, out.after, reader.value(out.dest, index), run_epilogue)

def _follow(index:Index, chain:list[UOp]) -> Index:
  for src,user in zip(chain, chain[1:]): index = unwrap(index_in(user, src, index))
  return index

def _in_parts(tile:Tile, reader:StepReader, readout:Readout, counts:dict[int, int]) -> Destination:
  """Each of the tiles that a reduce spans stores a part of it, and an ordinary reduce joins those."""
  node, part = readout.node, UOp.const(0)
  for d,count in counts.items(): part = part * count + tile.number(d)
  out = Output(new_buffer(node, (prod(counts.values()), *node.shape), node.device), node)
  return Destination(node, lambda call: out.after(call)._rop(node.arg[0], (0,)).reshape(node.shape), reader.value(out.dest, (part, *readout.kept)))

def _of_last_step(graph:Graph, reader:StepReader, readout:Readout) -> Destination:
  node, axis = readout.node, readout.at.index(reader.here[reader.scan.arg.axis])
  shape, index = put(node.src[0].shape, axis, 1), put(readout.at, axis, UOp.const(0))
  if shape == node.shape: return _whole(graph, reader, readout, index)
  # the slice takes only some of the lanes
  out = Output(new_buffer(node, shape, node.device), node)
  return Destination(node, lambda call: out.after(call)._mop(Ops.SHRINK, put(node.marg, axis, (0, 1))), reader.value(out.dest, index))
