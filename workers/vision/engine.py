"""An engine runs a network on a batch, and does nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from schemas.arrays import Floats, Pixels
from schemas.errors import ModelError
from schemas.options import Device

# RGB (batch, height, width, 3) to the network's outputs, in order
Network = Callable[[Pixels], list[Floats]]


@dataclass(frozen=True)
class Feed:
    """What a network expects: NCHW RGB floats, `(pixel - mean) / spread`."""

    side: int | None = None  # None if the size varies
    batch: int | None = None  # None if the number of images varies
    mean: tuple[float, float, float] = (0, 0, 0)
    spread: float = 1


class Engine(Protocol):
    def load(self, onnx: Path, feed: Feed) -> Network: ...


def require_device(device: Device) -> None:
    if device is Device.CUDA:
        raise ModelError("This release runs networks on the CPU only. Leave out --device cuda.")


def open_engine(device: Device, threads: int) -> Engine:
    require_device(device)
    from workers.vision.openvino_engine import OpenVinoEngine

    return OpenVinoEngine(threads)
