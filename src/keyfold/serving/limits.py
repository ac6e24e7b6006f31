"""How much a client may ask of the server, and how a request is turned away."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

from pydantic import Field, model_validator

from keyfold.support.errors import needs_extra, require
from keyfold.support.spec import Spec

with needs_extra("serve"):
    from fastapi import HTTPException

BURST_SECONDS = 10
"""A client may spend this many seconds of its rate at once."""


class Limits(Spec):
    """What the server accepts.

    A request holds at most `max_images` images, `max_bytes` bytes and, in all its files together, `max_pixels`
    pixels, and its body arrives within `upload_seconds`. At most `max_queue` images wait for an answer. Each client
    gets `rate_limit` images a second, or any number if that is 0.
    """

    rate_limit: float = Field(default=100.0, ge=0)
    max_images: int = Field(default=256, ge=1)
    max_bytes: int = Field(default=16 << 20, ge=1)
    max_pixels: int = Field(default=50_000_000, ge=1)
    max_queue: int = Field(default=1024, ge=1)
    upload_seconds: float = Field(default=30.0, gt=0)

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        require(self.rate_limit == 0 or self.rate_limit >= 1e-6, "a rate limit must be 0, or at least 1e-6")
        return self

    @property
    def images_a_request(self) -> int:
        """The most images in a request: a larger one would never fit in the queue, or in a client's allowance."""
        return min(self.max_images, self.max_queue, self.burst if self.rate_limit else self.max_images)

    @property
    def burst(self) -> int:
        """How many images a client that has been idle may send at once."""
        return max(1, int(self.rate_limit * BURST_SECONDS))


class Refusal(HTTPException):
    """Ends a request with an HTTP status, a reason that the client may read, and any headers."""


class Allowances:
    """A token bucket of images for each client. Use it from one thread."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self._rate, self._burst, self._clock = limits.rate_limit, limits.burst, clock
        # Each client's balance and the time of its last request, ordered from the longest idle.
        self._balances: OrderedDict[str, tuple[float, float]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._balances)

    def spend(self, client: str, images: int) -> None:
        """Take `images` from the client's allowance, or refuse and take nothing."""
        if not self._rate:
            return
        now = self._clock()
        self._balances[client] = self._balance_after(client, images, now), now
        self._balances.move_to_end(client)
        # Forget the clients whose bucket has refilled: a new client starts with a full one anyway.
        while (now - next(iter(self._balances.values()))[1]) * self._rate >= self._burst:
            self._balances.popitem(last=False)

    def check(self, client: str) -> None:
        """Refuse a client that cannot pay for one image, before any work goes into its request."""
        if self._rate:
            self._balance_after(client, 1, self._clock())

    def _balance_after(self, client: str, images: int, now: float) -> float:
        balance, then = self._balances.get(client, (self._burst, now))
        left = min(self._burst, balance + (now - then) * self._rate) - images
        if left < 0:
            wait = {"Retry-After": str(math.ceil(-left / self._rate))}
            raise Refusal(429, f"over the limit of {self._rate:g} images a second", wait)
        return left


class Capacity:
    """A limited resource that all requests share, such as places in the queue. Use it from one thread."""

    def __init__(self, size: int, what: str) -> None:
        self.size, self.used, self._what = size, 0, what

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes an amount, or refuses at once. All is released after the block."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            if self.used + amount > self.size:
                raise Refusal(503, f"{self._what} is full", {"Retry-After": "1"})
            self.used += amount
            taken += amount

        try:
            yield take
        finally:
            self.used -= taken
