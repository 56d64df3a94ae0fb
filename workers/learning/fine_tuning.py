"""The ways to train: a head after a frozen network, its last stage and a head, the whole network, or a new one."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from index.parallel import in_parts
from schemas.arrays import Floats, Ints, Pixels
from schemas.errors import ModelError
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
_CROPS_AT_ONCE, _FEATURES_AT_ONCE = 256, 16
_PCA_FACES = 20_000
# Default epochs, batch size and learning rate: for a head, a last stage, a whole network, and a new network.
_HEAD, _TOP, _ALL, _NEW = (20, 256, 1e-3), (6, 64, 7e-3), (4, 64, 2e-5), (30, 64, 1e-3)
_LEAST_FOR_TOP = 1000  # faces; fewer are tried with a head alone
_USUAL_SCALE = 64


def ways_to_try(options: TrainOptions, base: Embedder, faces: int) -> list[TrainOptions]:
    """The way that was asked for, or else a head, and with enough faces the last stage too. Each has its loss."""
    tunes = [options.tune or Tune.HEAD]
    is_plain = not (options.tune or options.arch or options.epochs or options.rate or options.loss is Loss.JOINT_BAYES)
    if is_plain and base.layout == "arcface" and faces >= _LEAST_FOR_TOP:
        with suppress(ModelError):  # torch cannot run every network
            TorchGraph(base.onnx)
            tunes.append(Tune.TOP)
    is_arcface = options.arch or options.tune is Tune.ALL or options.scale or options.margin is not None
    loss = options.loss or (Loss.ARCFACE if is_arcface else Loss.SPHEREFACE)
    return [options.model_copy(update={"tune": tune, "loss": loss}) for tune in tunes]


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
        if self.options.tune is Tune.TOP:
            return self._top(folder)
        random = np.random.default_rng(self.options.seed)
        more = [embedded(self.base, self.data.crops, self.rows, random) for _ in range(_VIEWS)]
        return self._head(self.base.onnx, np.stack([self.data.vectors[self.rows], *more]), folder)

    def _top(self, folder: Path) -> list[float]:
        """The earlier stages stay frozen, so they run once for each view of a face. A head is then fitted afresh."""
        graph, side = TorchGraph(self.base.onnx), self.base.side
        last = graph.last_stage(side)
        features = self._features(Fed(_Part(graph, range(last.start)), self.base.feed))
        head = JointBayes.fit(self.data.vectors[self.rows], self.labels).head
        stage = _Part(graph, last)

        def inputs(batch: Ints, random: np.random.Generator) -> Tensor:
            return torch.from_numpy(features[random.integers(len(features), size=len(batch)), batch]).float()

        loss = self._loss(torch.tensor((self.data.vectors[self.rows] - head.mean) @ head.matrix, dtype=torch.float32))
        schedule = replace(self._schedule(_TOP), relative=True)
        history = fit(_Headed(stage, head), loss, inputs, self.labels, schedule, self.checkpoint, self.device)
        with torch.no_grad():
            parts = list(in_parts(range(len(self.rows)), _FEATURES_AT_ONCE))
            views = [torch.cat([stage(torch.from_numpy(view[part]).float())[0] for part in parts]) for view in features]
        export_onnx(graph, side, folder / EMBEDDER)
        plain = TrainOptions(
            loss=self.options.loss, scale=self.options.scale, margin=self.options.margin, seed=self.options.seed
        )
        of_head = replace(self, options=plain, checkpoint=self.checkpoint.with_suffix(".head.pt"))
        units = nn.functional.normalize(torch.stack(views).flatten(2), dim=2).numpy()
        return history + of_head._head(folder / EMBEDDER, units, folder)

    @torch.no_grad()
    def _features(self, front: nn.Module) -> np.ndarray:
        """The front's output for each face and for its mirror image, as (2, faces, ...), in a mapped file."""
        shape = front(torch.from_numpy(self.data.crops[self.rows[:1]]))[0].shape[1:]
        path = self.checkpoint.with_suffix(".features.npy")
        features: np.ndarray = np.lib.format.open_memmap(path, "w+", np.float16, (2, len(self.rows), *shape))
        front.to(self.device)
        for part in in_parts(range(len(self.rows)), _FEATURES_AT_ONCE):
            crops = torch.from_numpy(self.data.crops[self.rows[part]]).to(self.device)
            for view, images in zip(features, (crops, crops.flip(2)), strict=True):
                view[part] = front(images)[0].half().cpu().numpy()
        front.cpu()
        return features

    def _head(self, network: Path, views: Floats, folder: Path) -> list[float]:
        """Every loss starts from the Joint Bayesian head, which is already most of the way."""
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
        add_head(network, head, folder / EMBEDDER)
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
        given = self.options
        assert given.loss
        return loss_for(given.loss, nn.functional.normalize(sums), given.scale or _USUAL_SCALE, given.margin)

    def _schedule(self, usual: tuple[int, int, float]) -> Schedule:
        given = self.options
        epochs, batch, rate = usual
        return Schedule(given.epochs or epochs, given.hard_epochs, given.batch or batch, given.rate or rate, given.seed)


class _Part(nn.Module):
    def __init__(self, graph: TorchGraph, steps: range) -> None:
        super().__init__()
        self.graph, self._steps = graph, steps

    def forward(self, given: Tensor) -> list[Tensor]:
        return self.graph.part(given.contiguous(memory_format=torch.channels_last), self._steps)


class _Headed(nn.Module):
    """A network, and after it a head that does not learn."""

    mean: Tensor
    matrix: Tensor

    def __init__(self, network: nn.Module, head: Head) -> None:
        super().__init__()
        self.network = network
        for name, values in head._asdict().items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, given: Tensor) -> list[Tensor]:
        return [(nn.functional.normalize(self.network(given)[0].flatten(1)) - self.mean) @ self.matrix]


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
