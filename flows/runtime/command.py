"""`python -m flows.NAME` is another way to type `facedex NAME`."""

import runpy
import sys


def run_as_command(name: str) -> None:
    """Start the command afresh. It imports the flow, so the flow cannot import it in turn."""
    sys.argv.insert(1, name)
    runpy.run_module("flows.cli", run_name="__main__")
