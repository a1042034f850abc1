"""The operator asks a fetch Job's own server how far its download is."""

import socket

from tercet_core.models.stores import progress, transfer
from tercet_core.settings.reports import DownloadProgress
from tercet_operator.status import pod_reports

PODS = [{"status": {"phase": "Running", "podIP": "127.0.0.1"}}]
SOURCE = "s3://models/two  spaces"


async def test_a_pool_is_told_only_of_its_own_download(monkeypatch):
    listener = socket.create_server(("127.0.0.1", 0))
    monkeypatch.setattr(progress, "listening_socket", lambda *_: listener)
    monkeypatch.setattr(pod_reports, "PROGRESS_PORT", listener.getsockname()[1])
    monkeypatch.setattr(pod_reports, "ANSWER_SECONDS", 30)
    progress.serve_progress("127.0.0.1", 0)
    assert await pod_reports.poll_download(PODS, [SOURCE]) is None
    report = DownloadProgress(source=SOURCE, done_bytes=1, total_bytes=4)
    monkeypatch.setattr(transfer, "current_progress", report)
    assert await pod_reports.poll_download(PODS, ["owner/model", SOURCE]) == report
    assert await pod_reports.poll_download(PODS, ["s3://models/another-pools"]) is None
