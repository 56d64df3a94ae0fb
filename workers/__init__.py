"""The processes that do the work: vision, the Ray cluster that runs it, the query worker, and learning."""

import schemas  # noqa: F401  (turns off the dependencies' telemetry before any of them loads)
