"""SmolVLM on two real servers, through the official SDKs, against transformers and vLLM's own chat route."""

import asyncio
import io
import json
import random

import anthropic
import openai
import pytest
import torch
import transformers
from PIL import Image
from tests_vllm.pool import fallbacks, freed, gateway_before
from tests_vllm.servers import KEY, relayed, started_pair

from gateway.harness import http
from support.pictures import chat_part, drawn, messages_part, responses_part
from tercet_core.settings.process import ModelSettings

VLM = ModelSettings(name="vlm", source="HuggingFaceTB/SmolVLM-256M-Instruct")
CONTEXT = 1024
SIZE = {"size": {"longest_edge": 1024}}
"""A wide image then has 3 tiles and a square one 5. By default they would have 9 and 17."""
QUESTION = "What colour is the circle?"
RED, GREEN = drawn("red"), drawn("green")
"""For tests that need no new image. The vision encoder takes seconds for each."""


@pytest.fixture(scope="module")
def servers(pytestconfig, tmp_path_factory):
    if pytestconfig.getoption("--attach"):
        pytest.skip("it needs servers of its own")
    program, logs = pytestconfig.getoption("--vllm"), tmp_path_factory.mktemp("images")
    spec = {
        "models": [{"name": VLM.name, "source": VLM.source, "maxContext": CONTEXT, "weights": "bf16"}],
        "vllm": {
            "args": ["--enforce-eager", "--skip-mm-profiling", f"--mm-processor-kwargs={json.dumps(SIZE)}"]
        },
    }
    with started_pair(program, logs, **spec) as ready:
        yield ready


@pytest.fixture
async def gateway(prefill, decode):
    async with gateway_before([prefill], [decode], models=[VLM], tenant_header="X-Tenant") as gateway:
        yield gateway


def new(colour, **options):
    return drawn(colour, mark=random.getrandbits(24), **options)


def asking(*images, text=QUESTION):
    return [{"role": "user", "content": [*map(chat_part, images), {"type": "text", "text": text}]}]


def client(gateway):
    return openai.AsyncOpenAI(base_url=f"{gateway.http.base_url}/v1", api_key="none", max_retries=0)


async def chat(gateway, messages, **fields):
    async with client(gateway) as sdk:
        fields = {"temperature": 0, "max_tokens": 8} | fields
        return await sdk.chat.completions.create(model=VLM.name, messages=messages, **fields)


def said(reply):
    return reply.choices[0].message.content


def written(reply):
    """The reply's tokens. They begin with the space that the template puts before an answer."""
    text = "".join(it.token for it in reply.choices[0].logprobs.content)
    assert text == f" {said(reply)}"
    return text


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def reference(image, answer):
    """transformers' prompt length, and its log probability for each token of the answer."""
    processor = transformers.AutoProcessor.from_pretrained(VLM.source, **SIZE)
    model = transformers.AutoModelForImageTextToText.from_pretrained(VLM.source, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=prompt + answer, images=[Image.open(io.BytesIO(image))], return_tensors="pt")
    length = inputs.input_ids.shape[1] - len(processor.tokenizer.encode(answer, add_special_tokens=False))
    with torch.inference_mode():
        scores = model(**inputs).logits[0, length - 1 : -1].log_softmax(-1)
    return length, scores.gather(1, inputs.input_ids[0, length:, None])[:, 0].tolist()


async def test_an_answer_through_a_handoff_is_that_of_transformers(gateway, prefill, decode):
    image, before = new("red"), decode.metric("external_prefix_cache_hits_total")
    reply = await chat(gateway, asking(image), logprobs=True, top_logprobs=2)
    length, expected = await asyncio.to_thread(reference, image, written(reply))
    scored = reply.choices[0].logprobs.content
    assert "red" in said(reply).lower() and reply.usage.prompt_tokens == length
    assert [it.logprob for it in scored] == pytest.approx(expected, abs=0.15)
    assert all(len(it.top_logprobs) == 2 and it.top_logprobs[0].logprob == it.logprob for it in scored)
    assert reply.timings["transferred_tokens"] == length and not fallbacks(gateway)
    assert decode.metric("external_prefix_cache_hits_total") - before >= length - 1
    await freed(prefill, decode)


