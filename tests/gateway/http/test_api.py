"""The official client against a real pool with the real model."""

import json
import math
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest
from tokenizers import Tokenizer

from gateway.harness import QUESTION, client_of, events, http, tokens, wait_idle
from support.processes import SMOL, running_pool, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
END_OF_TURN = 2
STORY = "Once upon a time"


@pytest.fixture(scope="module")
def pool():
    with running_pool() as pool:
        yield pool


@pytest.fixture(scope="module")
def client(pool):
    return client_of(pool.gateway)


@pytest.fixture(scope="module")
def chat(client):
    defaults = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    return lambda **fields: client.chat.completions.create(**(defaults | fields))


@pytest.fixture(scope="module")
def complete(client):
    defaults = {"model": "smol", "prompt": STORY, "temperature": 0, "max_tokens": 6}
    return lambda **fields: client.completions.create(**(defaults | fields))


def streamed(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def computed(pool):
    return sum(w.metric("tercet_worker_tokens_total", kind="computed") for w in pool.prefill + pool.decode)


def test_models(client):
    assert [model.id for model in client.models.list()] == ["smol"]
    assert client.models.retrieve("smol").object == "model"


def test_the_listed_context_is_the_one_that_is_enforced(client):
    context = client.models.list().data[0].max_model_len
    assert client.models.retrieve("smol").max_model_len == context
    with pytest.raises(openai.BadRequestError, match=f"context length is {context} "):
        client.completions.create(model="smol", prompt=[5] * context)


def test_a_streamed_answer_is_the_whole_one_in_pieces(chat):
    whole, chunks = chat(), list(chat(stream=True, stream_options={"include_usage": True}))
    assert whole.choices[0].message.content == streamed(chunks) == "The capital of France is Paris."
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[:-1]] == [None] * (len(chunks) - 2) + ["stop"]
    assert [chunk.usage for chunk in chunks[:-1]] == [None] * (len(chunks) - 1)
    assert chunks[-1].choices == []
    assert chunks[-1].usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    assert len({chunk.id for chunk in chunks}) == 1


@pytest.mark.parametrize("include_usage", [False, True])
def test_a_stream_ends_with_timings_and_the_marker(pool, include_usage):
    body = {"model": "smol", "prompt": STORY, "max_tokens": 2, "n": 2, "stream": True, "ignore_eos": True}
    reply = http.post(
        f"{pool.gateway.url}/v1/completions", json=body | {"stream_options": {"include_usage": include_usage}}
    )
    *chunks, marker = events(reply.text)
    assert (reply.headers["content-type"], marker) == ("text/event-stream", "[DONE]")
    assert ["timings" in chunk for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert sorted(c["index"] for chunk in chunks for c in chunk["choices"] if c["finish_reason"]) == [0, 1]
    timings = chunks[-1]["timings"]
    assert set(timings) == {"queue_ms", "ttft_ms", "tpot_ms", "transferred_tokens", "migrations"}
    assert 0 < timings["queue_ms"] < timings["ttft_ms"]


def test_transferred_tokens_are_not_cached_tokens(complete):
    cold, warm, short = (
        complete(prompt=prompt, max_tokens=2) for prompt in (tokens(70, 1), tokens(70, 1), tokens(32, 2))
    )
    found = [
        (r.usage.prompt_tokens_details.cached_tokens, r.timings["transferred_tokens"])
        for r in (cold, warm, short)
    ]
    assert found == [(0, 64), (64, 0), (0, 0)]
    assert (cold.usage.prompt_tokens, cold.choices[0].text) == (70, warm.choices[0].text)


@pytest.mark.parametrize("limit", ["max_tokens", "max_completion_tokens"])
def test_the_first_token_is_like_any_other(chat, limit):
    reply = chat(**{"max_tokens": None, limit: 1}, logprobs=True)
    choice = reply.choices[0]
    assert (choice.message.content, choice.finish_reason, reply.usage.completion_tokens) == (
        "The",
        "length",
        1,
    )
    assert [entry.token for entry in choice.logprobs.content] == ["The"]


@pytest.mark.parametrize("ending", [{"logit_bias": {END_OF_TURN: 100}}, {"stop": "The"}])
def test_the_first_token_can_end_the_answer(chat, ending):
    reply = chat(**ending)
    choice = reply.choices[0]
    assert (choice.message.content, choice.finish_reason, reply.usage.completion_tokens) == ("", "stop", 1)


def test_ignore_eos_runs_to_the_limit(chat):
    reply = chat(logit_bias={END_OF_TURN: 100}, max_tokens=3, extra_body={"ignore_eos": True})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)


