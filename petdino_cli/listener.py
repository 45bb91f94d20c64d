"""What the commands that serve HTTP share: the listening socket, and the checks that exclude other sites' pages."""

import socket
from collections.abc import Mapping

from petdino_core.errors import PetDinoError

LOOPBACK_ADDRESS = "127.0.0.1"


def create_listener(port: int | None, default_port: int = 0, host: str = LOOPBACK_ADDRESS) -> socket.socket:
    """If `port` is None, use `default_port`, or a free port if that is in use."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, default_port if port is None else port), family=family)
    except OSError as error:
        if port is None:
            return create_listener(0, host=host)
        if host != LOOPBACK_ADDRESS:
            raise PetDinoError(f"Cannot listen on --host {host} --port {port}: {error.strerror}.") from error
        raise PetDinoError(f"--port {port} is in use or needs privileges; choose another --port.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Avoids a 40 ms delay per response.
    return listener


def has_loopback_host(headers: Mapping[str, str]) -> bool:
    """Guard against DNS rebinding, in which another site's name resolves to this machine."""
    return headers.get("Host", "").partition(":")[0] in (LOOPBACK_ADDRESS, "localhost")


def is_cross_origin(headers: Mapping[str, str], is_linkable: bool) -> bool:
    """Whether a browser sent the request for another origin's page. Such a page may link to one that `is_linkable`."""
    origin = headers.get("Origin")
    if origin is not None and origin.partition("://")[2] != headers.get("Host"):
        return True
    return not is_linkable and headers.get("Sec-Fetch-Site", "none") not in ("same-origin", "none")
