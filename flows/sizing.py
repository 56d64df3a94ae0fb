"""The sizing that `reindex --plan` prints."""

import os

import psutil

from index.search.plan import plan_for
from index.store.log import Log
from index.store.objects import open_objects
from schemas.settings import Settings
from schemas.summaries import Plan

_USUAL_DIMENSION = 512


def sizing(faces: int, settings: Settings) -> Plan:
    """For nodes like this machine, and vectors like the gallery's if there is one."""
    snapshot = Log(open_objects(settings.gallery)).latest()
    dimension = snapshot.recipe.dimension if snapshot else _USUAL_DIMENSION
    return plan_for(faces, dimension, psutil.virtual_memory().total, os.cpu_count() or 1, settings.shard_size)
