"""HELLO and READY."""

import asyncio

from logitline_protocol.codec import ProtocolError
from logitline_protocol.lines import VERSION, Bye, Hello, Ready
from logitline_protocol.links import Link

_NO_ANSWER = "it does not answer (is it running, and with the same worker key?)"


class Lost(Exception):
    """The message completes "the replica is down, because ..."."""


async def greet(link: Link, patience: float, if_silent: str = _NO_ANSWER) -> Ready:
    """Raises Lost, LinkClosed or ProtocolError."""
    link.send([Hello()])
    try:
        async with asyncio.timeout(patience):
            replies = await link.receive()
    except TimeoutError:
        raise Lost(if_silent) from None
    if isinstance(replies[0], Bye):
        raise Lost(f"it refused the connection: {replies[0].text}")
    # Another router's update may have put a second READY into the same message.
    readies = [reply for reply in replies if isinstance(reply, Ready)]
    if not isinstance(replies[0], Ready) or readies[-1].version != VERSION:
        raise ProtocolError(f"HELLO was not answered by READY {VERSION}")
    return readies[-1]
