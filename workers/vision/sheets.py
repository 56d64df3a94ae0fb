"""Laying images of many sizes side by side on sheets of a few fixed sizes.

A GPU prepares its kernels anew for each shape of input, and each call has a fixed cost. A fully convolutional network
can take a sheet in place of the images, and each image's output is then cut out of the sheet's.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from schemas.arrays import Floats

Shape = tuple[int, int]  # height and width

_SHAPES = ((512, 512), (512, 1024), (1024, 1024), (1024, 2048), (2048, 2048))
_OVERSIZE_STEP = 512


class Tile(NamedTuple):
    number: int  # of its image
    top: int
    left: int
    height: int
    width: int


class Sheet(NamedTuple):
    height: int
    width: int
    tiles: list[Tile]

    def cut(self, output: Floats, tile: Tile) -> Floats:
        """A tile's part of one output of the network, which is (channels, rows, columns)."""
        _, rows, columns = output.shape
        stride = round(self.height / rows)
        top, left = tile.top // stride, tile.left // stride
        # A network without padding loses as many cells at the edge of a tile as it does at the edge of the sheet.
        bottom = top + rows - (self.height - tile.height) // stride
        right = left + columns - (self.width - tile.width) // stride
        return output[:, top:bottom, left:right]


def sheets(shapes: Sequence[Shape], stride: int, most_pixels: int) -> Iterator[Sheet]:
    """Place each shape once. Tiles start at multiples of `stride`, and lie at least that far apart."""
    waiting = sorted(range(len(shapes)), key=shapes.__getitem__, reverse=True)
    allowed = [_SHAPES[0], *(shape for shape in _SHAPES[1:] if shape[0] * shape[1] <= most_pixels)]
    while waiting:
        for height, width in allowed:
            tiles = _shelved(waiting, shapes, height, width, stride)
            if len(tiles) == len(waiting):
                break
        if not tiles:  # the next image is larger than any sheet
            tiles = [Tile(waiting[0], 0, 0, *shapes[waiting[0]])]
            height, width = (rounded_up(side, _OVERSIZE_STEP) for side in shapes[waiting[0]])
        yield Sheet(height, width, tiles)
        waiting = waiting[len(tiles) :]


def rounded_up(size: int, step: int) -> int:
    return size + -size % step


def _shelved(tallest_first: list[int], shapes: Sequence[Shape], height: int, width: int, stride: int) -> list[Tile]:
    """Shelf packing, up to the first image that does not fit."""
    tiles: list[Tile] = []
    top = left = next_top = 0
    for number in tallest_first:
        tall, wide = shapes[number]
        if left + wide > width:
            top, left = next_top, 0
        if top + tall > height or wide > width:
            break
        tiles.append(Tile(number, top, left, tall, wide))
        left += rounded_up(wide, stride) + stride
        next_top = max(next_top, top + rounded_up(tall, stride) + stride)
    return tiles
