"""The query worker's address."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager

from schemas.errors import FacedexError


def listening(host: str, port: int, setting: str = "--port") -> socket.socket:
    """Bound, so a taken port shows at once, and refusing connections until the models are warm."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    with port_errors(listener, host, port, setting):
        listener.bind((host, port))
    return listener


@contextmanager
def port_errors(listener: socket.socket, host: str, port: int, setting: str = "--port") -> Iterator[None]:
    """Two workers that start together can both bind one port, so `listen` can fail as `bind` does."""
    try:
        yield
    except OSError as error:
        listener.close()
        raise FacedexError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with {setting}."
        ) from None


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
