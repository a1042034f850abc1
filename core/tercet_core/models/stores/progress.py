"""Tells the operator how far a fetch Job's download is. The Job has no access to the API server."""

import logging
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tercet_core.models.stores import transfer
from tercet_core.runtime.sockets import listening_socket, reason_of

log = logging.getLogger(__name__)


def serve_progress(host: str, port: int) -> None:
    """Answers in the background until the process ends. A port that is taken does not stop the download."""
    try:
        listener = listening_socket(host, port)
    except OSError as error:
        log.warning("the status will show no progress: port %d: %s", port, reason_of(error))
        return
    server = ThreadingHTTPServer((host, port), _Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    timeout = 5

    def do_GET(self) -> None:
        progress = transfer.current_progress
        self.send_response(HTTPStatus.OK if progress else HTTPStatus.NO_CONTENT)
        self.end_headers()
        if progress:
            self.wfile.write(progress.model_dump_json().encode())

    def log_message(self, *_: object) -> None:
        pass
