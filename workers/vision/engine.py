"""An engine runs a network on a batch, and does nothing else."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from schemas.arrays import Floats, Pixels
from workers.vision.sheets import Shape, rounded_up

# RGB images of one size to the network's outputs, in order
Network = Callable[[Sequence[Pixels]], list[Floats]]
# RGB images of any sizes to, for each size, the indices of its images and their outputs
Scanner = Callable[[Sequence[Pixels]], Iterable[tuple[list[int], list[Floats]]]]


@dataclass(frozen=True)
class Feed:
    """What a network expects: NCHW RGB floats, `(pixel - mean) / spread`."""

    side: int | None = None  # None if the size varies
    batch: int | None = None  # None if the number of images varies
    mean: tuple[float, float, float] = (0, 0, 0)
    spread: float = 1
    half: bool = False  # 16 bits, only for an engine that offers them


class Engine(Protocol):
    group_pixels: int  # of the photos whose work is best batched together
    group_photos: int
    lanes: int  # groups to work on side by side, so that decoding overlaps with the networks
    dear_calls: bool  # whether the overhead of a call makes even small networks worth batching across photos
    half: str | None  # the 16-bit type that the engine is faster in, if there is one

    def fastest(self, onnx: Path, feed: Feed, cache: Path, may_round: bool) -> Path:
        """The form of a network to load on this machine, which may be `onnx` itself.

        An ArcFace-layout embedder `may_round`: it may run partly in 8 bits, if that keeps its vectors.
        """

    def load(self, onnx: Path, feed: Feed) -> Network: ...

    def load_scanner(self, onnx: Path, feed: Feed, stride: int, padded: bool) -> Scanner:
        """A fully convolutional network, whose coarsest output has a cell for every `stride` pixels.

        If its convolutions are `padded`, each image is padded with black to a multiple of the stride.
        """


def by_shape(images: Sequence[Pixels], step: int) -> dict[Shape, list[int]]:
    """The indices of the images that have each shape, when it is rounded up to multiples of `step`."""
    numbers = defaultdict(list)
    for number, image in enumerate(images):
        height, width, _ = image.shape
        numbers[rounded_up(height, step), rounded_up(width, step)].append(number)
    return numbers
