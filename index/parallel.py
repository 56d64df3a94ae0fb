"""How `index` shares out work without knowing who runs it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


class MapFunction(Protocol):
    """Like `map`. The function and the tasks may be pickled, and a task may run twice."""

    def __call__(self, function: Callable[[Task], Result], tasks: Sequence[Task], /) -> Iterable[Result]: ...


def in_parts(items: Iterable[Task], size: int) -> Iterator[list[Task]]:
    remaining = iter(items)
    while part := list(itertools.islice(remaining, size)):
        yield part
