"""A program with `vllm serve`'s life cycle and no model, with which tests provoke a replica's faults.

It describes itself in `$FOLDER/RANK.json`, and after SIGTERM drains until `$FOLDER/drained` exists.
"""

import json
import os
import signal
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import TCPServer


class Health(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200 if (folder / "loaded").exists() else 503)
        self.end_headers()


options = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
folder, rank, stopping = Path(os.environ["FOLDER"]), options.get("--node-rank", "0"), threading.Event()
if "--headless" not in options:
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    TCPServer.address_family = socket.AF_INET6 if ":" in options["--host"] else socket.AF_INET
    server = TCPServer((options["--host"], int(options["--port"])), Health)
    threading.Thread(target=server.serve_forever, daemon=True).start()
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
(folder / f"{rank}.part").write_text(
    json.dumps({"pid": os.getpid(), "options": options, "env": dict(os.environ)})
)
(folder / f"{rank}.part").rename(folder / f"{rank}.json")
if stopping.wait(120):
    (folder / "draining").touch()
    for _ in range(2400):
        if (folder / "drained").exists():
            break
        time.sleep(0.05)
