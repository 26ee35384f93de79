# A task's statements, and the order that they run in.
from __future__ import annotations
from typing import NamedTuple, Sequence
from tinygrad.dtype import AddrSpace, DType
from tinygrad.schedule.scan.builder import Builder, Index, new_buffer
from tinygrad.uop.ops import Ops, UOp

class Statement(NamedTuple):
  """Stores `value` at each index of its loops. It owns them, and the last is the innermost."""
  target: UOp
  value: UOp
  loops: Index

class Repeat(NamedTuple):
  counters: Index
  body: Sequence[Statement|Repeat]

Parts = list[Statement|Repeat]

class Arrays:
  """The memory that a task keeps to itself."""
  ALIGNMENT = 16  # elements

  def __init__(self, k:Builder):
    self.k, self.all = k, list[UOp]()

  def new(self, size:int, dtype:DType, space:AddrSpace=AddrSpace.REG) -> UOp:
    self.all.append(array:=self.k.scratch((size,), dtype, space))
    return array

  def spilled(self, limit:int, worker:UOp, workers:int, device:str|tuple[str, ...]|None) -> dict[UOp, UOp]:
    """The first element, in a buffer of its dtype, of each array that does not fit in `limit` bytes. The smallest stay."""
    offsets: dict[UOp, int] = {}
    sizes: dict[DType, int] = {}
    for array in sorted(self.all, key=UOp.nbytes):
      if (limit:=limit - array.nbytes()) >= 0: continue
      offsets[array] = sizes.get(array.dtype, 0)
      sizes[array.dtype] = offsets[array] + array.max_numel() + -array.max_numel() % self.ALIGNMENT
    buffers = {dtype: new_buffer(UOp.const(0, dtype), (workers * size,), device).base for dtype,size in sizes.items()}
    return {array: self.k.element(buffers[array.dtype], (worker * sizes[array.dtype] + offset,)) for array,offset in offsets.items()}

class Emitter:
  """Makes each statement wait for the one before it."""
  def __init__(self, arrays:Arrays, spilled:dict[UOp, UOp], barriers:bool):
    self.arrays, self.spilled, self.barriers = set(arrays.all), spilled, barriers

  def sequence(self, program:Sequence[Statement|Repeat], inside:Index, before:tuple[UOp, ...]=()) -> UOp:
    for part in program:
      if isinstance(part, Repeat): done = self.sequence(part.body, (*inside, *part.counters), before).end(*part.counters)
      else: done = self._statement(part, (*inside, *before))
      before = (done,)
    return UOp.group(*before)

  def _statement(self, s:Statement, after:tuple[UOp, ...]) -> UOp:
    new: dict[UOp, UOp] = {}
    for u in (store:=s.target.store(s.value)).toposort():
      new[u] = u.replace(src=tuple(new[x] for x in u.src))
      if u.op is Ops.INDEX and (u.src[0] in self.arrays or u is s.target): new[u] = self._access(u.src[0], new[u].src[1], after, s.loops)
    done = new[store].end(*s.loops)
    return done.barrier() if self.barriers else done

  def _access(self, array:UOp, index:UOp, after:tuple[UOp, ...], loops:Index) -> UOp:
    if array in self.spilled:
      array, start = self.spilled[array].src
      index = (start + index.get_idx()).valid(index.get_valid())
    # a barrier has to stay outside the loops
    return array.after(*after, *(() if array.addrspace is AddrSpace.LOCAL else loops)).index(index)
