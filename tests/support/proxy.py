"""A reverse proxy that serves a router under a prefix, as a site in front of it would."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/models/one"


class _Handler(BaseHTTPRequestHandler):
    def forward(self):
        if not self.path.startswith(f"{PREFIX}/"):
            return self.send_error(404)
        if (upstream := self.server.upstream) is None:
            return self.send_error(502)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        with contextlib.closing(http.client.HTTPConnection(*upstream.address)) as connection:
            connection.request(self.command, self.path.removeprefix(PREFIX), body, headers)
            reply = connection.getresponse()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name != "Transfer-Encoding":
                    self.send_header(name, value)
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                while data := reply.read1():
                    self.wfile.write(data)

    do_GET = do_POST = forward

    def log_message(self, *_):
        pass


class Proxy(ThreadingHTTPServer):
    """`upstream` is the router's Client, or None while it is down."""

    request_queue_size = 64

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"


@contextlib.contextmanager
def proxy_to(upstream):
    with Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
