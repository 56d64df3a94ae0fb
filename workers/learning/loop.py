"""The one training loop."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from index.files import written_whole
from schemas.arrays import Ints
from schemas.errors import ModelError

_WARM_UP = 0.1  # of all steps
_HARD_SHARE = 0.3  # the share of the faces, taken by highest loss, that the hard epochs train on
_RUN = 4  # faces of one person that come together, so that a batch has pairs

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    epochs: int
    hard_epochs: int
    batch: int
    rate: float
    seed: int
    relative: bool = False  # the rate is a share of each tensor's own size, which differs widely between networks


def fit(
    network: nn.Module,
    loss: nn.Module,
    inputs: Callable[[Ints, np.random.Generator], Tensor],
    labels: Ints,
    schedule: Schedule,
    checkpoint: Path,
    device: torch.device,
) -> list[float]:
    """Returns each epoch's mean loss. Carries on from `checkpoint`, to the same result as an unbroken run."""
    both = nn.ModuleList([network, loss]).to(device).train()
    learnt = [each for each in both.parameters() if each.requires_grad]
    groups: list[dict[str, Any]] = [{"params": learnt, "peak": schedule.rate}]
    if schedule.relative:
        groups = [{"params": [each], "peak": schedule.rate * each.square().mean().sqrt().item()} for each in learnt]
    optimiser = torch.optim.AdamW(groups)
    history: list[float] = []
    losses = torch.zeros(len(labels))
    if checkpoint.exists():
        weights, moments, history, losses = torch.load(checkpoint, map_location="cpu", weights_only=True)
        both.load_state_dict(weights)
        optimiser.load_state_dict(moments)
    epochs = schedule.epochs + schedule.hard_epochs
    for epoch in range(len(history), epochs):
        random = np.random.default_rng([schedule.seed, epoch])
        torch.manual_seed(random.integers(1 << 62))
        rows = np.arange(len(labels))
        if epoch >= schedule.epochs:
            rows = np.argsort(-losses.numpy(), kind="stable")[: max(2, int(_HARD_SHARE * len(rows)))]
        batches = list(_batches(rows, labels, schedule.batch, random))
        for step, batch in enumerate(batches):
            progress = (epoch + (step + 0.5) / len(batches)) / epochs
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * rate_at(progress)
            embeddings = network(inputs(batch, random).to(device))[0].flatten(1)
            each = loss(embeddings, torch.from_numpy(labels[batch]).to(device))
            optimiser.zero_grad()
            each.mean().backward()
            nn.utils.clip_grad_norm_(both.parameters(), 5)
            optimiser.step()
            losses[batch] = each.detach().cpu()
        history.append(float(losses[rows].mean()))
        if not math.isfinite(history[-1]):
            raise ModelError("The loss is no longer a number. Lower --rate.")
        logger.info("Epoch %s of %s: loss %.3f", epoch + 1, epochs, history[-1])
        with written_whole(checkpoint) as draft, draft.open("wb") as file:
            torch.save((both.state_dict(), optimiser.state_dict(), history, losses), file)
    both.cpu().eval()
    return history


def rate_at(progress: float) -> float:
    """The share of the full learning rate at this progress (0 to 1): a linear warm-up, then cosine decay."""
    if progress < _WARM_UP:
        return progress / _WARM_UP
    return (1 + math.cos(math.pi * (progress - _WARM_UP) / (1 - _WARM_UP))) / 2


def _batches(rows: Ints, labels: Ints, size: int, random: np.random.Generator) -> Iterator[Ints]:
    """Shuffle the rows into batches, keeping runs of _RUN faces together. A run is mostly of one person."""
    rows = random.permutation(rows)
    place_of_person = random.permutation(labels.max() + 1)
    rows = rows[np.argsort(place_of_person[labels[rows]], kind="stable")]
    place_of_run = random.permutation(len(rows))
    run_of_row = np.arange(len(rows)) // _RUN
    order = np.argsort(place_of_run[run_of_row], kind="stable")
    return iter(np.array_split(rows[order], max(1, len(rows) // size)))
