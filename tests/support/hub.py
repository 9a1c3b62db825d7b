"""A stand-in for the Hugging Face hub's data sets, on this machine alone."""

import hashlib
import json
import re
import socket
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit

import datasets
from huggingface_hub import HfFileSystem, constants

NAME = "some/trees"


class Hub(ThreadingHTTPServer):
    """Serves a folder as the data set `NAME`. Its commit changes with the folder's content."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.downloaded = set()

    def entries(self, folder, is_recursive):
        for path in sorted(folder.rglob("*") if is_recursive else folder.iterdir()):
            content = path.read_bytes() if path.is_file() else b""
            yield {
                "type": "file" if path.is_file() else "directory",
                "path": path.relative_to(self.folder).as_posix(),
                "size": len(content),
                "oid": hashlib.sha1(content).hexdigest(),
            }

    @property
    def commit(self):
        return hashlib.sha1(json.dumps(list(self.entries(self.folder, True))).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        address = urlsplit(self.path)
        path = unquote(address.path)
        if re.fullmatch(f"/api/datasets/{NAME}(/revision/.*)?", path):
            return self._reply(200, json.dumps({"id": NAME, "sha": hub.commit}).encode())
        tree = re.fullmatch(f"/api/datasets/{NAME}/tree/[^/]+/?(.*)", path)
        if tree and (hub.folder / tree[1]).is_dir():
            entries = hub.entries(hub.folder / tree[1], "recursive=true" in address.query.lower())
            return self._reply(200, json.dumps(list(entries)).encode())
        file = re.fullmatch(f"/datasets/{NAME}/resolve/[^/]+/(.*)", path)
        if file and (hub.folder / file[1]).is_file():
            return self._reply_with_file(file[1])
        return self._reply(404, b"{}", {"X-Error-Code": "EntryNotFound" if NAME in path else "RepoNotFound"})

    do_HEAD = do_GET

    def do_POST(self):
        asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
        entries = [entry for entry in self.server.entries(self.server.folder, True) if f"={entry['path']}&" in asked]
        self._reply(200, json.dumps(entries).encode())

    def _reply_with_file(self, name):
        content = (self.server.folder / name).read_bytes()
        if self.command == "GET":
            self.server.downloaded.add(name)
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._reply(206, content[int(span[1]) : int(span[2]) + 1], headers)
        return self._reply(200, content, headers)

    def _reply(self, status, content, headers=()):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.send_header("X-Repo-Commit", self.server.commit)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(folder, cache, monkeypatch):
    """Yields the hub, with both libraries pointed at it. No other host's name resolves meanwhile."""
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", host
        return resolve(host, *arguments, **options)

    with Hub(folder) as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache / "hub"))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", endpoint)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", cache / "datasets")
        monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", cache / "downloads")
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        HfFileSystem.clear_instance_cache()
        Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            HfFileSystem.clear_instance_cache()