@pytest.mark.parametrize(
    ("stop", "text"), [(["al of Fr", "zzz"], "The capit"), (["Paris.!"], "The capital of France is Paris.")]
)
def test_stop_strings_span_tokens(chat, stop, text):
    assert chat(stop=stop).choices[0].message.content == streamed(chat(stop=stop, stream=True)) == text


def test_a_stop_string_stops_the_worker(pool, complete):
    before = computed(pool)
    reply = complete(stop=" ", max_tokens=4000, extra_body={"ignore_eos": True})
    assert reply.choices[0].finish_reason == "stop"
    wait_idle(*pool.decode)
    assert computed(pool) - before < 1000


def test_characters_that_span_tokens_are_streamed_whole(complete):
    prompt = "🦜🦜🦜🦜🦜🦜"
    whole = complete(prompt=prompt, logprobs=0).choices[0]
    assert "🦜" in whole.text and len(whole.logprobs.tokens) > len(whole.text)
    assert "".join(chunk.choices[0].text for chunk in complete(prompt=prompt, stream=True)) == whole.text


def test_choices_differ_share_the_prompt_and_repeat_with_a_seed(pool, complete):
    fields = {"prompt": tokens(66, 3), "temperature": 1.5, "seed": -7, "extra_body": {"ignore_eos": True}}
    before = computed(pool)
    first = complete(n=3, **fields)
    assert computed(pool) - before == 64 + 3 * (2 + 5)
    texts = [choice.text for choice in first.choices]
    assert [choice.index for choice in first.choices] == [0, 1, 2] and len(set(texts)) == 3
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (66, 18)
    assert [choice.text for choice in complete(n=2, **fields).choices] == texts[:2]
    assert complete(**fields | {"seed": 8}).choices[0].text != texts[0]


def test_requests_without_a_seed_differ(complete):
    assert complete(temperature=2).choices[0].text != complete(temperature=2).choices[0].text


def test_several_prompts(complete):
    prompts = [STORY, "One, two, three,"]
    alone = [complete(prompt=prompt, max_tokens=2).choices[0].text for prompt in prompts]
    together = complete(prompt=prompts, n=2, max_tokens=2)
    assert [choice.text for choice in together.choices] == [alone[0], alone[0], alone[1], alone[1]]


