"""The parts of a build that are shared out. Each reads its own inputs, and returns only the names of files."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from index.build.encoding import encoded
from index.build.layout import lay_out
from index.build.piles import ROWS_AT_ONCE, Pile, groups_of
from index.build.planning import Filling
from index.build.tuning import tune
from index.files import file_errors
from index.objects.blobs import drop_cached, local_blob, scratch_for, store_blob, store_bytes, verified_blob
from index.search.quantizer import Quantizer, train
from index.search.shard import OpenShard, Stored, batches_in, verify, without_codes
from index.search.sizing import code_bytes_for, lists_for
from index.tables import finished_steps
from index.tables.keys import KEY_SPACE
from index.tables.segments import file_name
from index.tables.view import View
from schemas.arrays import Floats
from schemas.log import Blob, Record, Shard, Training, Tuning

_LEAST_TEMPLATES = 2000  # to train on; with fewer, the faces serve


class _Codes(Record):
    codes: Blob
    outliers: Blob | None
    imbalance: float
    templates: int


def largest(shards: Sequence[Shard]) -> Shard:
    """The shard that stands for all in training and tuning. Shards that are built together are samples of people."""
    return max(shards, key=lambda shard: shard.faces)


@dataclass(frozen=True)
class Steps:
    view: View
    job: str
    coded: bool  # or else the release is searched exactly, and needs no templates

    def deal(self, task: tuple[Filling, int]) -> list[Shard | None]:
        """Deal a filling's faces into so many piles, by their groups."""
        filling, count = task
        groups, _ = groups_of(self.view, self.view.searchable(filling.stretches, ["face_id", "identity"]))
        with self._scratch() as folder:
            piles = [Pile(folder / str(number), ROWS_AT_ONCE // count) for number in range(count)]
            with ExitStack() as files:
                for pile in piles:
                    files.enter_context(pile)
                for faces, vectors in batches_in(self.view, filling.stretches):
                    chosen, groups = groups[: len(faces)] // (KEY_SPACE // count + 1), groups[len(faces) :]
                    for number, pile in enumerate(piles):
                        pile.add([(faces.filter(chosen == number), vectors[chosen == number])])
            return [pile.store(self.view.objects, self.job) for pile in piles]

    def fill(self, filling: Filling) -> tuple[Shard | None, bool]:
        """Write one shard but for its codes, or None if it has no faces. Also says whether it was reused."""
        objects = self.view.objects

        def make() -> Shard | None:
            with self._scratch() as folder:
                with Pile(folder / "new") as new:
                    new.add(batches_in(self.view, filling.stretches))
                if not self.coded:
                    return new.store(objects, self.job)
                sources: list[Stored] = list(map(self._open, filling.shards))
                if new.faces:
                    sources.append(Stored(objects, new.folder / "rows", new.folder / "vectors", self._dimension))
                if not sources:
                    return None
                ungrouped = lay_out(self.view, sources, pile := Pile(folder / "shard"))
                dealt = (each for each in filling.shards if not each.codes)  # nothing else will read those
                drop_cached(objects, (blob for each in dealt for blob in each.blobs))
                shard = pile.store(objects, self.job)
                return shard and shard.model_copy(update={"ungrouped": ungrouped})

        self.view.require_lease(self.job)
        carried = [shard.vectors.sha256 for shard in filling.shards]
        inputs = f"{filling.stretches} and {carried}, {self.coded and self.view.snapshot.grouped}"
        shard, reused = finished_steps.once(objects, self.job, Shard, finished_steps.BUILDS + inputs, make)
        return shard and shard.model_copy(update={"slot": filling.slot}), reused

    def train(self, task: tuple[Shard, int]) -> Training | None:
        """Train a quantizer for so many shards like this one, or reuse the training of an unfinished build."""
        shard, shards = task

        def make() -> Training:
            opened = without_codes(self.view.objects, shard, self._dimension)
            templates = opened.templates()
            pool = templates if len(templates) >= _LEAST_TEMPLATES else np.arange(opened.size)

            def sample_of(count: int) -> Iterator[Floats]:
                chosen = np.sort(np.random.default_rng(0).permutation(pool)[:count])
                return (vectors for vectors, _ in opened.blocks(chosen))

            in_all = len(templates) * shards
            lists = lists_for(in_all, shards)
            is_lasting = shards == 1 and 2 * shard.ungrouped < shard.faces
            quantizer, spread = train(
                sample_of, in_all if is_lasting else 0, lists, code_bytes_for(shard.faces, len(templates))
            )
            with self._scratch() as folder:
                quantizer.save(path := folder / "training")
                blob = store_blob(self.view.objects, file_name(self.job, "training"), path)
            return Training(file=blob, lists=lists, faces=self.view.snapshot.faces, imbalance=spread)

        self.view.require_lease(self.job)
        inputs = f"training for {shards} like {shard.vectors.sha256}"
        return finished_steps.once(self.view.objects, self.job, Training, finished_steps.BUILDS + inputs, make)[0]

    def encode(self, task: tuple[Shard, Training]) -> Shard:
        """The shard with its codes."""
        shard, training = task
        objects = self.view.objects

        def make() -> _Codes:
            quantizer = Quantizer.load(verified_blob(objects, training.file))
            opened = without_codes(objects, shard, self._dimension)
            codes, spread, outliers = encoded(opened, quantizer)
            listed = outliers.astype("<i8").tobytes()
            return _Codes(
                codes=store_bytes(objects, file_name(self.job, "codes"), codes),
                outliers=store_bytes(objects, file_name(self.job, "outliers"), listed) if listed else None,
                imbalance=spread,
                templates=len(opened.templates()),
            )

        self.view.require_lease(self.job)
        inputs = f"codes of {shard.vectors.sha256} under {training.file.sha256}"
        codes, _ = finished_steps.once(objects, self.job, _Codes, finished_steps.BUILDS + inputs, make)
        return shard.model_copy(update=dict(codes or ()))

    def tune(self, task: tuple[Shard, Training, int]) -> Tuning:
        """Tune on one shard, for a release of so many faces."""
        shard, training, faces = task
        quantizer = Quantizer.load(local_blob(self.view.objects, training.file))
        return tune(self.view, OpenShard(self.view.objects, shard, self._dimension), quantizer, faces)

    def _open(self, shard: Shard) -> OpenShard:
        """Verify a shard and open it. A copy of damaged rows would get a new digest and pass every later check."""
        verify(self.view.objects, [shard.rows, shard.vectors])
        return without_codes(self.view.objects, shard, self._dimension)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        self.view.require_lease(self.job)
        scratch = scratch_for(self.view.objects, self.job)
        with file_errors(f"write a shard in {scratch}"):
            scratch.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                yield Path(folder)

    @property
    def _dimension(self) -> int:
        return self.view.snapshot.recipe.dimension
