"""Long-lived Ray actors over a plain class, lent to one caller at a time."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import GetTimeoutError, OutOfMemoryError, RayActorError

from schemas.errors import ActorLostError, ClusterError, GpuError
from workers.cluster.runtime import end_this_actor, result_of

_START_SECONDS = 900  # to be placed on a node, download a pack and load it
_START_ATTEMPTS = 3
_STOP_SECONDS = 10
IDLE_SECONDS = 3600  # after which a shared actor ends itself

Place = dict[str, Any]  # Ray's options for one actor

logger = logging.getLogger(__name__)


class NoRoomError(ClusterError):
    """Ray did not place the actor, or it died each time that it started."""


class _Shared(NamedTuple):
    """An argument that lies in Ray's object store."""

    reference: Any


class _Host:
    """Builds its worker in a call of its own, so that errors in loading reach the caller as themselves."""

    def __init__(self, shared: bool) -> None:
        self._worker: Any = None
        self._fetched: tuple[str, Any] = "", None  # the last shared argument, with its reference's id
        self._used = time.monotonic()
        if shared:
            threading.Thread(target=self._end_when_idle, daemon=True).start()

    def start(self, make: Callable[[], Any]) -> None:
        self._used = time.monotonic()
        self._worker = self._worker or make()

    def call(self, method: str, *arguments: Any) -> Any:
        self._used = time.monotonic()
        values = (self._value_of(each) if isinstance(each, _Shared) else each for each in arguments)
        return getattr(self._worker, method)(*values)

    def _value_of(self, shared: _Shared) -> Any:
        if self._fetched[0] != shared.reference.hex():
            self._fetched = shared.reference.hex(), ray.get(shared.reference)
        return self._fetched[1]

    def _end_when_idle(self) -> None:
        while (left := self._used + IDLE_SECONDS - time.monotonic()) > 0:
            time.sleep(left)
        end_this_actor()


_RemoteHost: Any = ray.remote(_Host)


class Actor:
    """One actor, which is replaced by a new one when it is lost.

    If `place` has a `name`, the actor is shared: it outlives this process, and any process can get it by that name.
    """

    def __init__(self, make: Callable[[], Any], place: Place) -> None:
        self._make, self._shared = make, "name" in place
        sharing = {"namespace": "facedex", "lifetime": "detached", "get_if_exists": True} if self._shared else {}
        self._class = _RemoteHost.options(**place, **sharing)
        self._stopped = False
        self._start()

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        self.wait_until_started()
        try:
            return result_of(self._handle.call.remote(method, *arguments), timeout)
        except (RayActorError, OutOfMemoryError, GetTimeoutError) as error:
            self._replace()
            fate = f"took over {timeout:.0f} s" if isinstance(error, GetTimeoutError) else "died"
            raise ActorLostError(f"its worker {fate}") from None

    def stop(self) -> None:
        self._stopped = True
        if not self._shared:
            ray.kill(self._handle)

    def _start(self) -> None:
        self._handle = self._class.remote(self._shared)
        self._starting = self._handle.start.remote(self._make)

    def _replace(self) -> None:
        if self._stopped:
            raise ClusterError("The actor was stopped.")
        ray.kill(self._handle)
        self._start()

    def wait_until_started(self) -> None:
        for _ in range(_START_ATTEMPTS):
            try:
                result_of(self._starting, _START_SECONDS)
                return
            except GetTimeoutError:
                raise NoRoomError(
                    f"Ray found no room for an actor in {_START_SECONDS} s. Check `ray status`."
                ) from None
            except RayActorError, OutOfMemoryError:
                self._replace()
        raise NoRoomError("An actor died each time that it started. Check the memory and the logs of Ray's nodes.")


class ActorPool:
    """A context manager. `call` blocks until an actor is free, and may be used from many threads.

    Only started actors are lent. Otherwise two jobs that each got half of a cluster would wait for each other.
    An actor that finds no room, on a node or on its GPU, is left out. That is an error only when no actor is left.
    """

    def __init__(self, make: Callable[[], Any], places: Sequence[Place]) -> None:
        self.places: list[Place] = []
        self._make = make
        self._actors: list[Actor] = []
        self._free: queue.SimpleQueue[Actor | Exception] = queue.SimpleQueue()
        self._left_out: list[Actor] = []
        self._waits: list[threading.Thread] = []
        self.add(places)

    @property
    def size(self) -> int:
        return len(self.places)

    def add(self, places: Sequence[Place]) -> None:
        self.places += places
        for place in places:
            self._actors.append(Actor(self._make, place))
            self._admit(self._actors[-1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors:
            actor.stop()
        for wait in self._waits:
            wait.join(_STOP_SECONDS)
        self._free.put(ClusterError("The actors were stopped."))

    def wait_until_started(self) -> None:
        self._free.put(self._take())

    def share(self, value: object) -> object:
        """A small stand-in for an argument of many calls. The value is pickled once, and each actor fetches it once."""
        return _Shared(ray.put(value))

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        actor, lost = self._take(), False
        try:
            return actor.call(method, *arguments, timeout=timeout)
        except ActorLostError:
            lost = True
            raise
        finally:
            if lost:
                self._admit(actor)
            else:
                self._free.put(actor)

    def _take(self) -> Actor:
        taken = self._free.get()
        if isinstance(taken, Exception):
            self._free.put(taken)
            raise taken
        return taken

    def _admit(self, actor: Actor) -> None:
        """Wait in the background for the actor to start, and then make it available."""

        def wait() -> None:
            try:
                actor.wait_until_started()
                self._free.put(actor)
            except (NoRoomError, GpuError) as error:
                self._left_out.append(actor)
                if len(self._left_out) == self.size:
                    self._free.put(error)
                else:
                    logger.warning("Going on with one actor less. %s", error)
                actor.stop()
            except Exception as error:
                self._free.put(error)

        thread = threading.Thread(target=wait, daemon=True)
        self._waits.append(thread)
        thread.start()
