"""Training losses. Each takes a batch's embeddings and labels, and gives a loss for each face."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from schemas.options import Loss


class Margin(NamedTuple):
    """The true class's cosine becomes `cos(times * angle + added) - less`."""

    times: int = 1
    added: float = 0
    less: float = 0
    plain: float = 0  # the weight of the plain cosine, mixed with 1 of the margin cosine so that training converges
    unit_weights: bool = True
    scale: float | None = None  # of unit embeddings; None leaves them their own length


def loss_for(kind: Loss, centres: Tensor, scale: float, margin: float | None) -> nn.Module:
    """`centres` is a first guess at each class. Without `margin`, each loss has its paper's."""

    def usual(value: float) -> float:
        return value if margin is None else margin

    if kind is Loss.TRIPLET:
        return Triplet(usual(0.2))
    margins = {
        Loss.SOFTMAX: Margin(unit_weights=False),
        Loss.LSOFTMAX: Margin(times=max(1, round(usual(4))), plain=5, unit_weights=False),
        Loss.SPHEREFACE: Margin(times=max(1, round(usual(4))), plain=5),
        Loss.COSFACE: Margin(less=usual(0.35), scale=scale),
        Loss.ARCFACE: Margin(added=usual(0.5), scale=scale),
    }
    return MarginSoftmax(centres, margins[kind])


class MarginSoftmax(nn.Module):
    def __init__(self, centres: Tensor, margin: Margin) -> None:
        super().__init__()
        self.centres, self._margin = nn.Parameter(centres), margin

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        margin = self._margin
        cosines = F.normalize(embeddings) @ F.normalize(self.centres).T
        true = cosines.gather(1, labels[:, None])
        angle = margin.times * true.clamp(-1 + 1e-6, 1 - 1e-6).acos() + margin.added
        half_turns = (angle / math.pi).floor().detach()  # past each, the curve is shifted so that it keeps falling
        harder = (1 - 2 * (half_turns % 2)) * angle.cos() - 2 * half_turns - margin.less
        logits = cosines.scatter(1, labels[:, None], (harder + margin.plain * true) / (1 + margin.plain))
        logits = logits * (margin.scale or embeddings.norm(dim=1, keepdim=True))
        if not margin.unit_weights:
            logits = logits * self.centres.norm(dim=1)
        return F.cross_entropy(logits, labels, reduction="none")


class Triplet(nn.Module):
    """Semi-hard mining: each pair takes the nearest negative beyond its positive, or else the furthest negative."""

    def __init__(self, margin: float) -> None:
        super().__init__()
        self._margin = margin

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        units = F.normalize(embeddings)
        distances = 2 - 2 * units @ units.T  # squared
        same = labels[:, None] == labels
        anchors, positives = (same & ~torch.eye(len(labels), dtype=torch.bool, device=same.device)).nonzero().T
        near, others, negative = distances[anchors, positives], distances[anchors], ~same[anchors]
        semi_hard = others.masked_fill(~negative | (others <= near[:, None]), torch.inf).amin(dim=1)
        far = torch.where(semi_hard.isinf(), others.masked_fill(~negative, 0).amax(dim=1), semi_hard)
        losses = F.relu(near - far + self._margin) * negative.any(dim=1)
        totals = distances.new_zeros(len(labels)).index_add(0, anchors, losses)
        positives_per_anchor = (same.sum(dim=1) - 1).clamp(min=1)
        return totals / positives_per_anchor
