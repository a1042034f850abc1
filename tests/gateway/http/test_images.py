"""Images up to the worker: prompts, limits and faults, before doubles. Real answers are in tests_vllm."""

import asyncio
import base64
import io
import json
import random
import struct
import threading
import zlib
from contextlib import asynccontextmanager, suppress
from functools import cache

import pytest
from aiohttp import web
from PIL import ExifTags, Image, ImageOps
from tokenizers import AddedToken, Tokenizer

from gateway.clients.test_vllm import Double, answer, listening
from gateway.harness import eventually, gateway_inside, write_sentencepiece_model
from support.conversations import (
    APIS,
    CHAT,
    MESSAGES,
    PICTURE,
    RESPONSES,
    assistant,
    observing,
    request_for,
    result,
    system,
    user,
)
from support.pictures import chat_part, data_url, drawn, messages_part
from tercet_core.engines.vllm.identity import VllmIdentity
from tercet_core.settings.process import ModelSettings, StaticWorkers
from tercet_gateway.clients.vllm import client
from tercet_gateway.routing.query import RoutingQuery
from tercet_gateway.routing.worker_state import ServedModel, WorkerState
from tercet_gateway.serving import image_reader
from tercet_gateway.text import images
from tercet_gateway.text.conversation import ImageSource
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.tokenizer import ModelTokenizer
from tercet_gateway.types.images import PromptImage, with_padding, without_padding
from tercet_gateway.types.request import EngineRequest, ModelRevision, SamplingParams
from tercet_proto.keys import PAGE_TOKENS

TEMPLATE = """{% for m in messages %}[{{ m.role }}]
{%- if m.role != 'user' or m.content is string %}{{ '' + m.content }}{% else %}
{%- for part in m.content %}{{ '<see><pad></see>' if part.type == 'image' else part.text }}{% endfor %}
{%- endif %}</s>{% endfor %}[assistant]"""
"""Like many, it shows images only in the user's messages."""
SHOWN = "<see><pad></see>"
TOKENS = 40
RED = drawn()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its image tokens are not special, so the tokenizer alone would find them in a user's text."""
    folder = write_sentencepiece_model(tmp_path_factory.mktemp("vision"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(it, normalized=False) for it in ("<see>", "<pad>", "</see>")])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text()) | {"vocab_size": tokenizer.get_vocab_size()}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@cache
def vocabulary(folder):
    return ModelTokenizer(folder / "tokenizer.json")


async def vision(server, body):
    if "messages" in body:
        return web.json_response({"features": {"mm_placeholders": {"image": [{"length": TOKENS}]}}})
    return await answer(server, body.get("sampling_params", body))


def server_for(folder, reply=vision):
    return Double(reply, VllmIdentity(name="smol", source=str(folder), images=True))


@asynccontextmanager
async def gateway_before(folder, *servers):
    workers, model = (
        StaticWorkers(decode=[it.address for it in servers]),
        ModelSettings(name="smol", source=str(folder)),
    )
    async with listening(*servers), gateway_inside(workers, [model], engine="vllm") as gateway:
        await gateway.ready()
        yield gateway


@pytest.fixture
async def pool(folder):
    server = server_for(folder)
    async with gateway_before(folder, server) as gateway:
        yield gateway, server


def with_image(api, conversation):
    text = json.dumps(request_for(api, conversation))
    return json.loads(text.replace("AAAA", base64.b64encode(RED).decode()))


def ask(gateway, *parts, earlier=False, n=1):
    later = [{"role": "assistant", "content": "no"}, {"role": "user", "content": "so"}] if earlier else []
    messages = [{"role": "user", "content": list(parts)}, *later]
    return gateway.http.post(CHAT, json={"model": "smol", "messages": messages, "max_tokens": 1, "n": n})


def prompt(folder, body):
    return b"".join(map(vocabulary(folder).piece, body.get("token_ids") or body["prompt"])).decode()


def png_of_size(width, height):
    """Only its header is that large."""
    header = b"IHDR" + struct.pack(">II", width, height) + RED[24:29]
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


async def test_every_api_puts_each_image_in_its_place_and_counts_its_tokens(folder, pool):
    gateway, server = pool
    turns = [user("a", PICTURE, "b", "c"), assistant(calls=[("one", "x")]), result("one", "d", PICTURE)]
    turns += [assistant("e"), user(PICTURE), user("f")]
    prompts = set()
    for api in APIS:
        usage = (await gateway.http.post(api, json=with_image(api, turns))).json()["usage"]
        body = server.bodies[-1]
        assert [part["url"] for part in body["content_parts"]] == [data_url(RED)] * 3
        assert usage.get("prompt_tokens", usage.get("input_tokens")) == len(body["token_ids"]) + 3 * (
            TOKENS - 1
        )
        prompts.add(prompt(folder, body))
    (text,) = prompts
    assert f"[user]a{SHOWN}b\nc</s>" in text and f"d{SHOWN}" in text and f"[user]{SHOWN}\nf</s>" in text
    assert sum("messages" in body for body in server.bodies) == 1  # The count is remembered.
    counted = await gateway.http.post(f"{MESSAGES}/count_tokens", json=with_image(MESSAGES, turns))
    assert counted.json()["input_tokens"] == usage["input_tokens"]
    refused = await gateway.http.post(CHAT, json=with_image(CHAT, [system("g", PICTURE), user("h")]))
    assert refused.status_code == 400 and "images in the content of turns" in refused.text


