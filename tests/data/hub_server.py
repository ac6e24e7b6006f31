"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest


class Hub(BaseHTTPRequestHandler):
    """The two routes that the hub's client uses: a repository's listing, and its files."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        if self.server.down:
            return self.answer(403, b"<html>Blocked</html>")
        for (name, revision), files in self.server.repositories.items():
            commit = hashlib.sha1(f"{name}{revision}".encode()).hexdigest()
            if path == f"/api/datasets/{name}" + (f"/revision/{revision}" if revision else ""):
                listing = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
                listing["cardData"] = None if revision else self.server.cards.get(name)
                return self.answer(200, json.dumps(listing).encode())
            if (file := path.removeprefix(f"/datasets/{name}/resolve/{commit}/")) in files:
                if self.server.gated:
                    return self.answer(403, b"{}", {"X-Error-Code": "GatedRepo"})
                self.server.downloads += self.command == "GET"
                etag = f'"{hashlib.sha256(files[file]).hexdigest()}"'
                return self.answer(200, files[file], {"X-Repo-Commit": commit, "ETag": etag})
        return self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound" if "/revision/" in path else "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(monkeypatch, tmp_path):
    constants = pytest.importorskip("huggingface_hub.constants")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repositories, server.downloads, server.down = {}, 0, False
        server.cards, server.gated = {}, False
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        settings = {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
        for name, value in {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template, **settings}.items():
            monkeypatch.setattr(constants, name, value)

        def only_the_mock(host, port, *args, resolve=socket.getaddrinfo):
            if (host, port) != server.server_address:
                pytest.fail(f"the client asked for {host}:{port}")
            return resolve(host, port, *args)

        monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
