"""Keeps pages on other sites from driving the server through their visitor's browser."""

import ipaddress
import socket

from aiohttp import web

from logitline.errors import RequestError


def refuse_pages(request: web.Request) -> None:
    """For admin routes. Our own page calls none, so one that passes for it gets no further either."""
    site = request.headers.get("Sec-Fetch-Site")
    from_a_page = _is_browser(request) if site is None else site != "none"  # "none" is a typed address
    if from_a_page or "Origin" in request.headers:
        raise _forbidden("Admin routes are for programs, and a web page may not call them.")


def refuse_other_sites(request: web.Request, own_host: str) -> None:
    """For routes that no key protects."""
    if _is_cross_site(request):
        raise _forbidden("This server has no API key, so a page from another origin may not call it.")
    if _is_rebound(request, own_host):
        raise _forbidden(
            "This server has no API key, so a browser on its machine must call it as localhost or by address."
        )


def _is_browser(request: web.Request) -> bool:
    """A GET over plain HTTP has neither Origin nor Sec-Fetch-Site, unless it goes to localhost."""
    headers = request.headers
    return headers.get("User-Agent", "").startswith("Mozilla/") and "Accept-Language" in headers


def _is_cross_site(request: web.Request) -> bool:
    headers = request.headers
    origin, site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
    scheme, _, host = (origin or "").lower().partition("://")
    if host and scheme not in ("http", "https"):
        return False  # an extension or a desktop program
    if site is not None:
        is_link = request.method == "GET" and headers.get("Sec-Fetch-Mode") == "navigate"
        return site not in ("same-origin", "none") and not is_link
    if origin is None or host in (request.host.lower(), headers.get("X-Forwarded-Host")):
        return False
    # Our page behind a plain proxy that rewrites Host looks like this too. But it sends JSON as such, which
    # a browser lets another origin do only after an OPTIONS request that we never grant.
    return not (scheme == "http" and request.content_type == "application/json")


def _is_rebound(request: web.Request, own_host: str) -> bool:
    """Whether a browser has come straight to our loopback port, under a name that anyone could point there.

    That needs plain HTTP, and a proxy's Host has another port.
    """
    headers = request.headers
    if "Origin" in headers:
        is_plain_browser = headers["Origin"].startswith("http://")
    else:
        is_plain_browser = "Sec-Fetch-Site" not in headers and _is_browser(request)
    local = is_plain_browser and request.get_extra_info("sockname")
    if not (isinstance(local, tuple) and ipaddress.ip_address(local[0]).is_loopback):
        return False
    name, _, port = request.host.lower().rpartition(":")
    if not port.isdecimal():
        name, port = request.host.lower(), "80"
    ours = name in ("localhost", own_host.lower(), socket.gethostname().lower()) or name.endswith(
        ".localhost"
    )
    return port == str(local[1]) and not (ours or _is_address(name))


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name.strip("[]"))
    except ValueError:
        return False
    return True


def _forbidden(text: str) -> RequestError:
    return RequestError(text, status=403, code="cross_site")
