"""`logitline score` on files in a folder, and rows for it."""

import asyncio
import json

from aiohttp import web

from tests.support.mock_server import mock_server

CHAT = [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": "Hello there"}]
ROWS = [
    {"id": 1, "text": "The capital of France is Paris.", "meta": {"tags": ["é", None]}},
    {"id": 2, "prompt": "The capital of France is ", "continuation": "Paris, of course"},
    {"id": 3, "text": "x"},
    {"id": 4, "messages": CHAT, "prompt": "Say hello."},
    {"id": 5, "messages": CHAT[:1]},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


class Job:
    def __init__(self, folder, logitline, url):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self.side = folder / "out.jsonl.meta.json"
        self.source.write_bytes(CLEAN)
        self._logitline, self.url = logitline, url

    def run(self, *flags):
        place = ["--url", self.url] if self.url else []
        code, out, self.err = self._logitline("score", self.source, self.target, *place, *flags)
        assert out == ""
        return code

    def fresh(self, data=CLEAN, *flags):
        self.source.write_bytes(data)
        self.target.unlink(missing_ok=True)
        self.code = self.run(*flags)
        return self.target.read_bytes()

    def results(self):
        return [json.loads(line)["logprobs"] for line in self.target.read_bytes().splitlines()]

    def assert_refused(self, cause, *flags):
        before = self.target.read_bytes()
        assert self.run(*flags) == 2
        assert cause in self.err.splitlines()[-1]
        assert self.target.read_bytes() == before


def relay(server, meddle):
    """The real router, behind `meddle(body, reply)`, which may put another answer in place of /generate's."""

    async def handler(request, body):
        status, reply = await asyncio.to_thread(server.call, request.path, body)
        instead = meddle(body, reply) if request.path == "/generate" else None
        return web.json_response(reply, status=status) if instead is None else instead

    return mock_server(handler)


def lines_of(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
