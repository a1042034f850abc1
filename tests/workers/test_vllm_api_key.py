"""The middleware that makes vLLM demand its key on the routes that vLLM leaves open."""

import httpx
import pytest
from starlette.responses import Response

from tercet_vllm.api_key import ApiKeyMiddleware


@pytest.mark.parametrize(
    ("path", "key", "given", "status"),
    [
        ("/invocations", "k", "Bearer k", 200),
        ("/health", "k", "", 200),
        ("/metrics", "k", "", 200),
        ("/invocations", "k", "", 401),
        ("/tokenize", "k", "Bearer other", 401),
        ("/health_generate", "k", "", 401),
        ("/tokenize", "", "Bearer ", 401),
    ],
)
async def test_only_probes_and_metrics_need_no_key(monkeypatch, path, key, given, status):
    monkeypatch.setenv("VLLM_API_KEY", key)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(ApiKeyMiddleware(Response()))) as client:
        reply = await client.get(f"http://server{path}", headers={"Authorization": given})
    assert reply.status_code == status
