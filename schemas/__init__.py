"""Records, settings, table schemas and errors. No I/O."""

from schemas.privacy import opt_out

# Every other package imports this one first, so this runs before any library that reads these variables.
opt_out()
