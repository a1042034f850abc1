"""Every route in the table needs an API key, except the probes."""

from gateway.harness import gateway_inside
from gateway.scripted_worker import ScriptedWorker
from tercet_core.settings.process import StaticWorkers
from tercet_gateway.http.routes import API_ROUTES, PROBE_ROUTES


async def test_only_the_probes_answer_without_a_key(tmp_path):
    (tmp_path / "team").write_text("a-key-for-this-test\n")
    async with (
        ScriptedWorker() as decode,
        gateway_inside(StaticWorkers(decode=[decode.address]), keys_dir=tmp_path) as gateway,
    ):
        await gateway.ready()
        for routes, status in ((API_ROUTES, 401), (PROBE_ROUTES, 200)):
            for route in routes:
                reply = await gateway.http.request(route.method, route.path.replace("{name:.+}", "smol"))
                assert reply.status_code == status, route
