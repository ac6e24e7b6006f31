"""Who may ask, and who counts as one client."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from keyfold.models.protocol import TOKEN_VARIABLE
from keyfold.serving.limits import Refusal

MAKE_A_TOKEN = f"export {TOKEN_VARIABLE}=$(openssl rand -hex 32)"


def is_loopback(host: str) -> bool:
    """Tell whether a host's name or address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def client_of(address: str) -> str:
    """Return the client that an address counts as. An IPv6 subscriber owns a whole /64, so that is one client."""
    if ":" not in address:
        return address
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))


def admit(token: str | None, authorization: str, host: str) -> None:
    """Refuse a request unless its `Authorization` header has the token or, with no token, its `Host` is loopback."""
    if token:
        scheme, _, given = authorization.partition(" ")
        if not (hmac.compare_digest(given.strip().encode(), token.encode()) and scheme.lower() == "bearer"):
            raise Refusal(401, "this needs the header 'Authorization: Bearer TOKEN'", {"WWW-Authenticate": "Bearer"})
        return
    # DNS rebinding: a web page can point its own name at 127.0.0.1 and read the answers in a visitor's browser.
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name):
        raise Refusal(403, "a server without a token answers only to the names localhost, 127.0.0.1 and [::1]")
