"""Setting up an evaluation: which pack is evaluated, and whether here or on Ray."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from schemas.settings import Settings
from workers.cluster.mapping import cluster_map
from workers.learning.protocols import Evaluator
from workers.models.gallery_pack import gallery_pack, snapshot_or_blank
from workers.models.loaded import loaded_pipeline

_TASKS_WORTH_A_RAY = 8

logger = logging.getLogger(__name__)


@contextmanager
def evaluator_for(settings: Settings) -> Iterator[Evaluator]:
    model = gallery_pack(snapshot_or_blank(settings).recipe, settings.model).location
    pipeline = loaded_pipeline(model, settings.device, settings.node_cache)  # downloads and measuring happen here, once
    logger.info("Evaluating %s", model)
    with cluster_map(_TASKS_WORTH_A_RAY, networks=settings) as run:
        yield Evaluator(model, settings.device, settings.node_cache, run, pipeline.poor_regions)
