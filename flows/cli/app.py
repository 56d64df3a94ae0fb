"""The command's entry point. Commands import what they need when they run, so that --help is quick."""

import atexit
import gc
import logging
import os
import sys
from functools import partial
from typing import Annotated

import typer

from flows.cli import curating, evaluating, learning, reading, serving, writing
from flows.cli.help import Command, Group
from flows.cli.options import TAKES_MORE_PROBES
from schemas.errors import FacedexError, UnconfirmedError, UsageError

app = typer.Typer(
    help="Index your own photos for 1:N face search.",
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_adding, _finding, _curating, _running, _learning = (
    partial(app.command, cls=Command, rich_help_panel=purpose)
    for purpose in ("Add photos", "Find faces and people", "Look after a gallery", "Keep it running", "Models")
)
_adding()(writing.demo)
_adding()(writing.ingest)
_adding("import")(writing.import_vectors)
_finding()(reading.search)
_finding()(reading.people)
_finding(context_settings=TAKES_MORE_PROBES)(reading.photos)
_finding()(reading.compare)
_finding()(reading.export)
_curating()(reading.status)
_curating()(curating.label)
_curating(context_settings=TAKES_MORE_PROBES)(curating.erase)
_curating()(curating.cleanup)
_curating()(writing.group)
_curating()(writing.reindex)
_curating()(curating.check)
_running()(serving.serve)
_running()(serving.up)
_running()(serving.intake)
_running()(serving.deployments)
_learning()(learning.train)
_learning()(learning.migrate)
app.add_typer(evaluating.app, name="evaluate", rich_help_panel="Models")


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
    # Importing the libraries makes many lasting objects. Collecting among them, then and at exit, slows a short run.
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
