"""How `index` shares out work without knowing who runs it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol


class MapFunction(Protocol):
    """Like `map`. The function and the tasks may be pickled, and a task may run twice.

    A task that has a `slot`, or is a tuple whose first item has one, runs on the node that caches that slot's shards.
    One that has a `working_memory` waits until a node has so many bytes to spare.
    """

    def __call__[Task, Result](
        self, function: Callable[[Task], Result], tasks: Sequence[Task], /
    ) -> Iterable[Result]: ...


def in_parts[Task](items: Iterable[Task], size: int) -> Iterator[list[Task]]:
    """Split the items, lazily, into lists of `size`. The last list may be shorter."""
    remaining = iter(items)
    while part := list(itertools.islice(remaining, size)):
        yield part


def in_parts_of[Task](items: Iterable[Task], weights: Iterable[int], most: int) -> Iterator[list[Task]]:
    """Split the items into lists whose total weight is at most `most`. A heavier item gets a list to itself."""
    part: list[Task] = []
    total = 0
    for item, weight in zip(items, weights, strict=True):
        if part and total + weight > most:
            yield part
            part, total = [], 0
        part.append(item)
        total += weight
    if part:
        yield part


def name_of(function: Callable[..., object]) -> str:
    """What progress and flow runs call a mapped function."""
    return str(getattr(getattr(function, "func", function), "__name__", "work")).lstrip("_")
