"""An engine runs a network on a batch, and does nothing else."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from schemas.arrays import Floats, Pixels

# RGB (batch, height, width, 3) to the network's outputs, in order
Network = Callable[[Pixels], list[Floats]]


@dataclass(frozen=True)
class Feed:
    """What a network expects: NCHW RGB floats, `(pixel - mean) / spread`."""

    side: int | None = None  # None if the size varies
    batch: int | None = None  # None if the number of images varies
    mean: tuple[float, float, float] = (0, 0, 0)
    spread: float = 1
    bfloat16: bool = False  # only for an engine that offers it


class Engine(Protocol):
    group_pixels: int  # of the photos whose work is best batched together
    lanes: int  # groups to work on side by side, so that decoding overlaps with the networks
    dear_calls: bool  # whether the overhead of a call makes even small networks worth batching across photos
    offers_bfloat16: bool

    def load(self, onnx: Path, feed: Feed) -> Network: ...


def batches(images: Sequence[Pixels], step: int) -> Iterator[tuple[list[int], Pixels]]:
    """Pad images with black to multiples of `step`, and batch them by shape. Yields each batch's indices and pixels."""
    by_shape = defaultdict(list)
    for number, image in enumerate(images):
        padded_shape = tuple(side + -side % step for side in image.shape[:2])
        by_shape[padded_shape].append(number)
    for shape, numbers in by_shape.items():
        batch = np.zeros((len(numbers), *shape, 3), np.uint8)
        for padded, number in zip(batch, numbers, strict=True):
            padded[: images[number].shape[0], : images[number].shape[1]] = images[number]
        yield numbers, batch
