"""The query worker's Prometheus metrics."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest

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
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "snapshot_age_seconds": ("Since the log was last read", lambda: gallery.age),
            "snapshot_version": ("The last commit seen", lambda: gallery.head.version),
            "faces": ("Faces that are searched", lambda: gallery.head.faces),
            "tail_faces": ("Faces that are searched exactly", lambda: len(gallery.serving.searcher.tail)),
            "shards_loaded": ("Shards in use", lambda: len(gallery.serving.searcher.release.shards)),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"facedex_{name}", meaning, registry=registry).set_function(read)

    def stage(self, name: str) -> AbstractContextManager[object]:
        return self._stages.labels(name).time()

    def text(self) -> bytes:
        return generate_latest(self._registry)
