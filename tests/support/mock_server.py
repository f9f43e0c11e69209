"""An HTTP server with one handler, in a thread, to stand in for servers that are not ours."""

import asyncio
import threading
from contextlib import contextmanager

from aiohttp import web


@contextmanager
def mock_server(handler):
    """Gives the URL. `handler(request, body)` answers every POST with a response or with JSON."""

    async def models(request):
        return web.json_response({"data": [{"id": "mock"}]})

    async def post(request):
        reply = await handler(request, await request.json())
        return web.json_response(reply) if isinstance(reply, dict) else reply

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/{path:.*}", post)])
    runner = web.AppRunner(app, handler_cancellation=True)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
