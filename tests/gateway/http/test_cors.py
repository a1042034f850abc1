"""What a browser sees: preflights, and the headers of replies, errors and streams."""

from contextlib import asynccontextmanager

import pytest

from gateway.harness import gateway_inside
from gateway.scripted_worker import ScriptedWorker
from tercet_core.manifest import InvalidResourceError, parse_pool
from tercet_core.roles import gateway_settings
from tercet_core.settings.process import StaticWorkers

APP, KEY = "https://app.example", "a-key-for-this-test"
OTHERS = ("https://app.example.evil.example", "http://app.example", "https://app.example:8443", "null", "*")
ALLOWED = "access-control-allow-origin"
ASKS = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-sdk"}


@asynccontextmanager
async def serving(origins, keys_dir=None):
    if keys_dir:
        (keys_dir / "team").write_text(KEY)
    async with ScriptedWorker() as worker:
        workers = StaticWorkers(decode=[worker.address])
        async with gateway_inside(workers, cors_origins=origins, keys_dir=keys_dir) as gateway:
            await gateway.ready()
            yield gateway, worker


async def test_a_listed_page_reads_every_kind_of_reply_and_no_other_page_reads_any(tmp_path):
    async with serving([APP], tmp_path) as (gateway, worker):
        for origin in (APP, *OTHERS, "http://localhost:3000"):
            gateway.http.headers = {"origin": origin}
            replies = [
                await gateway.http.options("/v1/completions", headers=ASKS),
                await gateway.complete("a"),
            ]
            gateway.http.headers["authorization"] = f"Bearer {KEY}"
            replies += [await gateway.http.get("/nowhere"), await gateway.complete("a", temperature=9)]
            for stream in (False, True):
                reply = gateway.complete("a", stream=stream)
                await worker.answer()
                replies.append(await reply)
            listed = origin == APP
            assert [it.status_code for it in replies] == [204 if listed else 403, 401, 404, 400, 200, 200]
            assert {(it.headers.get(ALLOWED), it.headers["vary"]) for it in replies} == {
                (APP if listed else None, "Origin")
            }
            assert replies[0].headers.get("access-control-allow-headers") == (
                "authorization,x-sdk" if listed else None
            )
            # This pool has no tools, which only a page that passes the check is told.
            trusted = listed or "localhost" in origin
            assert (await gateway.http.post("/mcp", json={})).status_code == (404 if trusted else 403)


@pytest.mark.parametrize("origins", [[], ["*"], ["*", APP]])
async def test_only_a_named_page_may_use_a_local_pool_without_keys(origins):
    async with serving(origins) as (gateway, _):
        for origin in (APP, *OTHERS):
            reply = await gateway.http.get("/v1/models", headers={"origin": origin})
            assert reply.status_code == (200 if origin == APP in origins else 403)
            assert (ALLOWED in reply.headers) == bool(origins)
        rebound = await gateway.http.get("/v1/models", headers={"origin": APP, "host": "app.example"})
        assert rebound.status_code == 403


def test_origins_are_matched_as_browsers_write_them():
    def origins(*given):
        spec = {"models": [{"name": "m", "source": "a/b"}], "gateway": {"cors": {"origins": list(given)}}}
        pool = parse_pool({"metadata": {"name": "p"}, "spec": spec})
        return gateway_settings(pool, host="", workers=StaticWorkers(decode=()), keys_dir=None).cors_origins

    assert origins(f"{APP}:443", f"{APP}:80", "http://[::1]:80") == (APP, f"{APP}:80", "http://[::1]")
    for wrong in (f"{APP}/", "app.example", "https://*.example", "https://App.example", "null", "*a"):
        with pytest.raises(InvalidResourceError, match="write it like https://"):
            origins(wrong)
