"""The GPU engine. It also runs on torch's CPU device, which is how it is checked against OpenVINO."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from schemas.arrays import Floats, Pixels
from schemas.errors import ModelError
from workers.vision.engine import Feed, Network
from workers.vision.torch_graph import TorchGraph

_BATCH_PIXELS = 128 * 112 * 112  # in one call, until memory runs out
_DETECTOR_PIXELS = 16 << 20
_BATCH_STEP = 8  # batches are padded to a multiple, so that cuDNN meets few shapes


class TorchEngine:
    """Its networks may be called from several threads."""

    group_pixels = 32_000_000
    lanes = 3
    dear_calls = True
    offers_bfloat16 = False

    def __init__(self, device: str, half: bool | None = None) -> None:
        self._device = torch.device(device)
        if half is None:
            half = self._device.type == "cuda"
        self._type = torch.float16 if half else torch.float32

    def load(self, onnx: Path, feed: Feed) -> Network:
        module = Fed(TorchGraph(onnx), feed).eval().to(self._device, self._type)
        module.to(memory_format=torch.channels_last)
        pixels = _BATCH_PIXELS if feed.side else _DETECTOR_PIXELS

        def run(images: Pixels) -> list[Floats]:
            nonlocal pixels
            area = images.shape[1] * images.shape[2]
            while True:
                step = max(1, pixels // area)
                try:
                    # Nothing waits for the GPU until all parts are queued, so each copy overlaps with the part before.
                    parts = [self._queued(module, images[at : at + step]) for at in range(0, len(images), step)]
                    return [torch.cat(outputs).float().cpu().numpy() for outputs in zip(*parts, strict=True)]
                except torch.OutOfMemoryError:
                    if min(step, len(images)) == 1:
                        raise ModelError(
                            "The GPU has too little free memory for one image. Lower FACEDEX_ACTORS."
                        ) from None
                    pixels = min(step, len(images)) // 2 * area

        return run

    @torch.inference_mode()
    def _queued(self, module: nn.Module, images: Pixels) -> list[Tensor]:
        on_gpu = self._device.type == "cuda"
        padding = -len(images) % _BATCH_STEP if on_gpu and len(images) > _BATCH_STEP else 0
        batch = torch.empty((len(images) + padding, *images.shape[1:]), dtype=torch.uint8, pin_memory=on_gpu)
        np.copyto(batch.numpy()[: len(images)], images)
        return [output[: len(images)] for output in module(batch.to(self._device, non_blocking=True))]


class Fed(nn.Module):
    """A network behind its feed: it takes RGB values of 0 to 255 as (batch, height, width, 3)."""

    mean: Tensor

    def __init__(self, network: nn.Module, feed: Feed) -> None:
        super().__init__()
        self.network, self._spread = network, feed.spread
        self.register_buffer("mean", torch.tensor(feed.mean, dtype=torch.float32))

    def forward(self, images: Tensor) -> list[Tensor]:
        normalised = (images.to(self.mean.dtype) - self.mean) / self._spread
        outputs = self.network(normalised.permute(0, 3, 1, 2))
        return outputs if isinstance(outputs, list) else [outputs]
