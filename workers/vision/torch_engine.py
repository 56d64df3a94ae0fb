"""The GPU engine. It also runs on torch's CPU device, which is how it is checked against OpenVINO."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from schemas.arrays import Floats, Pixels
from schemas.errors import GpuError
from workers.vision.cuda_graphs import CudaGraphs, Pending
from workers.vision.engine import Feed, Network, Scanner, by_shape
from workers.vision.sheets import Sheet, rounded_up, sheets
from workers.vision.torch_graph import TorchGraph

_CALL_PIXELS = 2048 * 2048  # of a sheet, until memory runs out; a batch of crops has up to half as many
_LEAST_BATCH = 4  # smaller batches are padded to this, which takes a GPU no longer

# Only torch's own allocator raises OutOfMemoryError. These are the words of CUDA, cuBLAS and cuDNN for it.
_NO_MEMORY = re.compile(r"out of memory|ALLOC(ATION)?_FAILED|STATUS_NOT_INITIALIZED|unable to find an engine")


class TorchEngine:
    """Its networks may be called from several threads."""

    group_pixels = 32_000_000
    group_photos = 128
    lanes = 2
    dear_calls = True

    def __init__(self, device: str, half: bool | None = None) -> None:
        self._device = torch.device(device)
        on_gpu = self._device.type == "cuda"
        self.half = "float16" if (on_gpu if half is None else half) else None
        with _memory_errors():
            self._graphs = CudaGraphs() if on_gpu else None
        self._call_pixels = _CALL_PIXELS

    def fastest(self, onnx: Path, feed: Feed, cache: Path, may_round: bool) -> Path:
        return onnx

    def load(self, onnx: Path, feed: Feed) -> Network:
        module = self._module(onnx, feed)

        def run(images: Sequence[Pixels]) -> list[Floats]:
            step = 1 << max(0, (self._call_pixels // 2 // (images[0].size // 3)).bit_length() - 1)  # a power of two
            parts = [images[at : at + step] for at in range(0, len(images), step)]
            # Nothing waits for the GPU until all parts are queued, so each is filled while the part before runs.
            started = [self._start(module, self._batch(part)) for part in parts]
            results = [
                [each.numpy()[: len(part)] for each in wait()] for part, wait in zip(parts, started, strict=True)
            ]
            return [np.concatenate(outputs) for outputs in zip(*results, strict=True)]

        return lambda images: self._within_memory(lambda: run(images), 2 * images[0].size // 3)

    def load_scanner(self, onnx: Path, feed: Feed, stride: int, padded: bool) -> Scanner:
        module = self._module(onnx, feed)

        def run(images: Sequence[Pixels]) -> list[tuple[list[int], list[Floats]]]:
            alike = by_shape(images, stride if padded else 1)
            shapes = {number: shape for shape, numbers in alike.items() for number in numbers}
            laid = list(sheets([shapes[number] for number in range(len(images))], stride, self._call_pixels))
            started = [self._start(module, *self._drawn(sheet, images, stride if padded else None)) for sheet in laid]
            cut = {}
            for sheet, wait in zip(laid, started, strict=True):
                outputs = [output.numpy()[0] for output in wait()]
                cut.update({tile.number: [sheet.cut(output, tile) for output in outputs] for tile in sheet.tiles})
            return [
                (numbers, [np.stack(parts) for parts in zip(*(cut[number] for number in numbers), strict=True)])
                for numbers in alike.values()
            ]

        return lambda images: self._within_memory(lambda: run(images), 512 * 512)

    def _module(self, onnx: Path, feed: Feed) -> nn.Module:
        with _memory_errors():
            module = Fed(TorchGraph(onnx), feed).eval().to(self._device, torch.float16 if feed.half else torch.float32)
            module.to(memory_format=torch.channels_last)
            if self._graphs:
                torch.cuda.synchronize()  # the graphs run on a stream of their own
        return module

    def _within_memory[Result](self, run: Callable[[], Result], least_pixels: int) -> Result:
        """When memory runs out, halve the size of all calls for good, and try again."""
        while True:
            tried = self._call_pixels
            try:
                with _memory_errors():
                    return run()
            except GpuError:
                if tried < 2 * least_pixels:
                    raise
                self._call_pixels = min(self._call_pixels, tried // 2)
            if self._graphs:
                self._graphs.release()

    def _batch(self, images: Sequence[Pixels]) -> Tensor:
        """On a GPU, batches are padded to 4, 6, 8, 12, 16, 24 and so on, so that a few graphs serve all of them."""
        size = len(images)
        if self._graphs:
            size = max(_LEAST_BATCH, rounded_up(size, 1 << max(0, size.bit_length() - 2)))
        batch = self._bytes(size, *images[0].shape)
        np.stack(images, out=batch.numpy()[: len(images)])
        return batch

    def _drawn(self, sheet: Sheet, images: Sequence[Pixels], cell: int | None) -> list[Tensor]:
        """The sheet's pixels and, if `cell` is given, a mask of the cells of that side that its tiles cover."""
        pixels = self._bytes(1, sheet.height, sheet.width, 3)
        canvas = pixels.numpy()[0]
        canvas.fill(0)
        for number, top, left, _, _ in sheet.tiles:
            height, width, _ = images[number].shape
            canvas[top : top + height, left : left + width] = images[number]
        if not cell:
            return [pixels]
        mask = self._bytes(1, 1, sheet.height // cell, sheet.width // cell)
        cells = mask.numpy()[0, 0]
        cells.fill(0)
        for _, top, left, height, width in sheet.tiles:
            cells[top // cell : (top + height) // cell, left // cell : (left + width) // cell] = 1
        return [pixels, mask]

    def _bytes(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8, pin_memory=bool(self._graphs))

    @torch.inference_mode()
    def _start(self, module: nn.Module, *inputs: Tensor) -> Pending:
        if self._graphs:
            return self._graphs.start(module, inputs)
        outputs: list[Tensor] = module(*inputs)
        return lambda: outputs


@contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
            raise GpuError(
                "The GPU has too little free memory. Stop other programs on it, or use --device cpu."
            ) from None
        raise


class Fed(nn.Module):
    """A network behind its feed: it takes RGB values of 0 to 255 as (batch, height, width, 3), and gives 32 bits."""

    mean: Tensor

    def __init__(self, network: nn.Module, feed: Feed) -> None:
        super().__init__()
        self.network, self._spread = network, feed.spread
        self.register_buffer("mean", torch.tensor(feed.mean, dtype=torch.float32))

    def forward(self, images: Tensor, *mask: Tensor) -> list[Tensor]:
        normalised = (images.to(self.mean.dtype) - self.mean) / self._spread
        outputs = self.network(normalised.permute(0, 3, 1, 2), *mask)
        return [output.float().contiguous() for output in (outputs if isinstance(outputs, list) else [outputs])]
