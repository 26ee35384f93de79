from tinygrad.uop.ops import KernelInfo, UOp

def route(out:UOp, x:UOp, slots:UOp, gather:bool=False) -> UOp:
  """For the slots in range, sets `out[slots[i]] = x[i]`, or with `gather` `out[i] = x[slots[i]]`. Each is the gradient of the other."""
  def kernel(out:UOp, x:UOp, slots:UOp) -> UOp:
    slot = slots[i:=UOp.range(slots.shape[0], 0)].cast(i.dtype)
    slot = slot.valid((slot >= 0) & (slot < (x if gather else out).shape[0]))
    return (out[i].store(x[slot]) if gather else out[slot].store(x[i])).end(i).sink(arg=KernelInfo(name="gather" if gather else "scatter"))
  return out.custom_kernel(x.cast(out.dtype).copy_to_device(out.device), slots, fxn=kernel, grad_fxn=_route_back)[0]

# not a closure, since the schedule cache goes by the identity of a grad_fxn
def _route_back(dy:UOp, call:UOp) -> tuple[UOp|None, ...]:
  return None, route(call.src[2].const_like(0).clone(call.src[2].device), dy, call.src[3], gather=call.src[0].arg.name == "scatter"), None
