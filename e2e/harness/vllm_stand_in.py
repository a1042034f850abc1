#!/usr/bin/env python3
"""Takes `vllm serve`'s place where a test is about pods, because it starts in no time. It runs no model.

It answers each prompt with the same tokens, and finishes its streams before it stops.
"""

import argparse
import json
import signal
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--host")
parser.add_argument("--port", type=int)
parser.add_argument("--served-model-name", nargs="+")
parser.add_argument("--headless", action="store_true")
parser.add_argument("--seed", type=int)
options, _ = parser.parse_known_args()
FAILING_SEED = 13
PAGES = {
    "/health": "",
    "/metrics": "",
    "/version": json.dumps({"version": "0.32.0"}),
    "/v1/models": json.dumps(
        {"data": [{"id": it, "max_model_len": 512} for it in options.served_model_name]}
    ),
}


class Handler(BaseHTTPRequestHandler):
    def begin(self, status):
        self.send_response_only(status)
        self.end_headers()

    def do_GET(self):
        self.begin(200 if self.path in PAGES else 404)
        self.wfile.write(PAGES.get(self.path, "").encode())

    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["max_tokens"]
        self.begin(200)
        for left in reversed(range(count)):
            choice = {"token_ids": [70], "finish_reason": None if left else "length"}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
            time.sleep(0.1)
        self.wfile.write(b"data: [DONE]\n\n")


class Server(ThreadingHTTPServer):
    daemon_threads = False


if options.headless:
    if options.seed == FAILING_SEED:
        sys.exit("error: this follower cannot start")
    threading.Event().wait()
with Server((options.host, options.port), Handler) as server:
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
    server.serve_forever()