@pytest.mark.parametrize("prompts", [[STORY, "<|im_start|>é🦜"], [[6403, 1980], [1, 2756]]])
def test_echo_puts_each_prompt_before_its_choices(complete, text_folders, prompts):
    decode = Tokenizer.from_file(str(text_folders["byte-level"] / "tokenizer.json")).decode
    texts = [it if isinstance(it, str) else decode(it, skip_special_tokens=False) for it in prompts]
    fields = {"prompt": prompts, "n": 2, "max_tokens": 2, "stop": "upon"}
    plain, echoed = complete(**fields), complete(**fields, echo=True)
    expected = [texts[choice.index // 2] + choice.text for choice in plain.choices]
    assert [choice.text for choice in echoed.choices] == expected
    assert echoed.usage.total_tokens == plain.usage.total_tokens
    pieces = [chunk.choices[0] for chunk in complete(**fields, echo=True, stream=True)]
    assert ["".join(it.text for it in pieces if it.index == index) for index in range(4)] == expected


def test_echo_gives_a_prompt_the_scores_that_its_tokens_had_as_output(complete, text_folders):
    """It is long enough for a handoff, and cached by the time that it is scored."""
    tokenizer = Tokenizer.from_file(str(text_folders["byte-level"] / "tokenizer.json"))
    start = tokens(130, 11)
    written = complete(prompt=start, logprobs=2).choices[0]
    prompt = start + [tokenizer.encode(token).ids[0] for token in written.logprobs.tokens]
    reply = complete(prompt=prompt, echo=True, logprobs=2, max_tokens=0)
    scores = reply.choices[0].logprobs
    assert scores.token_logprobs[130:] == written.logprobs.token_logprobs
    assert scores.top_logprobs[130:] == written.logprobs.top_logprobs
    assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (None, None, 136)
    assert (reply.usage.prompt_tokens_details.cached_tokens, reply.timings["transferred_tokens"]) == (0, 0)


def test_a_prompt_that_fills_the_context_is_echoed_and_scored_as_one_with_room(complete):
    prompt, fields = tokens(40, 12), {"echo": True, "max_tokens": 0, "n": 2, "logit_bias": {7: 100}}
    with running_pool([SMOL.model_copy(update={"max_context": 40})], prefill=0) as small:
        create = partial(client_of(small.gateway).completions.create, model="smol", prompt=prompt)
        for logprobs in (None, 2):
            full, roomy = (
                create(**fields, logprobs=logprobs),
                complete(prompt=prompt, **fields, logprobs=logprobs),
            )
            assert full.choices == roomy.choices and full.usage.total_tokens == 40
        for more in ({"max_tokens": 1}, {"prompt": [*prompt, 5]}):
            with pytest.raises(openai.BadRequestError, match="maximum context length is 40"):
                create(**fields | more)


def test_a_scored_echo_is_the_same_when_streamed(complete):
    prompts = ['é🦜 "logprobs":null <|im_end|>' + " a" * 130, "Hi", STORY]
    fields = {"prompt": prompts, "n": 2, "max_tokens": 2, "echo": True, "logprobs": 1}
    whole = complete(**fields).choices
    pieces = [chunk.choices[0] for chunk in complete(**fields, stream=True)]
    assert list(dict.fromkeys(piece.index for piece in pieces)) == list(range(6))
    for choice in whole:
        own, scores = [piece for piece in pieces if piece.index == choice.index], choice.logprobs
        assert choice.text.startswith(prompts[choice.index // 2])
        assert "".join(piece.text for piece in own) == choice.text
        for name, values in scores:
            assert [it for piece in own if piece.logprobs for it in getattr(piece.logprobs, name)] == values
        for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
            assert choice.text.startswith(token, offset) or "\\x" in token


@pytest.mark.parametrize("ending", [{"logit_bias": {END_OF_TURN: 100}}, {"stop": ","}])
def test_a_scored_echo_has_an_entry_for_the_token_that_ends_it(complete, ending):
    """lm-evaluation-harness asks for one token, and drops the last entry."""
    (choice,) = complete(echo=True, logprobs=1, max_tokens=1, **ending).choices
    assert (choice.text, choice.finish_reason, len(choice.logprobs.tokens)) == (STORY, "stop", 5)


@pytest.mark.parametrize("fields", [{"prompt": [5] * 400, "n": 128}, {"prompt": [[5] * 400] * 128}])
def test_too_many_scores_are_refused(complete, fields):
    with pytest.raises(openai.BadRequestError, match="times logprobs") as raised:
        complete(echo=True, logprobs=20, **fields)
    assert raised.value.param == "logprobs"


def test_a_completion_of_no_tokens_still_reads_its_prompt(complete):
    reply = complete(prompt=tokens(40, 4), max_tokens=0, n=2)
    assert [(it.text, it.finish_reason) for it in reply.choices] == [("", "length")] * 2
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (40, 0)
    assert complete(prompt=tokens(40, 4), max_tokens=1).usage.prompt_tokens_details.cached_tokens == 32
    assert complete(max_tokens=0, echo=True).choices[0].text == STORY


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1}])
def test_each_filter_can_leave_only_the_likeliest_token(complete, narrowing):
    assert complete(temperature=2, extra_body=narrowing).choices[0].text == complete().choices[0].text


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": -2}, {"frequency_penalty": -2}, {"repetition_penalty": 0.5}]
)
def test_each_penalty_changes_the_answer(complete, penalty):
    fields = {"prompt": "Colours: red, green,", "max_tokens": 8}
    assert complete(**fields, extra_body=penalty).choices[0].text != complete(**fields).choices[0].text


