"""A gated model hub whose branch can be moved, which no real one offers to a test.

Every commit has the files of one folder. It needs only Python, so that e2e/ can run it in a pod:
`python hub.py FOLDER`. `GET /move` moves `main`, and `GET /downloads` lists what was fetched.
"""

import hashlib
import json
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "acme/gated"
TOKEN = "hf_let_me_in"
FIRST, SECOND = "a1" * 20, "b2" * 20
PORT = 8080
PAGE_FILES = 4


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, address=("127.0.0.1", 0)):
        self.files = {
            str(it.relative_to(folder)): it for it in sorted(Path(folder).rglob("*")) if it.is_file()
        }
        self.digests = {name: _sha256(path) for name, path in self.files.items()}
        self.main = FIRST
        self.downloads, self.resumed_at = [], []
        self.pause_at, self.go_on = None, threading.Event()
        """No download of weights passes that offset, resumed or not, until `go_on` is set."""
        super().__init__(address, _Handler)


def _sha256(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        if path == "/move":  # Not a POST, whose body could arrive after the answer has closed the connection.
            hub.main = SECOND
            return self._json(SECOND)
        if path == "/downloads":
            return self._json(hub.downloads)
        _, found, rest = path.partition(f"/{REPOSITORY}/")
        if not found:
            return self._start(404, {"X-Error-Code": "RepoNotFound"})
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self._start(403, {"X-Error-Code": "GatedRepo"})
        action, revision, *name = rest.split("/")
        commit = {"main": hub.main, FIRST: FIRST, SECOND: SECOND}.get(revision)
        if not commit:
            return self._start(404, {"X-Error-Code": "RevisionNotFound"})
        if action == "revision":
            return self._json({"id": REPOSITORY, "sha": commit})
        if action == "tree":
            return self._page(path)
        return self._file(commit, "/".join(name))

    do_HEAD = do_GET

    def _page(self, path):
        names = list(self.server.files)
        start = int(parse_qs(urlsplit(self.path).query).get("cursor", [0])[0])
        end = start + PAGE_FILES
        link = {"Link": f'<http://{self.headers["Host"]}{path}?cursor={end}>; rel="next"'}
        self._json([self._entry(name) for name in names[start:end]], link if end < len(names) else {})

    def _entry(self, name):
        size = self.server.files[name].stat().st_size
        return {"type": "file", "path": name, "size": size, "oid": self.server.digests[name]}

    def _file(self, commit, name):
        hub, entry = self.server, self._entry(name)
        start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        headers = {"X-Repo-Commit": commit, "ETag": entry["oid"]}
        self._start(206 if start else 200, headers, entry["size"] - start)
        if self.command == "GET":
            hub.downloads.append([commit, name])
            hub.resumed_at += [start] if start else []
            with hub.files[name].open("rb") as file:
                file.seek(start)
                if hub.pause_at and name.endswith(".safetensors"):
                    self.wfile.write(file.read(max(hub.pause_at - start, 0)))
                    hub.go_on.wait()
                shutil.copyfileobj(file, self.wfile)

    def _json(self, value, headers=None):
        body = json.dumps(value).encode()
        self._start(200, {"Content-Type": "application/json"} | (headers or {}), len(body))
        self.wfile.write(body)

    def _start(self, status, headers, length=0):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": length}).items():
            self.send_header(name, value)
        self.end_headers()


if __name__ == "__main__":
    Hub(sys.argv[1], ("0.0.0.0", PORT)).serve_forever()
