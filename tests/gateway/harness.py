"""Clients, a tokenizer of the kind that adds BOS, and a gateway that runs inside the test's own process."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx
import openai
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.processes import SMOL, free_port, wait_until
from tercet_core.runtime.metrics.gateway import GatewayMetrics
from tercet_core.settings.process import GatewaySettings
from tercet_gateway.server import serve

QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
BOS_TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content | trim }}{{ eos_token }}{% endgeneration %}
    {% else %}
[{{ message.role }}] {{ message.content | trim }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}{{ {'next': 'é<'} | tojson }}{% endif %}"""

http = httpx.Client(trust_env=False, verify=False, timeout=60)


def client_of(process, key="unused"):
    transport = openai.DefaultHttpxClient(trust_env=False, verify=False)
    return openai.OpenAI(base_url=f"{process.url}/v1", api_key=key, max_retries=0, http_client=transport)


def tokens(count, salt):
    """A prompt that shares no page with that of another salt."""
    return [1000 + salt, *range(200, 199 + count)]


def events(text):
    """The data of each server-sent event, parsed unless it is the final marker."""
    data = [line.removeprefix("data: ") for line in text.split("\n\n") if line.startswith("data: ")]
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def wait_idle(*workers):
    def idle():
        return not any(
            w.metric("tercet_worker_sequences") + w.metric("tercet_kv_pages", state="used") for w in workers
        )

    wait_until(idle, "the workers to hold nothing")


def write_sentencepiece_model(folder):
    """Text files like those of Llama 2 and Mistral: spaces as marks, bytes as a fallback, and BOS added."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("i", "n"), ("▁", "▁")]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    names += [*"▁abcdefghijklmnopqrstuvwxyzé", *(left + right for left, right in merges)]
    vocabulary = {name: number for number, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(names[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(BOS_TEMPLATE, "utf-8")
    config = {"model_type": "llama", "vocab_size": len(names), "max_position_embeddings": 512}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


async def eventually(condition, what, seconds=30):
    for _ in range(seconds * 50):
        if result := condition():
            return result
        await asyncio.sleep(0.02)
    raise AssertionError(f"waited {seconds} s for {what}")


@dataclass
class Inside:
    http: httpx.AsyncClient
    metrics: GatewayMetrics
    stop: asyncio.Event

    def metric(self, name, **labels):
        samples = (sample for family in self.metrics.registry.collect() for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    async def connected(self, **counts):
        def reached():
            return all(self.metric("tercet_gateway_workers", role=role) == n for role, n in counts.items())

        await eventually(reached, f"workers {counts}")

    async def ready(self):
        async with asyncio.timeout(30):
            while (await self.http.get("/readyz")).status_code != 200:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    def complete(self, prompt, **fields):
        body = {"model": "smol", "prompt": prompt, "max_tokens": 4, **fields}
        return asyncio.create_task(self.http.post("/v1/completions", json=body))


@asynccontextmanager
async def gateway_inside(workers, models=(SMOL,), **settings):
    """For tests that shorten the gateway's waits, or give it doubles to provoke faults."""
    settings = GatewaySettings(pool="test", models=models, workers=workers, port=free_port(), **settings)
    metrics, stop = GatewayMetrics(), asyncio.Event()
    serving = asyncio.create_task(serve(settings, None, metrics, stop))
    url = f"http://127.0.0.1:{settings.port}"
    transport = httpx.AsyncHTTPTransport(retries=5, verify=False)
    try:
        async with httpx.AsyncClient(
            base_url=url, transport=transport, trust_env=False, timeout=30
        ) as client:
            yield Inside(client, metrics, stop)
    finally:
        stop.set()
        await serving
