"""The processes that do the work: vision, and the Ray cluster that runs it."""

import schemas  # noqa: F401  (turns off the dependencies' telemetry before any of them loads)
