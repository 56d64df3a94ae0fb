"""The command's entry point. Commands import what they need when they run, so that --help is quick."""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated

import typer

from flows.cli import curating, evaluating, learning, reading, serving, writing
from flows.cli.options import TAKES_MORE_PROBES
from schemas.errors import FacedexError, UnconfirmedError, UsageError

app = typer.Typer(
    help="Index your own photos for 1:N face search.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(writing.demo)
app.command()(writing.ingest)
app.command("import")(writing.import_vectors)
app.command()(writing.reindex)
app.command()(writing.group)
app.command()(reading.search)
app.command()(reading.people)
app.command(context_settings=TAKES_MORE_PROBES)(reading.photos)
app.command()(reading.compare)
app.command()(reading.status)
app.command()(reading.export)
app.command()(curating.label)
app.command(context_settings=TAKES_MORE_PROBES)(curating.erase)
app.command()(curating.cleanup)
app.command()(curating.check)
app.command()(serving.serve)
app.command()(serving.up)
app.command()(serving.intake)
app.command()(serving.deployments)
app.command()(learning.train)
app.command()(learning.migrate)
app.add_typer(evaluating.app, name="evaluate")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"facedex {version('facedex')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _skip_last_collection() -> None:
    if "triton" in sys.modules:  # torch may load it, and it prints a report of leaks unless its objects are collected
        gc.unfreeze()
    else:
        gc.freeze()


def main() -> None:
    # Importing Prefect makes very many lasting objects. Collecting among them, then and at exit, slows a short run.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")  # its calls here are too small to share out
    handler = logging.StreamHandler(sys.stderr)
    for package in ("flows", "workers", "index"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
    try:
        app(prog_name="facedex")
    except FacedexError as error:
        advice = "\nAdd --yes to go ahead." if isinstance(error, UnconfirmedError) else ""
        print(f"facedex: {error}{advice}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
