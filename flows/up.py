"""Running everything on one machine: a Prefect server, Ray, the deployments, the intake and the query worker."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
from prefect.settings import get_current_settings

from flows.deployments import schedules
from flows.runtime.janitor import Janitor, stop
from schemas.errors import FacedexError
from schemas.settings import Settings
from schemas.summaries import Addresses
from workers.cluster import runtime
from workers.query.access import Access
from workers.query.sockets import listening, url_of

_START_SECONDS = 900  # a large index may have to be downloaded
_STOP_SECONDS = 25
_RESTART_SECONDS = 2

logger = logging.getLogger(__name__)


class _Child:
    """In a session of its own, so that Ctrl-C reaches only this process, which stops the children in order."""

    def __init__(
        self, name: str, arguments: list[str], environment: dict[str, str], janitor: Janitor, announces: bool = False
    ) -> None:
        self.name, self._command, self._environment = name, [sys.executable, "-P", "-m", *arguments], environment
        self._janitor, self._output = janitor, subprocess.PIPE if announces else subprocess.DEVNULL
        self.start()

    def start(self) -> None:
        self.process = subprocess.Popen(
            self._command, env=self._environment, stdin=subprocess.DEVNULL, stdout=self._output, start_new_session=True
        )
        self._janitor.note_descendants()

    def await_announcement(self) -> None:
        if not (self.process.stdout and self.process.stdout.readline()):
            raise FacedexError(f"The {self.name} did not start. Its message is above.")

    def await_answer(self, url: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if httpx.get(url, trust_env=False, verify=False).is_success:  # plain HTTP; loading certificates is slow
                    return
            time.sleep(0.25)
        raise FacedexError(f"The {self.name} did not start. Its message is above.")


def run_all(
    source: str, settings: Settings, environment: dict[str, str], announce: Callable[[Addresses], None]
) -> None:
    """Until interrupted. A child that ends is started again. Children take their settings from `environment`."""
    # Bad keys, a bad schedule and a taken port each fail here, before anything is started.
    Access(settings)
    schedules(settings)
    listening(settings.host, settings.port).close()
    for variable, port in ("FACEDEX_PREFECT_PORT", settings.prefect_port), ("FACEDEX_RAY_PORT", settings.ray_port):
        if port:
            listening("127.0.0.1", port, variable).close()
    children: list[_Child] = []
    with ExitStack() as stack:
        environment = {"PREFECT_LOGGING_LEVEL": "WARNING", **environment}
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="facedex-up-"))
        janitor = stack.enter_context(Janitor(home))
        environment["TMPDIR"] = home  # so that what a killed child leaves goes too
        login = server = None
        if not (api := get_current_settings().api.url):
            # With no password, any web page could start a flow run on this machine.
            port, login = settings.prefect_port or _free_port(), f"facedex:{secrets.token_urlsafe(16)}"
            api = f"http://127.0.0.1:{port}/api"
            environment |= {"PREFECT_HOME": home, "PREFECT_API_URL": api, "PREFECT_API_AUTH_STRING": login}
            environment |= {"PREFECT_SERVER_API_AUTH_STRING": login, "PREFECT_SERVER_UI_STATIC_DIRECTORY": f"{home}/ui"}
            server = _Child(
                "Prefect server",
                ["prefect", "server", "start", "--host", "127.0.0.1", "--port", str(port)],
                environment,
                janitor,
            )
            stack.enter_context(_stopped([server]))
        stack.enter_context(runtime.connected(settings.ray_port))
        stack.enter_context(_stopped(children))
        environment |= {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        environment |= {"RAY_ADDRESS": runtime.address()}

        children.append(worker := _Child("query worker", ["flows.cli", "serve"], environment, janitor))
        if server:
            server.await_answer(f"{api}/health")
        children.append(intake := _Child("intake", ["flows.cli", "intake", source], environment, janitor, True))
        children.append(_Child("deployments", ["flows.cli", "deployments", source], environment, janitor))
        reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
        worker.await_answer(f"{url_of(reachable, settings.port)}/readyz")
        intake.await_announcement()  # its actors are warm
        console = url_of(settings.host, settings.port)
        announce(
            Addresses(
                query_worker=console, prefect=api.removesuffix("/api"), prefect_login=login, ray=runtime.address()
            )
        )
        while True:
            time.sleep(_RESTART_SECONDS)
            janitor.note_descendants()
            for child in (*children, *filter(None, [server])):
                if (status := child.process.poll()) is not None:
                    logger.warning("The %s ended with status %s, and is started again.", child.name, status)
                    child.start()


@contextmanager
def _stopped(children: list[_Child]) -> Iterator[None]:
    """At the end, stop these children and whatever they have started."""
    try:
        yield
    finally:
        stop([psutil.Process(child.process.pid) for child in children if child.process.poll() is None], _STOP_SECONDS)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