def test_chat_logprobs_are_the_models_own(chat):
    choice = chat(logprobs=True, top_logprobs=3).choices[0]
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    for entry in entries:
        assert (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob) == (entry.token, entry.logprob)
        assert (
            len(entry.top_logprobs) == 3 and sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1.001
        )
    chunks = chat(logprobs=True, top_logprobs=3, stream=True)
    assert [
        entry for c in chunks if c.choices[0].logprobs for entry in c.choices[0].logprobs.content
    ] == entries
    forced = chat(logprobs=True, top_logprobs=3, temperature=0.3, logit_bias={500: 100}, max_tokens=1)
    first = forced.choices[0].logprobs.content[0]
    assert first.top_logprobs == entries[0].top_logprobs and first.logprob < -5


def test_completion_logprobs(complete):
    choice = complete(logprobs=2).choices[0]
    scores = choice.logprobs
    assert scores.text_offset == [len("".join(scores.tokens[:count])) for count in range(6)]
    assert "".join(scores.tokens) == choice.text
    assert [max(top.values()) for top in scores.top_logprobs] == scores.token_logprobs


def test_other_spellings_of_a_request_give_the_same_answer(pool):
    def answer(role, content, **fields):
        history = [
            {"role": role, "content": content("Be brief.")},
            {"role": "user", "content": content("Hi")},
        ]
        history += [{"role": "assistant", "content": content("Hello"), **fields.pop("extras", {})}, *QUESTION]
        body = {"model": "smol", "messages": history, "temperature": 0, "max_tokens": 2, "logprobs": True}
        return http.post(f"{pool.gateway.url}/v1/chat/completions", json=body | fields).json()["choices"]

    nulls = dict.fromkeys(
        ["n", "stop", "seed", "top_p", "tools", "stream", "stream_options", "logit_bias", "novel"]
    )
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "u", "n": 1.0}
    plain = answer("system", str)
    assert answer("developer", lambda text: [{"type": "text", "text": text}]) == plain
    assert (
        answer("system", str, extras={"tool_calls": None, "refusal": None, "annotations": []}, **nulls)
        == plain
    )
    assert answer("system", str, top_k=-1, stop="", **neutral) == plain


def test_concurrent_requests_with_one_id_get_their_own_answers(complete):
    def ask(salt):
        headers = {"X-Request-Id": "same", "X-Prefiller-Host-Port": "not-an-address"}
        return complete(prompt=tokens(34, salt), max_tokens=3, logprobs=0, extra_headers=headers).choices

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(ask, range(10, 14)))
    assert together == [ask(salt) for salt in range(10, 14)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_a_client_that_leaves_stops_the_work(pool, stream, stage):
    prompt = tokens(4000 if stage == "prefill" else 2, 20 + stream)
    body = json.dumps(
        {"model": "smol", "prompt": prompt, "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    )
    before = computed(pool)
    with socket.create_connection(("127.0.0.1", pool.gateway.settings.port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        busy = getattr(pool, stage)[0]
        wait_until(lambda: busy.metric("tercet_worker_sequences", state="running"), "the work to begin")
    wait_idle(*pool.prefill, *pool.decode)
    assert computed(pool) - before < 3000
    assert pool.gateway.metric("tercet_gateway_active_requests") == 0


def test_metrics_count_a_request(pool, complete):
    expected = {
        ("gen_ai_server_request_duration_seconds_count", ("error_type", "")): 1,
        ("gen_ai_server_time_to_first_token_seconds_count", ("gen_ai_operation_name", "text_completion")): 1,
        ("gen_ai_server_time_per_output_token_seconds_count", ("gen_ai_request_model", "smol")): 1,
        ("tercet_gateway_tokens_total", ("kind", "prompt")): 70,
        ("tercet_gateway_tokens_total", ("kind", "transferred")): 64,
        ("tercet_gateway_tokens_total", ("kind", "cached")): 0,
        ("tercet_gateway_tokens_total", ("kind", "output")): 4,
        ("tercet_gateway_token_gap_seconds_count", ("model", "smol")): 3,
    }

    def read():
        return {(name, label): pool.gateway.metric(name, **dict([label])) for name, label in expected}

    before = read()
    complete(prompt=tokens(70, 30), max_tokens=4, extra_body={"ignore_eos": True})
    assert {key: value - before[key] for key, value in read().items()} == expected
    assert http.get(f"{pool.gateway.url}/metrics").status_code == 404
