import contextlib
import http.client

import pytest

from logitline.api.routes import ROUTES

BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) Firefox/130.0", "Accept-Language": "en"}
JSON = {"Content-Type": "application/json"}
FOREIGN = [
    {"Origin": "https://other.example"} | JSON,
    {"Origin": "http://other.example", "Content-Type": "text/plain"},
    {"Origin": "null"},
    {"Origin": "http://localhost:3000", "Sec-Fetch-Site": "same-site"},
    {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"},  # an image
    {"Origin": "http://rebound.example:PORT", "Host": "rebound.example:PORT"} | JSON,
    {"Host": "rebound.example:PORT"} | BROWSER,
]
OUR_PAGE = [
    {"Origin": "http://127.0.0.1:PORT", "Sec-Fetch-Site": "same-origin"},
    {"Origin": "http://localhost:PORT", "Host": "localhost:PORT"},
    {"Origin": "http://[::1]:PORT", "Host": "[::1]:PORT"},
    {"Origin": "https://llm.example", "Sec-Fetch-Site": "same-origin"},  # behind proxies
    {"Origin": "https://llm.example", "X-Forwarded-Host": "llm.example"},
    {"Origin": "http://llm.example", "Host": "llm.example"},
    {"Origin": "http://llm.example"} | JSON,
    {},  # a GET over plain HTTP
]
PROGRAMS = [
    {},
    {"Host": "router:PORT", "X-Forwarded-For": "10.0.0.1", "Referer": "http://router/"},
    {"User-Agent": "node", "Sec-Fetch-Mode": "cors", "Accept-Language": "*"},
    {"User-Agent": "Mozilla/5.0 (Windows NT 10.0) WindowsPowerShell/5.1"},
    {"Sec-Fetch-Site": "none"} | BROWSER,  # a typed address
]


def status(api, method, path, headers):
    headers = {name: value.replace("PORT", str(api.address[1])) for name, value in headers.items()}
    with contextlib.closing(http.client.HTTPConnection(*api.address, timeout=60)) as connection:
        connection.request(method, path, b'{"prompt": "a"}' if path == "/tokenize" else None, headers)
        return connection.getresponse().status


@pytest.mark.parametrize("path", [route.path for route in ROUTES if route.access == "admin"])
def test_no_page_calls_an_admin_route(api, path):
    for headers in FOREIGN + [BROWSER | page for page in OUR_PAGE]:
        for method in "GET", "POST", "HEAD", "OPTIONS", "PUT":
            assert status(api, method, path, headers) == 403, (method, headers)
    with api.configured(admin_key="root"):
        assert status(api, "POST", path, FOREIGN[0] | {"Authorization": "Bearer root"}) == 403
    assert not api.ok("/status")["paused"]


@pytest.mark.parametrize("headers", PROGRAMS)
def test_programs_call_every_route(api, headers):
    assert status(api, "GET", "/flush_cache", headers) == status(api, "POST", "/tokenize", headers) == 200


def test_only_a_key_opens_the_api_to_other_sites(api):
    for route in (route for route in ROUTES if route.access == "api"):
        assert {status(api, route.methods[0], route.path, headers) for headers in FOREIGN} == {403}
    with api.configured(api_key="user"):
        assert status(api, "POST", "/tokenize", FOREIGN[0]) == 401
        assert status(api, "POST", "/tokenize", FOREIGN[0] | {"Authorization": "Bearer user"}) == 200


@pytest.mark.parametrize("headers", [*OUR_PAGE, {"Origin": "app://chat", "Sec-Fetch-Site": "cross-site"}])
def test_our_own_page_and_desktop_programs_call_the_api(api, headers):
    assert status(api, "POST", "/tokenize", BROWSER | headers) == 200


def test_a_link_from_another_site_opens_all_but_an_admin_route(api):
    link = BROWSER | {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert [status(api, "GET", path, link) for path in ("/", "/status", "/flush_cache")] == [200, 200, 403]
    assert status(api, "POST", "/tokenize", link) == 403  # a form
