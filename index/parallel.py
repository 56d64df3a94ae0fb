"""How `index` shares out work without knowing who runs it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")


class MapFunction(Protocol):
    """Like `map`. The function and the tasks may be pickled, and a task may run twice."""

    def __call__(self, function: Callable[[Task], Result], tasks: Sequence[Task], /) -> Iterable[Result]: ...
