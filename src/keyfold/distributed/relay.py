"""Carries workers' requests to the driver, which Ray gives no way to call. It imports little, so it starts at once."""

import asyncio
from typing import Any


class Relay:
    """A Ray actor. Workers `ask`; the driver takes the `next_request` and gives its `answer`."""

    def __init__(self) -> None:
        self.requests: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self.replies: dict[int, asyncio.Future[Any]] = {}
        self.tickets = 0

    async def ask(self, request: Any) -> Any:
        """Return the driver's answer to `request`."""
        ticket = self.tickets = self.tickets + 1
        reply = self.replies[ticket] = asyncio.get_running_loop().create_future()
        self.requests.put_nowait((ticket, request))
        return await reply

    async def next_request(self) -> tuple[int, Any]:
        """Wait for a request, and return it after its ticket."""
        return await self.requests.get()

    async def answer(self, ticket: int, reply: Any) -> None:
        """Hand `reply` to the worker that holds `ticket`."""
        waiting = self.replies.pop(ticket)
        if not waiting.cancelled():
            waiting.set_result(reply)
