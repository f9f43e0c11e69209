"""A model hub on loopback, as far as the hub's client needs one to download files."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.branches, self.gated = {}, {}, set()
        self.is_mirror = False  # which answers 404 without saying why

    def push(self, name, folder, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit], self.branches[name, branch] = folder, commit
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        is_listing = self.path.startswith("/api/models/")
        route = self.path.removeprefix("/api/models").partition("?")[0]
        name, _, rest = route[1:].partition("/tree/" if is_listing else "/resolve/")
        revision, _, file = rest.partition("/")
        commit = self.server.branches.get((name, revision), revision)
        if name in self.server.gated:
            return self._reply(401, {"X-Error-Code": "GatedRepo"})
        if (name, "main") not in self.server.branches:
            return self._reply(404, {"X-Error-Code": "RepoNotFound"})
        if commit not in self.server.commits:
            return self._reply(404, {"X-Error-Code": "RevisionNotFound"})
        if is_listing:
            folder = self.server.commits[commit]
            files = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
            listing = [{"type": "file", "path": file, "size": 0, "oid": ""} for file in files]
            return self._reply(200, {}, json.dumps(listing).encode())
        if not (path := self.server.commits[commit] / file).is_file():
            return self._reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = path.read_bytes()
        return self._reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

    def _reply(self, status, headers, content=b""):
        self.send_response(status)
        headers = {} if self.server.is_mirror and status == 404 else headers
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        return content

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def running_hub(cache, monkeypatch):
    """This process and those that it starts use it, with an empty cache and no token."""
    with Hub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        for key, value in {"ENDPOINT": hub.url, "HUGGINGFACE_CO_URL_TEMPLATE": template}.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{key}", value)
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        settings = {
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }
        for key, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{key}", value)
            monkeypatch.setenv(key, str(value))
        try:
            yield hub
        finally:
            hub.shutdown()
