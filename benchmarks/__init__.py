"""Speed, memory and accuracy measurements; docs/benchmarks.md has the commands and the figures."""

import schemas  # noqa: F401  (turns off the telemetry of the peers too)
