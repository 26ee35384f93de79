"""CuPy's own op, where it has one."""
from typing import Any, Callable
import cupy
import numpy as np
from extra.benchmark._cases import Case

def warm_up() -> None: cupy.ones(3).sum()
def on_gpu() -> bool: return True
def free() -> None: cupy.get_default_memory_pool().free_all_blocks()
def to_numpy(t:Any) -> np.ndarray: return cupy.asnumpy(t)

def _scatter_add(x:Any, index:Any, src:Any) -> Any:
  cupy.add.at(x := x.copy(), index, src)
  return x

def build(case:Case, contender:str, arrays:list[np.ndarray]) -> tuple[Callable[..., list[Any]], float]|None:
  programs: dict[str, Callable[..., Any]] = {"cumsum": lambda x: x.cumsum(case.axis), "argsort": cupy.argsort, "scatter_reduce": _scatter_add}
  if case.kind not in programs or case.grad: return None
  xs = [cupy.asarray(a) for a in arrays]
  def run(wait:bool=True) -> list[Any]:
    y = programs[case.kind](*xs)
    if wait: cupy.cuda.get_current_stream().synchronize()
    return [y]
  return run, 1
