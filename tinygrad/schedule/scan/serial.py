# The simplest kernel: a lane takes its steps one at a time, strictly in order.
from tinygrad.schedule.scan.builder import Builder, Index, Output, new_buffer
from tinygrad.uop.axis import put
from tinygrad.uop.ops import UOp

def serial_kernel(k:Builder, scan:UOp, wanted:list[int], lane:Index) -> tuple[UOp, dict[int, UOp]]:
  """Returns the call, and the results of the `wanted` leaves. `lane` runs over every axis but the scan's."""
  body, axis, n = scan.arg.body, scan.arg.axis, scan.src[0].shape[scan.arg.axis]
  registers, leaves = [k.scratch((1,), x.dtype) for x in scan.src], body.carried(wanted)
  ready = [registers[i].after(*UOp.sink(*lane).ranges).index(0).store(1) for i in leaves]

  t, = k.loops(n)
  index = put(lane, axis, n-1-t if scan.arg.reverse else t)
  carry, inputs = [r.after(*ready, t).index(0) for r in registers], k.read(index, *scan.src)
  results = [(t > 0).where(y, x) for y,x in zip(body(carry, inputs), inputs)]

  outputs = {i: Output(new_buffer(results[i], scan.src[i].shape, scan.device), scan.gettuple(i)) for i in wanted}
  stores = [carry[i].store(results[i]) for i in leaves] + [k.read(index, out.dest)[0].store(results[i]) for i,out in outputs.items()]
  call = k.call("scan_serial", UOp.group(*stores).end(t))
  return call, {i: out.after(call) for i,out in outputs.items()}
