"""A gateway in the test's own process, before vLLM servers."""

import asyncio
import random
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from tests_vllm.servers import KEY

from gateway.harness import gateway_inside
from support.members import mount
from tercet_core.settings.process import CredentialSettings, StaticWorkers

FREED_SECONDS = 15
"""Half of vLLM's lease, so that blocks which only expire do not pass for freed."""


def new_prompt(length=80):
    """One that no cache holds, though the servers outlive a run. By default it is handed off."""
    return random.choices(range(1000, 20_000), k=length)


@asynccontextmanager
async def gateway_before(prefill, decode, **settings):
    workers = StaticWorkers(prefill=[s.address for s in prefill], decode=[s.address for s in decode])
    with TemporaryDirectory() as folder:
        # As in the middle of a rotation.
        trust = CredentialSettings(
            secrets_dir=mount(Path(folder), current="a-newer-secret-of-the-pool", previous=KEY)
        )
        async with gateway_inside(workers, engine="vllm", trust=trust, **settings) as gateway:
            gateway.http.timeout = 120
            await gateway.ready()
            yield gateway


async def ask(gateway, prompt, **fields):
    reply = await gateway.complete(prompt, **{"temperature": 0, "ignore_eos": True, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()


def text(reply):
    return reply["choices"][0]["text"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def fallbacks(gateway):
    (family,) = gateway.metrics.fallbacks.collect()
    return {s.labels["cause"]: s.value for s in family.samples if s.name.endswith("_total") and s.value}


async def until(condition, seconds=60):
    """For conditions that ask a server, which must not stall the gateway."""
    async with asyncio.timeout(seconds):
        while not await asyncio.to_thread(condition):  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def freed(*servers):
    await until(lambda: all(server.is_idle() for server in servers), FREED_SECONDS)
