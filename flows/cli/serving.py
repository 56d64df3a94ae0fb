"""The commands that run until they are stopped."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flows.cli.options import DeviceFlag, Gallery, Json, LabelsFlag, Model, QualityFlag, SourceArgument
from flows.cli.output import show

if TYPE_CHECKING:
    from index.sources.source import Source
    from schemas.settings import Settings

Host = Annotated[str | None, Option(help="Default: 127.0.0.1. Any other than loopback needs keys.")]
Port = Annotated[int | None, Option(help="The query worker's. Default: 8000.")]


def serve(
    host: Host = None,
    port: Port = None,
    gallery: Gallery = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Run the query worker: the HTTP API and the console."""
    from schemas.settings import Settings
    from schemas.summaries import Addresses
    from workers.query import server

    settings = Settings.load(host=host, port=port, gallery=gallery, model=model, device=device)
    with _until_stopped():
        server.serve(settings, lambda url: show(Addresses(query_worker=url), json))


def up(
    source: SourceArgument,
    host: Host = None,
    port: Port = None,
    gallery: Gallery = None,
    model: Model = None,
    labels: LabelsFlag = None,
    quality: QualityFlag = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Keep a source searchable: run Prefect, Ray, the deployments, the intake and the query worker here."""
    from flows.up import run_all

    with _until_stopped():
        photos, settings = _prepared(
            source, gallery, model, quality, host=host, port=port, labels=labels, device=device
        )
        run_all(photos.objects.uri, settings, lambda addresses: show(addresses, json))


def intake(
    source: SourceArgument,
    gallery: Gallery = None,
    model: Model = None,
    labels: LabelsFlag = None,
    quality: QualityFlag = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Ingest changes as they happen: from a folder, from FACEDEX_SQS_URL, and from the query worker's webhook."""
    from flows.intake.process import Intake
    from schemas.summaries import Addresses

    with _until_stopped():
        photos, settings = _prepared(source, gallery, model, quality, labels=labels, device=device)
        Intake(photos, settings).run(lambda: show(Addresses(watching=photos.objects.uri), json))


def deployments(source: SourceArgument, gallery: Gallery = None, labels: LabelsFlag = None, json: Json = False) -> None:
    """Register the scheduled and event deployments with the server at PREFECT_API_URL, and run them."""
    from flows.deployments import serve_deployments

    with _until_stopped():
        photos, settings = _prepared(source, gallery, None, None, labels=labels)
        # Prefect imports each flow with the working folder first on the path, where a `schemas.py` would hide ours.
        with tempfile.TemporaryDirectory(prefix="facedex-") as empty, chdir(empty):
            serve_deployments(photos.objects.uri, settings.gallery, settings)


def _prepared(
    source: str, gallery: str | None, model: str | None, quality: str | None, **flags: object
) -> tuple["Source", "Settings"]:
    """Make or check the gallery, and put the flags in the environment, where flow runs and children find them."""
    from flows.ingest import prepare
    from index.tables.job import Job
    from schemas.settings import Settings
    from workers.models.gallery_pack import adopt_settings

    settings = Settings.load(gallery=gallery, model=model, quality=quality, **flags)
    photos, _, objects = prepare(source, settings, may_be_empty=True)
    with Job(objects) as job:
        adopt_settings(job, settings)
    passed = {**flags, "gallery": objects.uri, "cache": settings.cache.absolute(), "warm_actors": True}
    if settings.labels not in (None, "folders"):
        passed["labels"] = os.path.abspath(os.path.expanduser(settings.labels))
    os.environ.update({f"FACEDEX_{name.upper()}": str(value) for name, value in passed.items() if value is not None})
    for name in ("FACEDEX_MODEL", "FACEDEX_QUALITY"):  # the gallery has them now, and `migrate` may change them
        os.environ.pop(name, None)
    return photos, Settings.load()


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Each of these signals tidies up as Ctrl-C does."""
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # but under nohup
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