@pytest.mark.parametrize(
    ("image", "between", "learned"),
    [
        ("<pad>", "", "<pad>"),
        ("</s><see>a<pad>", "</s>", "<see>a<pad>"),
        ("<picture>", "", None),
        ("", "", None),
    ],
)
def test_a_placeholder_is_the_added_tokens_that_only_an_image_brings(folder, image, between, learned):
    template = TEMPLATE.replace(SHOWN, image).replace("part.text", f"part.text + '{between}'")
    placeholder = ModelText(folder, "test", template).image_placeholder
    assert (placeholder and placeholder.text) == learned


async def test_no_text_becomes_a_placeholder(folder, pool):
    gateway, server = pool
    markers = {vocabulary(folder).token_id(it) for it in ("<see>", "<pad>", "</see>")}
    chance = random.Random(1)
    for _ in range(20):
        a, b = ("".join(chance.choices([SHOWN, "<pad>", "<see>", "<pa", "d>", "<"], k=4)) for _ in "ab")
        turns = [system(a), user(b, PICTURE, a), assistant(b, calls=[("one", a)]), result("one", a, b)]
        assert (await gateway.http.post(CHAT, json=with_image(CHAT, turns))).status_code == 200
        assert sum(token in markers for token in server.bodies[-1]["token_ids"]) == 3


async def test_an_image_that_is_not_inline_is_refused_now_and_left_out_later(folder, pool):
    gateway, server = pool
    url = f"http://{server.address}/picture.png"
    parts = [
        {"type": "image_url", "image_url": {"url": it}} for it in (url, "file:///a.png", f"{url}?;base64,AA")
    ]
    asked = [(CHAT, "messages", part) for part in parts]
    asked += [(RESPONSES, "input", {"type": "input_image", name: url}) for name in ("image_url", "file_id")]
    asked += [
        (MESSAGES, "messages", {"type": "image", "source": {"type": kind, name: url}})
        for kind, name in (("url", "url"), ("file", "file_id"))
    ]
    for api, field, part in asked:
        body = request_for(api, [user("a")]) | {field: [{"role": "user", "content": [part]}]}
        reply = await gateway.http.post(api, json=body)
        assert reply.status_code == 400 and "no URL or file id is fetched" in reply.text
    assert not server.bodies
    reply = await ask(gateway, parts[0], earlier=True)
    assert "messages[0].content is left out: no URL" in reply.headers["X-Tercet-Warning"]
    assert "[image left out" in prompt(folder, server.bodies[0]) and url not in json.dumps(server.bodies)


async def test_what_is_past_a_limit_or_no_image_reaches_no_worker(pool):
    gateway, server = pool
    large = chat_part(png_of_size(8000, 8000))
    for parts, message in [
        ([chat_part(RED)] * 101, "at most 100 images"),
        ([chat_part(RED + bytes(images.MAX_IMAGE_BYTES))], "over 10 MiB"),
        ([chat_part(png_of_size(8001, 8000))], "over 64,000,000 pixels"),
        ([chat_part(png_of_size(2**30, 2**30))], "over 64,000,000 pixels"),
        ([large] * 3, "may have 128,000,000 pixels"),
        ([chat_part(drawn(kind="BMP"))], "not PNG, JPEG, GIF or WebP"),
        ([chat_part(b"")], "damaged"),
        ([{"type": "image_url", "image_url": "data:image/png;base64,é!"}], "not valid base64"),
        ([chat_part(RED, detail=[])], "detail must be"),
        ([{"type": "input_audio"}], "reads only text, and images"),
    ]:
        reply = await ask(gateway, *parts)
        assert reply.status_code == 400 and message in reply.json()["error"]["message"]
    for part in (chat_part(png_of_size(1024, 1024)), chat_part(RED + bytes(1 << 19))):
        assert "images, times n, may have" in (await ask(gateway, part, n=128)).json()["error"]["message"]
    part = messages_part(RED) | {"transformations": {"oversized_image": "error"}}
    body = request_for(MESSAGES, [user("a")]) | {"messages": [{"role": "user", "content": [part]}]}
    assert "oversized_image" in (await gateway.http.post(MESSAGES, json=body)).json()["error"]["message"]
    assert not server.bodies


