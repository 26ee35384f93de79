from tinygrad.uop.ops import KernelInfo, UOp

def route(out:UOp, x:UOp, slots:UOp, gather:bool=False) -> UOp:
  """Sets `out[slots[i]] = x[i]`, or with `gather` `out[i] = x[slots[i]]`, for the slots in range. Each is the gradient of the other."""
  def kernel(out:UOp, x:UOp, slots:UOp) -> UOp:
    slot = slots[i:=UOp.range(slots.shape[0], 0)].cast(i.dtype)
    slot = slot.valid((slot >= 0) & (slot < (x if gather else out).shape[0]))
    return (out[i].store(x[slot]) if gather else out[slot].store(x[i])).end(i).sink(arg=KernelInfo(name="route"))
  def gradient(dy:UOp, call:UOp) -> tuple: return None, route(call.src[2].empty_like(), dy, call.src[3], not gather), None
  return out.custom_kernel(x.cast(out.dtype).copy_to_device(out.device), slots.copy_to_device(out.device), fxn=kernel, grad_fxn=gradient)[0]
