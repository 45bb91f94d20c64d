"""Requests that end early, which the HTTP server leaves to the application: rejections and disconnections."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_DRAIN_TIMEOUT = 10
"""In seconds."""


class BodyDrainingMiddleware:
    """Sends a response at once, but discards the unread rest of the request's body before the connection may close.

    Closing it sooner would reset it, and a client that is still sending would never read the rejection.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = True

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            if has_unread_body and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(_DRAIN_TIMEOUT):
                        while has_unread_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await self.app(scope, receive_message, send_message)


async def cancel_on_disconnect[R](
    request: Request, coroutine: Coroutine[Any, Any, R], body_received: asyncio.Event | None = None
) -> R:
    """Await `coroutine`. If it reads the request's body, it must set `body_received` afterwards."""

    async def wait_for_disconnect() -> None:
        if body_received:
            await body_received.wait()
        while (await request.receive())["type"] != "http.disconnect":
            pass

    work = asyncio.create_task(coroutine)
    disconnect = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise ClientDisconnect
        return work.result()
    finally:
        work.cancel()
        disconnect.cancel()