async def test_the_context_counts_the_images_tokens(pool):
    gateway, server = pool
    assert (await ask(gateway, *[chat_part(RED)] * 11)).status_code == 200
    for parts in ([chat_part(RED)] * 12, [chat_part(drawn(mark=it + 1)) for it in range(100)]):
        assert (await ask(gateway, *parts)).json()["error"]["code"] == "context_length_exceeded"
    assert len(server.bodies) < 20


def failing_to_count(status):
    async def reply(server, body):
        error = web.json_response({"error": {"message": "it broke"}}, status=status)
        return error if "messages" in body else await vision(server, body)

    return reply


@pytest.mark.parametrize(
    ("status", "data", "message"),
    [(400, RED, "it broke")]
    + [(500, drawn(kind=kind)[:-99], "is damaged") for kind in ("PNG", "JPEG", "GIF")],
    ids=["refused", "PNG", "JPEG", "GIF"],
)
async def test_an_image_that_is_refused_or_damaged_is_the_clients_fault(folder, status, data, message):
    async with gateway_before(folder, server := server_for(folder, failing_to_count(status))) as gateway:
        reply = await ask(gateway, chat_part(data))
        assert reply.status_code == 400 and message in reply.text and len(server.bodies) == 1
        assert message in (await ask(gateway, chat_part(data), earlier=True)).headers["X-Tercet-Warning"]


@pytest.mark.parametrize("status", [500, 503, 200])
async def test_a_servers_failure_on_a_good_image_is_never_blamed_on_the_request(folder, status, monkeypatch):
    monkeypatch.setattr(client, "_HEALTH_LAG_SECONDS", 0)
    async with gateway_before(folder, server_for(folder, failing_to_count(status))) as gateway:
        for earlier in (False, True):
            reply = await ask(gateway, chat_part(RED), earlier=earlier)
            assert (reply.status_code, reply.json()["error"]["code"]) == (502, "worker_failed")
    async with gateway_before(
        folder, server_for(folder, failing_to_count(status)), server_for(folder)
    ) as gateway:
        await gateway.connected(decode=2)
        for mark in range(6):
            assert (await ask(gateway, chat_part(drawn(mark=mark)))).status_code == 200


async def test_an_image_waits_for_a_server_and_outlives_the_one_that_was_counting_it(folder):
    async def die_once(server, body):
        if len(server.bodies) == 1:
            server.state = "dead"
            return web.json_response({"error": {"message": "the engine died"}}, status=500)
        return await vision(server, body)

    async with gateway_before(folder, server := server_for(folder, die_once)) as gateway:
        asking = asyncio.create_task(ask(gateway, chat_part(RED)))
        await eventually(lambda: gateway.metric("tercet_gateway_queued_requests"), "it to wake the pool")
        server.state = "well"
        assert (await asking).status_code == 200 and server.bodies[-1]["content_parts"]


async def test_a_worker_that_takes_no_images_gets_none_whatever_the_template(folder):
    async with observing(folder) as post:
        refused = await post(CHAT, with_image(CHAT, [user(PICTURE)]))
        assert "this model reads only text" in refused.error["message"]
        earlier = await post(CHAT, with_image(CHAT, [user(PICTURE), assistant("no"), user("so")]))
        assert "[image left out" in earlier.prompt


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_each_format_is_named_by_its_header_and_shrunk_for_low_detail(kind):
    url = data_url(data := drawn(size=(1024, 256), kind=kind))
    assert images.read_image(ImageSource(url), "a").data_url == url.replace("png", kind.lower(), 1)
    low = images.read_image(ImageSource(url, "low"), "a").data_url
    picture = Image.open(io.BytesIO(base64.b64decode(low.partition(",")[2]))).convert("RGB")
    assert picture.size == (512, 128) and picture.getpixel((256, 64)) == pytest.approx((255, 0, 0), abs=8)
    chance = random.Random(kind)
    for _ in range(50):  # Damage is either found, or left to the worker.
        damaged = bytearray(data[: chance.randrange(1, len(data))])
        damaged[chance.randrange(min(len(damaged), 64))] = chance.randrange(256)
        with suppress(images.ImageError):
            source = ImageSource(data_url(damaged), chance.choice(["low", "auto"]))
            assert images.read_image(source, "a").pixels > 0


def saved(mode, colour, kind="PNG", **options):
    Image.new(mode, (600, 60), colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def seen(url):
    """The size and a pixel of an image that is loaded as vLLM does: upright, on white, in RGB."""
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))))
    flat = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.size, flat.getpixel((9, 9))[:3]


