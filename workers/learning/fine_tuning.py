"""The ways to train: a head after a frozen network, the whole network, or a new one."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from index.parallel import in_parts
from schemas.arrays import Floats, Ints, Pixels
from schemas.learning import TrainOptions
from schemas.options import Architecture, Loss, Tune
from workers.learning.architectures import DEEPID_DIMENSION, network_for
from workers.learning.dataset import Dataset, augmented
from workers.learning.joint_bayes import Head, JointBayes
from workers.learning.loop import Schedule, fit
from workers.learning.losses import loss_for
from workers.learning.pack_writing import EMBEDDER, add_head
from workers.vision.conversion import export_onnx
from workers.vision.embedder import FEEDS, Embedder
from workers.vision.engine import Feed
from workers.vision.torch_engine import Fed
from workers.vision.torch_graph import TorchGraph

_VIEWS = 2  # augmented crops of each face that a frozen network embeds, besides the plain crop
_CROPS_AT_ONCE = 256
_PCA_FACES = 20_000
# Default epochs, batch size and learning rate: for a head, for a whole network, and for a new network.
_HEAD, _ALL, _NEW = (20, 256, 1e-3), (4, 64, 2e-5), (30, 64, 1e-3)


@dataclass(frozen=True)
class Tuner:
    """`write` leaves the embedder in a folder, and returns each epoch's loss."""

    options: TrainOptions
    base: Embedder
    data: Dataset
    rows: Ints  # to train on
    labels: Ints  # the class of each row in `rows`, counting from 0
    checkpoint: Path
    device: torch.device

    def write(self, folder: Path) -> list[float]:
        torch.manual_seed(self.options.seed)
        if self.options.arch:
            return self._whole(network_for(self.options.arch), FEEDS["arcface"], folder)
        if self.options.tune is Tune.ALL:
            return self._whole(TorchGraph(self.base.onnx), self.base.feed, folder)
        return self._head(folder)

    def _head(self, folder: Path) -> list[float]:
        """Every loss starts from the Joint Bayesian head, which is already most of the way."""
        random = np.random.default_rng(self.options.seed)
        more = [embedded(self.base, self.data.crops, self.rows, random) for _ in range(_VIEWS)]
        views = np.stack([self.data.vectors[self.rows], *more])
        model = JointBayes.fit(views[0], self.labels)
        head, history = model.head, []
        if self.options.loss is Loss.JOINT_BAYES:
            model.save(folder)
        else:
            mapped = torch.tensor((views - head.mean) @ head.matrix, dtype=torch.float32)
            mapping = _Mapping(len(head.mean))

            def inputs(batch: Ints, random: np.random.Generator) -> Tensor:
                return mapped[random.integers(len(views), size=len(batch)), batch]

            history = fit(
                mapping,
                self._loss(mapped.mean(dim=0)),
                inputs,
                self.labels,
                self._schedule(_HEAD),
                self.checkpoint,
                self.device,
            )
            head = Head(head.mean, head.matrix @ mapping.matrix.detach().numpy())
        add_head(self.base.onnx, head, folder / EMBEDDER)
        return history

    def _whole(self, network: nn.Module, feed: Feed, folder: Path) -> list[float]:
        def inputs(batch: Ints, random: np.random.Generator) -> Tensor:
            return torch.from_numpy(augmented(self.data.crops[self.rows[batch]], random))

        fed, arch = Fed(network, feed), self.options.arch
        if arch:
            width = fed(torch.from_numpy(self.data.crops[self.rows[:2]]))[0].shape[1]
            loss = self._loss(torch.randn(len(self.rows), width))
        else:
            loss = self._loss(torch.from_numpy(self.data.vectors[self.rows]))
        history = fit(
            fed, loss, inputs, self.labels, self._schedule(_NEW if arch else _ALL), self.checkpoint, self.device
        )
        export_onnx(network, feed.side or 0, folder / EMBEDDER)
        if arch is Architecture.DEEPID:
            add_head(folder / EMBEDDER, self._principal_axes(fed), folder / EMBEDDER)
        return history

    @torch.inference_mode()
    def _principal_axes(self, network: nn.Module) -> Head:
        step = 1 + len(self.rows) // _PCA_FACES
        parts = in_parts(self.rows[::step], _CROPS_AT_ONCE)
        features = nn.functional.normalize(
            torch.cat([network(torch.from_numpy(self.data.crops[part]))[0] for part in parts])
        )
        _, axes = np.linalg.eigh(np.cov(features.numpy().T))  # in double precision, which units that never fire need
        return Head(features.mean(dim=0).numpy(), axes[:, -DEEPID_DIMENSION:])

    def _loss(self, embeddings: Tensor) -> nn.Module:
        """Each class starts at the mean of its faces."""
        classes = int(self.labels.max()) + 1
        sums = torch.zeros(classes, embeddings.shape[1]).index_add(0, torch.from_numpy(self.labels), embeddings)
        return loss_for(self.options.loss, nn.functional.normalize(sums), self.options.scale, self.options.margin)

    def _schedule(self, usual: tuple[int, int, float]) -> Schedule:
        given = self.options
        epochs, batch, rate = usual
        return Schedule(given.epochs or epochs, given.hard_epochs, given.batch or batch, given.rate or rate, given.seed)


class _Mapping(nn.Module):
    def __init__(self, dimension: int) -> None:
        super().__init__()
        self.matrix = nn.Parameter(torch.eye(dimension))

    def forward(self, vectors: Tensor) -> list[Tensor]:
        return [vectors @ self.matrix]


def embedded(embedder: Embedder, crops: Pixels, rows: Ints, random: np.random.Generator | None = None) -> Floats:
    """Embed these rows of `crops`. With `random`, the crops are augmented first."""
    parts = (crops[part] for part in in_parts(rows, _CROPS_AT_ONCE))
    return np.concatenate([embedder.embed(list(augmented(part, random) if random else part)) for part in parts])
