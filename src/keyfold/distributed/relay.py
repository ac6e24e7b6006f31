"""Forwards workers' requests to the driver, which Ray cannot call directly. Few imports keep its start fast."""

import asyncio
from typing import Any


class Relay:
    """A Ray actor. Workers `ask`; the driver takes the `next_request` and gives its `answer`."""

    def __init__(self) -> None:
        self.requests: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self.replies: dict[int, asyncio.Future[Any]] = {}

    async def ask(self, request: Any) -> Any:
        """Return the driver's answer to `request`."""
        reply = asyncio.get_running_loop().create_future()
        self.replies[id(reply)] = reply
        self.requests.put_nowait((id(reply), request))
        return await reply

    async def next_request(self) -> tuple[int, Any]:
        """Wait for a request, and return a ticket for the answer and the request."""
        return await self.requests.get()

    async def answer(self, ticket: int, reply: Any) -> None:
        """Hand `reply` to the worker that holds `ticket`."""
        waiting = self.replies.pop(ticket)
        if not waiting.cancelled():
            waiting.set_result(reply)