async def test_images_among_text_and_turns_give_what_vllms_own_chat_route_gives(gateway, decode):
    first = [{"type": "text", "text": "Look: "}, chat_part(new("red")), {"type": "text", "text": " and say."}]
    messages = [{"role": "user", "content": first}, {"role": "assistant", "content": "A circle."}]
    messages += asking(new("green", size=(99, 99), kind="JPEG"), text="And this one's colour?")
    reply = await chat(gateway, messages, logprobs=True)
    body = {"model": VLM.name, "messages": messages, "temperature": 0, "max_tokens": 8, "logprobs": True}
    url, headers = f"http://{decode.address}/v1/chat/completions", {"Authorization": f"Bearer {KEY}"}
    own = (await asyncio.to_thread(http.post, url, json=body, headers=headers, timeout=300)).json()
    (choice,) = own["choices"]
    assert written(reply) == choice["message"]["content"]
    assert reply.usage.prompt_tokens == own["usage"]["prompt_tokens"]
    ours = [it.logprob for it in reply.choices[0].logprobs.content]
    assert ours == pytest.approx(
        [it["logprob"] for it in choice["logprobs"]["content"]][: len(ours)], abs=0.15
    )


async def test_each_api_gives_the_same_answer_from_the_same_cached_kv(gateway):
    image = new("blue")
    reply = await chat(gateway, asking(image))
    assert "blue" in said(reply).lower() and cached(reply) == 0
    async with client(gateway) as sdk:
        content = [responses_part(image), {"type": "input_text", "text": QUESTION}]
        fields = {"input": [{"role": "user", "content": content}], "temperature": 0, "max_output_tokens": 16}
        async with sdk.responses.stream(model=VLM.name, **fields) as stream:
            response = await stream.get_final_response()
    assert response.output_text.startswith(said(reply))
    assert response.usage.input_tokens == reply.usage.prompt_tokens
    assert response.usage.input_tokens_details.cached_tokens >= 128
    async with anthropic.AsyncAnthropic(base_url=str(gateway.http.base_url), api_key="none") as sdk:
        content = [messages_part(image), {"type": "text", "text": QUESTION}]
        fields = {"model": VLM.name, "messages": [{"role": "user", "content": content}]}
        assert (await sdk.messages.count_tokens(**fields)).input_tokens == reply.usage.prompt_tokens
        async with sdk.messages.stream(**fields, max_tokens=8, extra_body={"temperature": 0}) as stream:
            message = await stream.get_final_message()
    assert message.content[0].text == said(reply) and message.usage.cache_read_input_tokens >= 128
    assert not fallbacks(gateway)


async def test_kv_is_shared_by_later_turns_but_not_by_other_images_or_tenants(gateway):
    first = await chat(gateway, asking(RED))
    later = [
        *asking(RED),
        {"role": "assistant", "content": said(first)},
        {"role": "user", "content": "Sure?"},
    ]
    assert cached(await chat(gateway, later)) >= 128
    other = await chat(gateway, asking(GREEN))
    assert other.usage.prompt_tokens == first.usage.prompt_tokens and "green" in said(other).lower()
    assert cached(other) == cached(await chat(gateway, asking(RED), extra_headers={"X-Tenant": "b"})) == 0


async def test_the_model_sees_an_image_that_a_tool_returned(gateway):
    messages = [
        {"role": "user", "content": "Take a picture."},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "camera", "input": {}}]},
    ]
    async with anthropic.AsyncAnthropic(base_url=str(gateway.http.base_url), api_key="none") as sdk:
        for colour, image in (("green", GREEN), ("red", RED)):
            result = {"type": "tool_result", "tool_use_id": "a", "content": [messages_part(image)]}
            asked = [*messages, {"role": "user", "content": [result, {"type": "text", "text": QUESTION}]}]
            reply = await sdk.messages.create(
                model=VLM.name, messages=asked, max_tokens=12, extra_body={"temperature": 0}
            )
            assert colour in reply.content[0].text.lower()


