"""Choosing the CPU or a GPU, and the engine that runs on it."""

import logging
import warnings
from functools import cache

from index import gpus
from schemas.errors import GpuError
from schemas.options import Device
from workers.vision.engine import Engine

_NO_GPU = "no NVIDIA GPU with a working driver is visible"

logger = logging.getLogger(__name__)


def chosen_device(device: Device) -> Device:
    """CPU or CUDA. Asking for CUDA where it does not work is an error, and never a quiet fall to the CPU."""
    if device is Device.CPU:
        return device
    fault = gpu_fault()
    if fault and device is Device.CUDA:
        raise GpuError(f"Cannot use CUDA: {fault}.\ndocs/models.md has what it needs. Or use --device cpu.")
    return Device.CPU if fault else Device.CUDA


def gpu_fault() -> str | None:
    """Why the networks cannot run on a GPU here, or None if they can."""
    return _kernel_fault() if gpus.visible() else _NO_GPU


def open_engine(device: Device, threads: int) -> Engine:
    if chosen_device(device) is Device.CUDA:
        from workers.vision.torch_engine import TorchEngine

        return TorchEngine("cuda")
    from workers.vision.openvino_engine import OpenVinoEngine

    return OpenVinoEngine(threads)


@cache
def _kernel_fault() -> str | None:
    """torch calls a card available even if it has no kernels for it, so this runs a small convolution."""
    import torch

    try:
        with warnings.catch_warnings(action="ignore"):  # they repeat the error
            ones = torch.ones(1, 1, 3, 3, device="cuda")
            torch.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError) as error:  # a torch that was built without CUDA raises the second
        fault = str(error).strip().splitlines()[0].partition(". ")[0].rstrip(".")
        logger.warning("The GPU is not usable: %s.", fault)
        return fault
    return None
