"""This machine's NVIDIA GPUs, as the driver reports them.

The driver is asked directly: importing torch takes seconds, and FAISS ends the process on most driver errors.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import byref
from typing import NamedTuple

from schemas.errors import GpuError

_MAJOR_CAPABILITY = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR

_withheld = ContextVar("withheld", default=False)


class Gpu(NamedTuple):
    number: int
    memory: int  # bytes, in all
    generation: int  # the major number of its compute capability


def visible() -> list[Gpu]:
    """The GPUs that this process may use. There are none without a working driver."""
    if _withheld.get():
        return []
    count, memory, generation, found = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_int(), []
    try:
        _ask("cuInit", 0)
        _ask("cuDeviceGetCount", byref(count))
        for number in range(count.value):
            _ask("cuDeviceTotalMem_v2", byref(memory), _device(number))
            _ask("cuDeviceGetAttribute", byref(generation), _MAJOR_CAPABILITY, _device(number))
            found.append(Gpu(number, memory.value, generation.value))
    except GpuError:
        return []
    return found


def free_memory(gpu: Gpu) -> int:
    """In bytes, once this process has opened the GPU. It is 0 if the GPU cannot be opened."""
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    try:
        _ask("cuDevicePrimaryCtxRetain", byref(context), _device(gpu.number))
        _ask("cuCtxPushCurrent_v2", context)
        _ask("cuMemGetInfo_v2", byref(free), byref(total))
        _ask("cuCtxPopCurrent_v2", byref(context))
    except GpuError:
        return 0
    return free.value


@contextmanager
def withheld() -> Iterator[None]:
    """Inside this block, no GPU is visible. It is for work that has reserved none."""
    token = _withheld.set(True)
    try:
        yield
    finally:
        _withheld.reset(token)


def _device(number: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _ask("cuDeviceGet", byref(device), number)
    return device


def _ask(function: str, *arguments: object) -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise GpuError("There is no NVIDIA driver.") from None
    if code := getattr(driver, function)(*arguments):
        raise GpuError(f"{function} gave the CUDA error {code}.")
