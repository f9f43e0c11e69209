"""The page at `/`: static files that call the same routes as any other client."""

from functools import partial
from pathlib import Path

from aiohttp import web

_STATIC = Path(__file__).with_name("static")
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses innerHTML and its kin, so no text can become markup.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # an upgrade must not leave a browser with a mix of old and new modules
}


def page_routes() -> list[web.RouteDef]:
    """A route for each file, so no part of a URL reaches the file system. None needs a key."""
    files = {f"/static/{file.relative_to(_STATIC).as_posix()}": file for file in _STATIC.rglob("*.*")}
    files["/"] = files.pop("/static/index.html")
    return [web.get(path, partial(_send, file)) for path, file in files.items()]


async def _send(file: Path, _: web.Request) -> web.FileResponse:
    return web.FileResponse(file, headers=_HEADERS)
