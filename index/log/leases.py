"""Leases: how a running job or reader tells cleanup which files it still needs."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from index.objects.interface import Objects
from schemas.errors import FacedexError, MissingObjectError
from schemas.log import Lease

LEASE_SECONDS = 600
PREFIX = "leases/"


class HeldLease:
    """A lease that a thread renews from `take` until `release`.

    `version` returns the number of the oldest snapshot that the holder reads.
    """

    def __init__(self, objects: Objects, holder: str, version: Callable[[], int], reader: bool = False) -> None:
        self._objects = objects
        self._key = lease_key(holder)
        self._version = version
        self._reader = reader
        self._released = threading.Event()
        self._renewal = threading.Thread(target=self._keep, daemon=True)

    def take(self) -> None:
        self.renew()
        self._renewal.start()

    def renew(self) -> None:
        expires = time.time() + LEASE_SECONDS
        process = f"{_machine()} {os.getpid()}"
        lease = Lease(version=self._version(), expires=expires, process=process, reader=self._reader)
        self._objects.put(self._key, lease.model_dump_json().encode())

    def release(self) -> None:
        self._released.set()
        self._renewal.join()
        with suppress(FacedexError):  # a lease that is left behind expires
            self._objects.delete(self._key)

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 10):
            with suppress(FacedexError):  # nine more tries fit before it expires
                self.renew()


def lease_key(holder: str) -> str:
    return f"{PREFIX}{holder}.json"


def read_leases(objects: Objects) -> dict[str, Lease]:
    """All stored leases, expired or not, by the id of their holder."""
    leases = {}
    for entry in objects.entries(PREFIX):
        if entry.key.endswith(".json"):
            holder = entry.key.removeprefix(PREFIX).removesuffix(".json")
            with suppress(MissingObjectError):  # its job has just ended
                leases[holder] = Lease.model_validate_json(objects.get(entry.key))
    return leases


def is_abandoned(lease: Lease) -> bool:
    """Whether the lease has expired or its holder has died.

    A false positive costs a job its run but cannot harm the gallery: the job is revoked before its files are deleted.
    """
    return lease.expires < time.time() or has_died(lease)


def has_died(lease: Lease) -> bool:
    """Whether the holder's process was on this machine, and is gone."""
    import psutil

    machine, _, process = lease.process.rpartition(" ")
    return machine == _machine() and not psutil.pid_exists(int(process))


def _machine() -> str:
    """A name shared by the processes that see each other's ids: the host name and the PID namespace.

    The host name is not enough, since containers can share it.
    """
    namespace = "/proc/self/ns/pid"
    namespace_id = os.stat(namespace).st_ino if os.path.exists(namespace) else 0
    return f"{socket.gethostname()} {namespace_id}"
