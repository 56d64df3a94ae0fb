"""The sizing that `reindex --plan` prints."""

import os

import psutil

from index.log.commits import Log
from index.objects.opening import open_gallery
from index.search.sizing import plan_for
from schemas.errors import UsageError
from schemas.settings import Settings
from schemas.summaries import Plan

_USUAL_DIMENSION = 512
_USUAL_FACES_A_TEMPLATE = 4.0
_MOST_FACES = 10**12


def sizing(faces: int, settings: Settings) -> Plan:
    """For nodes like this machine, and vectors and people like the gallery's if there is one."""
    if not 1 <= faces <= _MOST_FACES:
        raise UsageError(f"--plan takes from 1 to {_MOST_FACES:,} faces.")
    snapshot = Log(open_gallery(settings)).latest()
    dimension = snapshot.recipe.dimension if snapshot else _USUAL_DIMENSION
    faces_a_template = _USUAL_FACES_A_TEMPLATE
    if (
        grouped := [each for each in snapshot.release.shards if each.templates and not each.ungrouped]
        if snapshot
        else []
    ):
        faces_a_template = sum(each.faces for each in grouped) / sum(each.templates for each in grouped)
    node = psutil.virtual_memory().total, os.cpu_count() or 1
    return plan_for(faces, dimension, *node, settings.shard_size, faces_a_template)
