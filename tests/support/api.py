"""The HTTP API in this process, on a thread of its own, and a plain client for any server."""

import contextlib
import http.client
import json
import socket
from urllib.parse import urlsplit

from aiohttp import web
from msgspec.structs import replace

from logitline.api import create_runner
from logitline.config.loading import parse_config
from logitline.engine.runtime import Runtime
from tests.support.server import wait_for

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


class Client:
    def __init__(self, url):
        self.url = url
        self.address = (urlsplit(url).hostname, urlsplit(url).port)

    def send(self, path, body=None, *, key=None, method=None, headers=None):
        """Gives the response, with the body read into `.text`. `body` is bytes or a JSON value."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=120)) as connection:
            headers = (headers or {}) | ({"Authorization": f"Bearer {key}"} if key else {})
            connection.request(method or ("GET" if data is None else "POST"), path, data, headers)
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def ok(self, path, body=None, **options):
        response = self.send(path, body, **options)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def error(self, path, body=None, status=400, **options):
        response = self.send(path, body, **options)
        assert response.status == status, response.text[:2000]
        error = json.loads(response.text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error

    def refuses(self, path, body, field):
        error = self.error(path, body)
        assert error["param"] == field, error
        assert field in error["message"], error
        return error["message"]

    def stream(self, path, body):
        response = self.send(path, body | {"stream": True})
        assert response.status == 200, response.text
        assert response.headers["Content-Type"] == "text/event-stream"
        *frames, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        assert all(frame.startswith("data: ") for frame in frames)
        return [json.loads(frame[6:]) for frame in frames]

    def choices(self, **body):
        return self.ok(COMPLETIONS, body)["choices"]

    def ids(self, text):
        return self.ok("/tokenize", {"prompt": text})["tokens"]

    def open_socket(self, path, body):
        """A request that has been sent, whose reply nobody reads."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(self.address)
        data = json.dumps(body).encode()
        connection.sendall(
            b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(data), data)
        )
        return connection

    def in_flight(self):
        return sum(replica["in_flight"] for replica in self.ok("/status")["replicas"])

    def wait_for_requests(self, count):
        wait_for(lambda: self.ok("/status")["open_requests"] == count)

    def wait_until_idle(self):
        self.wait_for_requests(0)
        wait_for(lambda: self.in_flight() == 0)


class Api(Client):
    def __init__(self, url, service):
        super().__init__(url)
        self.service = service

    @contextlib.contextmanager
    def configured(self, limits=None, **settings):
        fleet = self.service.fleet
        before = fleet.config
        fleet.config = replace(before, limits=replace(before.limits, **(limits or {})), **settings)
        try:
            yield
        finally:
            fleet.config = before


@contextlib.contextmanager
def running_api(*replicas, **config):
    runtime = Runtime(parse_config({"replicas": list(replicas), **config}))

    async def start():
        runner = create_runner(runtime.service, shutdown_timeout=1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    try:
        runner = runtime.run(start())
        try:
            yield Api(f"http://127.0.0.1:{runner.addresses[0][1]}", runtime.service)
        finally:
            runtime.run(runner.cleanup())
    finally:
        runtime.close()


def joined(chunks):
    """The plain reply that a stream of an OpenAI route adds up to."""
    reply, choices = {}, {}
    for chunk in chunks:
        for key, value in chunk.items():
            assert key == "choices" or reply.setdefault(key, value) == value
        for piece in chunk["choices"]:
            choice = choices.setdefault(piece["index"], {})
            assert choice.get("finish_reason") is None, "a chunk came after the end of its choice"
            _merge(choice, {"message" if key == "delta" else key: value for key, value in piece.items()})
    reply["object"] = reply["object"].removesuffix(".chunk")
    return reply | {"choices": [choices[index] for index in sorted(choices)]}


def comparable(reply):
    """Without what lies outside the promise."""
    usage = {key: value for key, value in reply["usage"].items() if key != "prompt_tokens_details"}
    return reply | {"id": None, "created": None, "usage": usage}


def _merge(whole, piece):
    for key, value in piece.items():
        if whole.get(key) is None:
            whole[key] = value
        elif isinstance(value, dict):
            _merge(whole[key], value)
        elif value is not None and key != "index":
            whole[key] = whole[key] + value