@pytest.mark.parametrize("detail", ["auto", "low"])
@pytest.mark.parametrize(
    ("data", "colour"),
    [
        pytest.param(saved("I;16", 80 * 257), (80, 80, 80), id="16 bits"),
        pytest.param(saved("1", 0), (0, 0, 0), id="1 bit"),
        pytest.param(saved("LA", (0, 0)), (255, 255, 255), id="alpha"),
        pytest.param(saved("RGB", (9, 9, 9), transparency=(9, 9, 9)), (255, 255, 255), id="colour key"),
        pytest.param(saved("CMYK", (0, 255, 255, 0), "JPEG"), (255, 0, 0), id="CMYK"),
        pytest.param(saved("RGB", "red", "JPEG", icc_profile=bytes(2 << 20)), (255, 0, 0), id="profile"),
    ],
)
def test_a_worker_sees_the_colours_that_a_viewer_shows(data, colour, detail):
    _, pixel = seen(images.read_image(ImageSource(data_url(data), detail), "a").data_url)
    assert pixel == pytest.approx(colour, abs=3)


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("I;16", "PNG")])
@pytest.mark.parametrize(("detail", "size"), [("auto", (60, 600)), ("low", (51, 512))])
def test_a_worker_sees_a_photo_upright(mode, kind, detail, size):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    source = ImageSource(data_url(saved(mode, 0, kind, exif=exif)), detail)
    assert seen(images.read_image(source, "a").data_url)[0] == size


async def test_an_unknown_detail_is_refused_now_and_fails_no_later_turn(pool):
    gateway, _ = pool
    for detail in ("medium", ["low"]):
        refused = await ask(gateway, part := chat_part(RED, detail=detail))
        assert refused.status_code == 400 and "detail must be" in refused.text
        assert (await ask(gateway, part, earlier=True)).status_code == 200


def test_base64_may_be_wrapped_indented_or_unpadded():
    for data in (RED, RED + b"1", RED + b"12"):
        wrapped = base64.encodebytes(data).decode()
        for text in (wrapped, wrapped.replace("\n", "\r\n\t "), wrapped.rstrip("=\n")):
            read = images.read_image(ImageSource(f"data:image/png;base64,{text}"), "a")
            assert read.data_url == data_url(data)


async def test_slow_images_leave_threads_for_other_requests_text(pool, monkeypatch):
    (gateway, _), done, resolving = pool, threading.Event(), []
    monkeypatch.setattr(image_reader, "read_image", lambda *it: done.wait() and images.read_image(*it))
    read = image_reader.ImageReader._read
    monkeypatch.setattr(image_reader.ImageReader, "_read", lambda *it: resolving.append(it) or read(*it))
    asking = asyncio.gather(*(ask(gateway, chat_part(RED)) for _ in range(8)))
    try:
        await eventually(lambda: len(resolving) == 8, "all to wait for their images")
        assert (await gateway.http.post("/tokenize", json={"prompt": "so"}, timeout=20)).status_code == 200
    finally:
        done.set()
    assert {reply.status_code for reply in await asking} == {200}


async def test_an_image_is_counted_again_when_the_servers_settings_change(pool):
    gateway, server = pool

    async def times_counted():
        assert (await ask(gateway, chat_part(RED))).status_code == 200
        return sum("messages" in body for body in server.bodies)

    assert [await times_counted(), await times_counted()] == [1, 1]
    identity = VllmIdentity.from_name(server.cards[1]["id"])
    server.cards[1]["id"] = identity.model_copy(update={"pairing": "other"}).to_name()
    server.state = "dead"
    await gateway.connected(decode=0)
    server.state = "well"
    assert await times_counted() == 2


def test_routes_share_pages_up_to_the_first_image_that_differs():
    revision, chance = ModelRevision("a/b", None), random.Random(2)
    worker = WorkerState("decode", "", "", {"m": ServedModel(revision, b"weights", 4096)})

    def keys(tokens, data, count):
        image = PromptImage(images.read_image(ImageSource(data_url(data)), "a"), count)
        padded = with_padding(tokens, 7, [image])
        assert without_padding(padded) == tokens and len(padded) == len(tokens) + count - 1
        return RoutingQuery(EngineRequest("m", revision, "a", padded, SamplingParams(0))).keys_on(worker)

    for mark in range(1, 30):
        before, count = chance.randrange(100), chance.randrange(2, 100)
        tokens = [1] * before + [7] + [2] * 70
        ours, other = keys(tokens, RED, count), keys(tokens, drawn(mark=mark), count)
        assert len(set(ours) & set(other)) == before // PAGE_TOKENS
        assert keys([*tokens, *[3] * 50], RED, count)[: len(ours)] == ours


def test_tenants_share_no_image():
    assert len({images.read_image(ImageSource(data_url(RED)), tenant).digest for tenant in "ab"}) == 2
