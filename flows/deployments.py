"""The flows as Prefect deploys them: with retries, schedules and a trigger."""

import hashlib
from contextlib import suppress
from typing import Any

from prefect import flow, serve
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.events import DeploymentEventTrigger
from prefect.exceptions import ObjectNotFound
from prefect.schedules import Cron, Interval, Schedule
from prefect.types.entrypoint import EntrypointType

import flows.cleanup
import flows.events
import flows.ingest
import flows.reindex
from flows.runtime.steps import require_server
from index.log.commits import Log
from index.objects.opening import open_gallery
from schemas.errors import UsageError
from schemas.settings import Settings, duration
from schemas.summaries import CleanupSummary, IngestSummary, ReindexSummary

EVENT = "facedex.photos.changed"
_RETRIES: dict[str, Any] = {"retries": 2, "retry_delay_seconds": 30}
_POLL_SECONDS = 2


@flow(name="ingest", **_RETRIES)
def ingest(source: str, gallery: str | None = None) -> IngestSummary:
    """The full listing, which catches what events have missed."""
    return flows.ingest.ingest(source, Settings.load(gallery=gallery), may_be_empty=True)


@flow(name="ingest-events", **_RETRIES)
def ingest_events(source: str, gallery: str | None = None, photos: list[str] | None = None) -> IngestSummary:
    """Ingest the photos that an event names, and the inbox."""
    settings = Settings.load(gallery=gallery)
    if Log(open_gallery(settings)).latest() is None:  # an event may come before the first scheduled ingest
        flows.ingest.prepare(source, settings, may_be_empty=True)
    return flows.events.ingest_events(source, settings, photos)


@flow(name="reindex", **_RETRIES)
def reindex(gallery: str | None = None, full: bool = False) -> ReindexSummary:
    """Index the faces that are new since the last release."""
    return flows.reindex.reindex(Settings.load(gallery=gallery), full)


@flow(name="cleanup", **_RETRIES)
def cleanup(gallery: str | None = None) -> CleanupSummary:
    """Fold duplicates, review labels, purge what is dead and delete unused files."""
    return flows.cleanup.require_retention_done(flows.cleanup.cleanup(Settings.load(gallery=gallery)))


def serve_deployments(source: str, gallery: str, settings: Settings) -> None:
    """Register the deployments under the gallery's name, and run them until interrupted."""

    def deployed(deployable: Any, busy: ConcurrencyLimitStrategy, **options: Any) -> Any:
        limit = ConcurrencyLimitConfig(limit=1, collision_strategy=busy)
        return deployable.to_deployment(
            name, concurrency_limit=limit, entrypoint_type=EntrypointType.MODULE_PATH, **options
        )

    timed = schedules(settings)
    require_server()
    name = deployment_name(gallery)
    here, skip = {"gallery": gallery}, ConcurrencyLimitStrategy.CANCEL_NEW
    trigger = DeploymentEventTrigger(
        expect={EVENT}, match={"prefect.resource.id": source}, parameters={"photos": "{{ event.payload.photos }}"}
    )
    serve(
        deployed(
            ingest_events, ConcurrencyLimitStrategy.ENQUEUE, parameters={**here, "source": source}, triggers=[trigger]
        ),
        deployed(ingest, skip, parameters={**here, "source": source}, schedule=timed["ingest"]),
        deployed(reindex, skip, parameters=here, schedule=timed["reindex"]),
        deployed(cleanup, skip, parameters=here, schedule=timed["cleanup"]),
        print_starting_message=False,
        query_seconds=_POLL_SECONDS,
    )


def deployment_name(gallery: str) -> str:
    """The last part of the gallery's path, with a digest of the whole where another gallery has that name."""
    name = "".join(char if char.isalnum() else "-" for char in gallery.rpartition("/")[2])
    with get_client(sync_client=True) as client, suppress(ObjectNotFound):
        if client.read_deployment_by_name(f"{cleanup.name}/{name}").parameters.get("gallery") != gallery:
            return f"{name}-{hashlib.sha256(gallery.encode()).hexdigest()[:8]}"
    return name


def schedules(settings: Settings) -> dict[str, Schedule | None]:
    return {
        name: _schedule(name, getattr(settings, f"{name}_schedule").strip())
        for name in ("ingest", "reindex", "cleanup")
    }


def _schedule(name: str, text: str) -> Schedule | None:
    try:
        if text.lower() == "off":
            return None
        if len(text.split()) > 2 or text.startswith("@"):
            return Cron(text)
        if interval := duration(text):
            return Interval(interval)
    except ValueError:
        pass
    raise UsageError(f"FACEDEX_{name.upper()}_SCHEDULE is {text!r}. Give a cron line, a duration such as 30m, or off.")
