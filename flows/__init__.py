"""Prefect flows and the `facedex` command. The only Prefect importer."""

import schemas  # noqa: F401  (turns off the dependencies' telemetry before any of them loads)
