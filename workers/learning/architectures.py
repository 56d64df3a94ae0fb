"""Networks to train from nothing. Each takes ArcFace crops of 112 x 112."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from schemas.options import Architecture

_IRESNET_UNITS = {
    Architecture.IRESNET18: (2, 2, 2, 2),
    Architecture.IRESNET50: (3, 4, 14, 3),
    Architecture.IRESNET100: (3, 13, 30, 3),
}
# Expansion, channels, repeats and first stride.
_BOTTLENECKS = ((2, 64, 5, 2), (4, 128, 1, 2), (2, 128, 6, 1), (4, 128, 1, 2), (2, 128, 2, 1))
# Top, left, height and width in the crop, and the pooling that makes it 39 x 31 or 31 x 31: the face, then
# the region of each eye, the nose and the mouth.
_PATCHES = ((24, 25, 78, 62, 2), (36, 23, 31, 31, 1), (36, 58, 31, 31, 1), (56, 41, 31, 31, 1), (50, 25, 62, 62, 2))
DEEPID_DIMENSION = 150  # after PCA


def network_for(architecture: Architecture) -> nn.Module:
    if architecture is Architecture.DEEPID:
        return DeepId()
    return mobilefacenet() if architecture is Architecture.MOBILEFACENET else iresnet(_IRESNET_UNITS[architecture])


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        total: Tensor = self.body(x) + self.shortcut(x)
        return total


def iresnet(units: tuple[int, ...]) -> nn.Sequential:
    """ArcFace's LResNet-E-IR."""
    layers, before = [_conv(3, 64, 3)], 64
    for width, count in zip((64, 128, 256, 512), units, strict=True):
        for stride in [2] + [1] * (count - 1):
            body = nn.Sequential(
                nn.BatchNorm2d(before), *_conv(before, width, 3), *_conv(width, width, 3, stride, linear=True)
            )
            layers.append(
                nn.Sequential(Residual(body, _conv(before, width, 1, 2, linear=True) if stride == 2 else None))
            )
            before = width
    head = nn.BatchNorm2d(512), nn.Dropout(0.4), nn.Flatten(), nn.Linear(512 * 7 * 7, 512), nn.BatchNorm1d(512)
    return nn.Sequential(*layers, *head)


def mobilefacenet() -> nn.Sequential:
    layers: list[nn.Module] = [_conv(3, 64, 3, 2), _conv(64, 64, 3, groups=64)]
    before = 64
    for expansion, width, count, first_stride in _BOTTLENECKS:
        for stride in [first_stride] + [1] * (count - 1):
            wide = expansion * before
            body = nn.Sequential(
                _conv(before, wide, 1), _conv(wide, wide, 3, stride, wide), _conv(wide, width, 1, linear=True)
            )
            layers.append(Residual(body) if stride == 1 else body)
            before = width
    whole_map = nn.Conv2d(512, 512, 7, groups=512, bias=False), nn.BatchNorm2d(512)
    return nn.Sequential(*layers, _conv(128, 512, 1), *whole_map, _conv(512, 128, 1, linear=True), nn.Flatten())


class DeepId(nn.Module):
    """In training it sees each patch once. At inference it joins the features of each patch and its mirror image."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.ModuleList(PatchNet(height // pool, width // pool) for *_, height, width, pool in _PATCHES)

    def forward(self, x: Tensor) -> Tensor:
        features = []
        for view in [x] if self.training else [x, x.flip(3)]:
            for net, (top, left, height, width, pool) in zip(self.patches, _PATCHES, strict=True):
                features.append(net(F.avg_pool2d(view[:, :, top : top + height, left : left + width], pool)))
        return torch.cat(features, dim=1)


class PatchNet(nn.Module):
    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        stages = ((3, 20, 4), (20, 40, 3), (40, 60, 3))
        self.first_three = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(*each), nn.ReLU(), nn.MaxPool2d(2)) for each in stages)
        )
        self.fourth = nn.Sequential(nn.Conv2d(60, 80, 2), nn.ReLU())
        self.hidden = nn.Linear(self._both(torch.zeros(1, 3, height, width)).shape[1], 160)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.hidden(self._both(x)))

    def _both(self, x: Tensor) -> Tensor:
        third = self.first_three(x)
        return torch.cat([third.flatten(1), self.fourth(third).flatten(1)], dim=1)


def _conv(before: int, after: int, side: int, stride: int = 1, groups: int = 1, linear: bool = False) -> nn.Sequential:
    conv = nn.Conv2d(before, after, side, stride, side // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after), *([] if linear else [nn.PReLU(after)]))
