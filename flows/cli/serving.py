"""The commands that run until they are stopped."""

import os
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

from typer import Option

from flows.cli.options import DeviceFlag, GalleryFlag, Json, LabelsFlag, Model, QualityFlag, SourceArgument
from flows.cli.output import show
from schemas.options import LABEL_WORDS

if TYPE_CHECKING:
    from index.sources.source import Source
    from schemas.settings import Settings

Host = Annotated[str | None, Option(help="Default: 127.0.0.1. Any other than loopback needs keys.")]
Port = Annotated[int | None, Option(help="The query worker's. Default: 8000.")]


def serve(
    host: Host = None,
    port: Port = None,
    gallery: GalleryFlag = None,
    model: Model = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Run the query worker: the HTTP API and the console."""
    # Arrow's own allocator keeps what each thread has freed. The system's gives it back when the worker trims it.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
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
    gallery: GalleryFlag = None,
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
        run_all(
            photos.objects.uri,
            settings,
            _for_children(settings.model_copy(update={"source": photos.objects.uri})),
            lambda addresses: show(addresses, json),
        )


def intake(
    source: SourceArgument,
    gallery: GalleryFlag = None,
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


def deployments(
    source: SourceArgument, gallery: GalleryFlag = None, labels: LabelsFlag = None, json: Json = False
) -> None:
    """Register the scheduled and event deployments with the server at PREFECT_API_URL, and run them."""
    from flows.deployments import serve_deployments

    with _until_stopped():
        photos, settings = _prepared(source, gallery, None, None, labels=labels)
        environment = _for_children(settings)  # Prefect starts each run as a process with this one's environment
        os.environ.clear()
        os.environ.update(environment)
        # Prefect imports each flow with the working folder first on the path, where a `schemas.py` would hide ours.
        with tempfile.TemporaryDirectory(prefix="facedex-") as empty, chdir(empty):
            serve_deployments(photos.objects.uri, settings.gallery, settings)


def _prepared(
    source: str, gallery: str | None, model: str | None, quality: str | None, **flags: object
) -> tuple[Source, Settings]:
    """Make or check the gallery, and give the settings that a process which runs for long goes on with."""
    from flows.ingest import prepare
    from index.tables.job import Job
    from schemas.settings import Settings
    from workers.models.gallery_pack import adopt_settings

    settings = Settings.load(gallery=gallery, model=model, quality=quality, **flags)
    photos, _, objects = prepare(source, settings, may_be_empty=True)
    with Job(objects) as job:
        adopt_settings(job, settings)
    labels = settings.labels
    if labels and labels not in LABEL_WORDS:
        labels = os.path.abspath(os.path.expanduser(labels))
    lasting = {"gallery": objects.uri, "cache": settings.cache.absolute(), "labels": labels, "warm_actors": True}
    # The gallery has the model and the quality level now, and `migrate` may change the model.
    return photos, settings.model_copy(update={**lasting, "model": None, "quality": None})


def _for_children(settings: Settings) -> dict[str, str]:
    """This process's environment, with the flags that it was given as variables."""
    environment = dict(os.environ)
    for name in ("source", "gallery", "cache", "labels", "warm_actors", "model", "quality", "device", "host", "port"):
        environment.pop(f"FACEDEX_{name.upper()}", None)
        if (value := getattr(settings, name)) is not None:
            environment[f"FACEDEX_{name.upper()}"] = str(value)
    return environment


@contextmanager
def _until_stopped() -> Iterator[None]:
    """Each of these signals tidies up as Ctrl-C does."""
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # but under nohup
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