async def test_an_answer_and_a_forced_call_about_an_image_survive_a_broken_stream(prefill, decode):
    colour = {"type": "string", "enum": ["blue", "green", "red"]}
    schema = {"type": "object", "properties": {"colour": colour}, "required": ["colour"]}
    tools = [{"type": "function", "function": {"name": "report", "parameters": schema, "strict": True}}]
    fields = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "report"}}}
    messages = asking(GREEN)
    async with relayed(decode) as relay, gateway_before([prefill], [relay], models=[VLM]) as gateway:
        whole = await chat(gateway, messages, max_tokens=60, **fields)
        relay.cut_after = 6
        resumed = await chat(gateway, messages, max_tokens=60, **fields)
        relay.cut_after = 2
        plain = await chat(gateway, messages)
    assert plain.timings["migrations"] == 1 and "green" in said(plain).lower()
    assert resumed.timings["migrations"] == 1 and resumed.usage.prompt_tokens == whole.usage.prompt_tokens
    (call,), (again,) = (it.choices[0].message.tool_calls for it in (whole, resumed))
    # The model knows no tools, and in transformers too it takes the list's first colour.
    assert json.loads(call.function.arguments) == json.loads(again.function.arguments) == {"colour": "blue"}


async def test_a_typed_placeholder_stays_text(gateway):
    plain = await chat(gateway, asking(RED), max_tokens=1)
    content = [{"type": "text", "text": "<image>"}, *asking(RED)[0]["content"]]
    typed = await chat(
        gateway, [{"role": "user", "content": content}], max_tokens=1, n=2, temperature=1, seed=1
    )
    assert 3 <= typed.usage.prompt_tokens - plain.usage.prompt_tokens <= 5
    assert typed.timings["transferred_tokens"] == typed.usage.prompt_tokens


async def test_an_image_of_any_shape_and_mode_is_answered(gateway):
    for size, mode, kind in (((1, 1), "RGBA", "PNG"), ((600, 3), "P", "GIF"), ((3, 99), "L", "WEBP")):
        Image.new(mode, size).save(file := io.BytesIO(), kind)
        messages = [{"role": "user", "content": [chat_part(file.getvalue(), detail="low")]}]
        assert (await chat(gateway, messages, max_tokens=1)).usage.prompt_tokens > 3 * 64


async def test_damaged_and_overlong_images_get_400_and_harm_no_server(gateway, prefill, decode):
    png, jpeg = new("red"), new("red", kind="JPEG")
    bad_chunk = png.replace(png[png.index(b"IDAT") - 4 :][:4], (20).to_bytes(4), 1)
    for damaged in (png[: len(png) // 2], jpeg[: len(jpeg) // 2], bad_chunk):
        with pytest.raises(openai.BadRequestError, match=r"cannot use the image|the image is damaged"):
            await chat(gateway, asking(damaged))
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024 tokens"):
        await chat(gateway, asking(*[png] * 6))
    await gateway.connected(prefill=1, decode=1)
    assert not fallbacks(gateway) and not gateway.metric("tercet_gateway_migrations_total")
    await freed(prefill, decode)


async def test_a_refusal_by_decode_frees_prefills_blocks(prefill, decode):
    async with relayed(decode) as relay, gateway_before([prefill], [relay], models=[VLM]) as gateway:
        relay.on_request = lambda body: body | {"cache_salt": ""} if "token_ids" in body else body
        with pytest.raises(openai.BadRequestError, match="vLLM refused"):
            await chat(gateway, asking(RED))
        await freed(prefill, decode)


def test_a_server_fetches_no_url_for_anyone(decode):
    part = {"type": "image_url", "image_url": {"url": f"http://{decode.address}/health"}}
    body = {"model": VLM.name, "messages": [{"role": "user", "content": [part]}]}
    reply = http.post(f"http://{decode.address}/tokenize", json=body)
    assert reply.status_code == 400 and "allowed domains" in reply.text
