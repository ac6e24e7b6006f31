"""Listens, and runs the application under uvicorn."""

import socket
from collections.abc import Sequence
from ipaddress import ip_network

from keyfold.serving.access import MAKE_A_TOKEN, is_loopback
from keyfold.support.errors import SettingError, needs_extra, require

with needs_extra("serve"):
    import uvicorn
    from fastapi import FastAPI

_SHUTDOWN_SECONDS = 60  # How long a shutdown waits for the requests in flight.


def listen(host: str, port: int, *, has_token: bool) -> socket.socket:
    """Return a socket that listens at `host` and `port`, any free one for 0. Only loopback works without a token."""
    require(has_token or is_loopback(host), f"'{host}' is not a loopback address, so it needs a token: {MAKE_A_TOKEN}")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise SettingError(f"cannot listen at {host}:{port}: {reason}") from None
    # Connections inherit this. Without it, each reply's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    """Return the address at which `listener` answers."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def server_for(app: FastAPI, proxies: Sequence[str] = ()) -> uvicorn.Server:
    """Return a server to `run([listener])`. SIGTERM or Ctrl-C stops it once the requests in flight are answered.

    Only the addresses or networks in `proxies` may name the client, with `X-Forwarded-For`.
    """
    try:
        trusted = [str(ip_network(proxy)) for proxy in proxies]
    except ValueError as error:
        raise SettingError(f"a proxy must be an IP address or network: {error}") from None
    config = uvicorn.Config(
        app,
        # The other parser, httptools, buffers a header of any length.
        http="h11",
        ws="none",
        # By default any local client could claim another address, and so escape its rate limit.
        proxy_headers=bool(trusted),
        forwarded_allow_ips=trusted,
        log_level="error",
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)
