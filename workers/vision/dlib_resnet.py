"""dlib's face recognition ResNet as a torch module, read from its `.dat` file."""

import re
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

# The channels of each residual block, and whether it halves the image.
_BLOCKS = [
    *[(32, False)] * 3,
    *[(64, True), *[(64, False)] * 3],
    *[(128, True), *[(128, False)] * 2],
    *[(256, True), *[(256, False)] * 2],
    (256, True),
]


class DlibResNet(nn.Module):
    def __init__(self, data: bytes) -> None:
        super().__init__()
        parameters = _parameters(data)
        self.stem = _convolution(parameters, 3, 32, 7, stride=2)
        widths = [32, *(channels for channels, _ in _BLOCKS)]
        self.blocks = nn.Sequential(
            *(_Block(parameters, before, *block) for before, block in zip(widths, _BLOCKS, strict=False))
        )
        self.projection = nn.Parameter(next(parameters).reshape(256, 128))

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.blocks(functional.max_pool2d(self.stem(images).relu(), 3, 2))
        return features.mean(dim=(2, 3)) @ self.projection


class _Block(nn.Module):
    def __init__(self, parameters: Iterator[Tensor], before: int, channels: int, halves: bool) -> None:
        super().__init__()
        self.halves = halves
        self.first = _convolution(parameters, before, channels, 3, stride=2 if halves else 1)
        self.second = _convolution(parameters, channels, channels, 3, stride=1)

    def forward(self, features: Tensor) -> Tensor:
        branch: Tensor = self.second(self.first(features).relu())
        if self.halves:
            # dlib adds tensors of unequal shape by padding each with zeros.
            features = functional.avg_pool2d(features, 2)
            edge = int(features.shape[2]) - int(branch.shape[2])
            branch = functional.pad(branch, (0, edge, 0, edge))
            features = functional.pad(features, (0, 0, 0, 0, 0, int(branch.shape[1]) - int(features.shape[1])))
        return (branch + features).relu()


def _convolution(parameters: Iterator[Tensor], before: int, channels: int, size: int, stride: int) -> nn.Conv2d:
    """A convolution with the affine layer that follows it folded in."""
    stored, (scale, shift) = next(parameters), next(parameters).reshape(2, channels)
    layer = nn.Conv2d(before, channels, size, stride, padding=size // 2 if stride == 1 else 0)
    layer.weight = nn.Parameter(stored[:-channels].reshape(layer.weight.shape) * scale[:, None, None, None])
    layer.bias = nn.Parameter(stored[-channels:] * scale + shift)
    return layer


def _parameters(data: bytes) -> Iterator[Tensor]:
    """Each layer's flat parameters, from the input on."""
    for layer in re.finditer(rb"\x05con_4|\x07affine_|\x04fc_2", data):
        at = layer.end()
        numbers = []  # end with the tensor's version and its four sizes; each is a byte count, then the bytes
        for _ in range(7 if layer[0].endswith(b"fc_2") else 5):
            length = data[at] & 0x0F
            numbers.append(int.from_bytes(data[at + 1 : at + 1 + length], "little"))
            at += 1 + length
        yield torch.from_numpy(np.frombuffer(data, "<f4", int(np.prod(numbers[-4:])), at).copy())
