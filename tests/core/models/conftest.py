import threading
from contextlib import ExitStack

import pytest
from huggingface_hub import close_session, constants

from support.hub import TOKEN


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """The client reads its environment on import, so its constants are set instead."""
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    close_session()

    def point(port):
        url = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )

    yield point
    close_session()


@pytest.fixture
def serve(point_at):
    def start(server):
        running.enter_context(server)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        running.callback(server.shutdown)
        point_at(server.server_port)
        return server

    with ExitStack() as running:
        yield start
