"""Choosing the CPU or a GPU, and the engine that runs on it."""

import ctypes
from functools import cache

from schemas.errors import ModelError
from schemas.options import Device
from workers.vision.engine import Engine


def chosen_device(device: Device) -> Device:
    """CPU or CUDA. Asking for CUDA where there is none is an error, and never a quiet fall to the CPU."""
    if device is not Device.CPU and _has_cuda():
        return Device.CUDA
    if device is Device.CUDA:
        raise ModelError("torch sees no CUDA GPU on this machine. Check the driver, or use --device cpu.")
    return Device.CPU


def open_engine(device: Device, threads: int) -> Engine:
    if chosen_device(device) is Device.CUDA:
        from workers.vision.torch_engine import TorchEngine

        return TorchEngine("cuda")
    from workers.vision.openvino_engine import OpenVinoEngine

    return OpenVinoEngine(threads)


@cache
def _has_cuda() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")  # with no driver, this saves the seconds that importing torch takes
    except OSError:
        return False
    import torch

    return torch.cuda.is_available()
