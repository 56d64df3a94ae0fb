"""The query worker's Prometheus metrics."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from index.sources import inbox
from schemas.errors import FacedexError
from workers.query.live import LiveGallery

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)


class Metrics:
    def __init__(self, gallery: LiveGallery) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Histogram(
            "facedex_request_seconds", "Time to answer", ["route", "status"], buckets=_BUCKETS, registry=registry
        )
        self._stages = Histogram(
            "facedex_stage_seconds", "Time of one batch in a stage", ["stage"], buckets=_BUCKETS, registry=registry
        )
        self._probes = Counter("facedex_probes", "Faces searched for or verified", ["outcome"], registry=registry)
        self.enrolments = Counter("facedex_enrolments", "Photos sent for enrolment", ["outcome"], registry=registry)
        self._objects = gallery.objects
        self._backlog = Gauge("facedex_intake_backlog", "Notifications that wait for the intake", registry=registry)
        self._waited = Gauge("facedex_intake_age_seconds", "Since the oldest of those came", registry=registry)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "snapshot_age_seconds": ("Since the log was last read", lambda: gallery.age),
            "snapshot_version": ("The last commit seen", lambda: gallery.head.version),
            "faces": ("Faces that are searched", lambda: gallery.head.faces),
            "tail_faces": ("Faces that are searched exactly", lambda: len(gallery.serving.searcher.tail)),
            "shards_loaded": ("Shards in use", lambda: len(gallery.serving.searcher.release.shards)),
            "failed_photos": ("Photos that could not be read", lambda: sum(gallery.head.counted("failed").values())),
        }
        for name, (meaning, read) in gauges.items():
            self.gauge(name, meaning, read)
        self.count_probes(0, 0)

    def gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"facedex_{name}", meaning, registry=self._registry).set_function(read)

    def count_probes(self, probes: int, matched: int) -> None:
        self._probes.labels("match").inc(matched)
        self._probes.labels("no_match").inc(probes - matched)

    def stage(self, name: str) -> AbstractContextManager[object]:
        return self._stages.labels(name).time()

    def text(self) -> bytes:
        waiting, waited = math.nan, math.nan
        with suppress(FacedexError):  # the other figures matter most when the store is down
            waiting, waited = inbox.backlog(self._objects)
        self._backlog.set(waiting)
        self._waited.set(waited)
        return generate_latest(self._registry)
