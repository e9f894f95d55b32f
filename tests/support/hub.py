"""A stand-in for the Hugging Face Hub on the loopback interface."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api

NAME = "someone/model"
_REQUEST = re.compile(rf"(?:/api/models)?/{NAME}/(revision|tree|resolve)/([^/]+)/?(.*)")


class Hub:
    """One repository, whose commits are local folders."""

    def __init__(self):
        self.commits, self.refs, self.fetched = {}, {}, set()
        self.gate = None  # The message with which downloads are refused.
        self.after_listing = lambda: None

    def push(self, folder, ref="main"):
        commit = f"{len(self.commits) + 1:040x}"
        files = (file for file in folder.rglob("*") if file.is_file())
        self.commits[commit] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        self.refs[ref] = commit
        return commit

    def answer(self, path):
        """Return the status, the headers and the body."""
        if not (request := _REQUEST.fullmatch(path)):
            return 404, {"X-Error-Code": "RepoNotFound", "X-Error-Message": "Repository not found"}, b""
        action, revision, name = map(unquote, request.groups())
        if (commit := self.refs.get(revision, revision)) not in self.commits:
            return 404, {"X-Error-Code": "RevisionNotFound", "X-Error-Message": f"Invalid rev id: {revision}"}, b""
        files = self.commits[commit]
        if action == "revision":
            return 200, {}, json.dumps({"id": NAME, "sha": commit}).encode()
        if action == "tree":
            self.after_listing()
            return 200, {}, json.dumps([{"type": "file", "path": x, "size": 1, "oid": ""} for x in files]).encode()
        if self.gate:
            return 403, {"X-Error-Code": "GatedRepo", "X-Error-Message": self.gate}, b""
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        self.fetched.add(name)
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(files[name]).hexdigest()}, files[name]


@contextmanager
def serving_hub(monkeypatch, cache):
    """Yield an empty hub, to which the client is pointed, with a cache of its own and no token."""
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = hub.answer(urlsplit(self.path).path)
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        settings = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": str(cache)}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()
