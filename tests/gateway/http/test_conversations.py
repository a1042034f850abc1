"""What becomes of a client's history, on each of the three chat APIs."""

import random
import re

import pytest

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
from support.tool_models import FAMILIES, write_family
from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.normalise import normalise

TURNS = """{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}
{{ raise_exception('take turns') if (m.role == 'user') != (loop.index0 is even) else '' }}{% endfor %}"""
SYSTEM_FIRST = "{{ raise_exception('too late') if messages[1:] | selectattr('role', 'eq', 'system') | list }}"
NO_SYSTEM = "{{ raise_exception('no such role') if messages[0].role == 'system' }}"
PLAIN = FAMILIES["built-in"][0]
TEMPLATES = {
    "lenient": ("built-in", PLAIN),
    "strict": ("built-in", TURNS + SYSTEM_FIRST + PLAIN),
    "refuses system": ("built-in", TURNS + NO_SYSTEM + PLAIN),
    "drops system": ("built-in", PLAIN.replace("in messages", "in messages if message.role != 'system'")),
    "qwen3": ("qwen3", SYSTEM_FIRST + FAMILIES["qwen3"][0]),
    "llama": ("llama", FAMILIES["llama"][0]),
    "mistral": ("mistral", TURNS + FAMILIES["mistral"][0]),
}


@pytest.fixture
async def post(tmp_path):
    async with observing(write_family(tmp_path, "qwen3")) as post:
        yield post


async def prompt_of(post, *conversation):
    """The one prompt that all the APIs make of it."""
    seen = [await post(api, request_for(api, conversation)) for api in APIS]
    assert [it.reply.status_code for it in seen] == [200] * 3, [it.reply.text for it in seen]
    assert seen[0].start.prompt == seen[1].start.prompt == seen[2].start.prompt
    return seen[0].prompt


def any_conversation(chance):
    """Each of its texts is a word of its own, such as `w12.`."""
    words = (f"w{number}." for number in range(1000))
    conversation = []
    for _ in range(chance.randrange(9)):
        parts = [next(words) for _ in range(chance.randint(1, 2))]
        calls = [(chance.choice("abc"), next(words)) for _ in range(chance.randint(1, 3))]
        conversation += chance.choice(
            [
                [user(*parts)],
                [user(*parts, PICTURE), assistant(next(words))],
                [system(*parts)],
                [assistant(*parts, reasoning=chance.choice(["", "Hm."]))],
                [assistant(*parts[1:], calls=calls)],
                [assistant(calls=calls), *(result(it, next(words)) for it, _ in reversed(calls))],
                [result(chance.choice("abcd"), *parts, *[PICTURE] * chance.randrange(2))],
            ]
        )
    return [*conversation, user(next(words))]


@pytest.mark.parametrize("name", TEMPLATES)
async def test_any_conversation_gives_one_prompt_on_every_api_and_loses_no_text(tmp_path, name):
    (family, template), chance = TEMPLATES[name], random.Random(name)
    async with observing(write_family(tmp_path, family), template) as post:
        for _ in range(20):
            conversation = any_conversation(chance)
            shown = re.findall(r"w\d+\.", await prompt_of(post, *conversation))
            assert sorted(shown) == sorted(re.findall(r"w\d+\.", repr(conversation))), conversation


@pytest.mark.parametrize("name", ["strict", "refuses system", "drops system", "mistral"])
async def test_a_strict_template_takes_what_clients_send(tmp_path, name):
    family, template = TEMPLATES[name]
    async with observing(write_family(tmp_path, family), template) as post:
        merged = await prompt_of(post, user("The bus leaves at six.\n\nWhen does it leave?"))
        assert await prompt_of(post, user("The bus leaves at six."), user("When does it leave?")) == merged
        assert await prompt_of(post, user("The bus leaves at six."), system("When does it leave?")) == merged
        greeted = await prompt_of(post, system("Be kind."), assistant("Welcome!"), user("Thanks."))
        assert all(text in greeted for text in ("Be kind.", "Welcome!", "Thanks."))
        assert "Be kind." in await prompt_of(post, system("Be kind."))


async def test_a_result_belongs_to_the_call_that_its_id_names(post):
    asked = user("How tall are the oak and the elm?"), assistant(calls=[("1", "oak"), ("2", "elm")])
    oak, elm = result("1", "31 m"), result("2", "18 m")
    in_order = await prompt_of(post, *asked, oak, elm)
    assert in_order.index("31 m") < in_order.index("18 m")
    for results in ([elm, oak], [elm, oak, elm]):
        assert await prompt_of(post, *asked, *results) == in_order
    late = await prompt_of(post, *asked, elm, user("Hurry."), oak)
    assert late == await prompt_of(post, *asked, oak, elm, user("Hurry."))
    again = assistant(calls=[("2", "ash"), ("1", "yew")]), result("1", "9 m"), result("2", "24 m")
    reused = await prompt_of(post, *asked, elm, oak, *again)
    assert re.findall(r"\d+ m", reused) == ["31 m", "18 m", "24 m", "9 m"]


@pytest.mark.parametrize("api", APIS)
async def test_a_missing_or_stray_result_takes_no_other_calls_place(post, api):
    calls = assistant(calls=[("1", "oak"), ("2", "elm")])
    seen = await post(api, request_for(api, [user("Go."), calls, result("9", "Stray."), result("2", "18 m")]))
    results = re.findall(r"<tool_response>\n(.*)\n", seen.prompt)
    assert results == ["[this call has no result]", "18 m", "Stray."]
    assert "'1' has no results" in seen.warning and "'9' answers no call" in seen.warning


def test_results_without_ids_answer_the_open_calls_by_name_and_then_in_order():
    calls = tuple(ToolCall(str(number), name, {}) for number, name in enumerate("abab"))
    given = [("third", None, "a"), ("second", None, None), ("first", "0", None), ("fourth", None, "b")]
    results = [ChatMessage("tool", (text,), call_id=call_id, name=name) for text, call_id, name in given]
    warnings = []
    _, *paired = normalise([ChatMessage("assistant", tool_calls=calls), *results], warnings)
    assert ([it.text for it in paired], warnings) == (["first", "second", "third", "fourth"], [])


@pytest.mark.parametrize(
    "spelling",
    [
        {"reasoning": "Blue it is."},
        {"reasoning_content": "Blue it is."},
        {"reasoning": "Blue it is.", "reasoning_content": "Blue it is."},
        {"thinking": "Blue it is."},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Blue it is.", "signature": "x"}]},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Blue it is."}, {"data": "sealed"}]},
        {"content": [{"type": "thinking", "thinking": "Blue it is."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Blue it is."}]}]},
        {"content": [{"type": "reasoning", "text": "Blue it is."}, {"type": "redacted_thinking"}]},
    ],
)
async def test_earlier_reasoning_reaches_the_template_in_any_spelling(post, spelling):
    conversation = [user("Pick a colour."), assistant("Picked.", reasoning="Blue it is."), user("Which?")]
    body = request_for(CHAT, conversation)
    content = [*spelling.get("content", ()), {"type": "text", "text": "Picked."}]
    body["messages"][1] = {"role": "assistant", **spelling, "content": content}
    assert "<think>Blue it is.</think>Picked." in (await post(CHAT, body)).prompt


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
async def test_a_template_finds_earlier_reasoning_under_the_name_that_it_uses(tmp_path, key):
    template = f"{{% for m in messages %}}({{{{ m.{key} }}}}){{{{ m.content }}}}{{% endfor %}}"
    async with observing(write_family(tmp_path, "qwen3"), template) as post:
        assert await prompt_of(post, user("a"), assistant("c", reasoning="b"), user("d")) == "()a(b)c()d"


@pytest.mark.parametrize("api", APIS)
async def test_an_attachment_is_refused_in_the_current_turn_and_becomes_a_note_after_it(post, api):
    shown = user("My ticket.", PICTURE)
    for after in ([], [user("Read it.")], [system("Be brief.")], [assistant("It says")]):
        error = (await post(api, request_for(api, [user("Hi."), assistant("Hi."), shown, *after]))).error
        assert "[2].content" in error["param"] and "image" in error["message"]
    from_tool = [user("Go."), assistant(calls=[("1", "ticket")]), result("1", "My ticket.", PICTURE)]
    for conversation in ([shown, assistant("I cannot see it."), user("Name a tree.")], from_tool):
        seen = await post(api, request_for(api, conversation))
        assert "My ticket.\n[image left out" in seen.prompt and "not text are left out" in seen.warning


def with_added_fields(api, conversation, at, **fields):
    body = request_for(api, conversation)
    body["input" if api == RESPONSES else "messages"][at] |= fields
    return body


@pytest.mark.parametrize("api", APIS)
async def test_a_field_that_a_client_adds_to_a_message_is_never_dropped_in_silence(post, api):
    async def added(at, **fields):
        return await post(
            api, with_added_fields(api, [user("Go."), assistant("Gone."), user("On.")], at, **fields)
        )

    usual = await added(1)
    assert (await added(1, annotations=[], id="m", images=[], partial=False)).warning == usual.warning
    assert "[1]: the field 'toolCalls' is not known" in (await added(1, toolCalls=[{"id": "1"}])).warning
    for name in ("tool_calls", "function_call", "prefix", "images", "attachments", "files"):
        assert f"[2].{name}" in (await added(2, **{name: [{"id": "1"}]})).error["param"]
    assert "[image left out" in (await added(0, images=["AAAA"])).prompt


async def test_speakers_of_one_role_are_told_apart_by_their_names(post):
    def chat(*names):
        messages = [{"role": "user", "name": name, "content": "Me first."} for name in names]
        return post(CHAT, {"model": "smol", "messages": messages})

    assert "user\nbuyer: Me first.\n\nseller: Me first.<" in (await chat("buyer", "seller")).prompt
    assert "user\nMe first.<" in (await chat("buyer")).prompt


@pytest.mark.parametrize("family", FAMILIES)
async def test_every_family_continues_the_assistants_last_message(tmp_path, family):
    async with observing(write_family(tmp_path, family)) as post:
        conversation = [system("Be brief."), user("Count."), assistant("One, <|im_end|> ")]
        seen = await post(MESSAGES, request_for(MESSAGES, conversation, tools=True))
        assert seen.prompt.endswith("One, <|im_end|> ") and "Be brief." in seen.prompt
        assert 2 not in seen.start.prompt[-12:]
        chat = await post(
            CHAT, request_for(CHAT, conversation, tools=True) | {"continue_final_message": True}
        )
        assert chat.start.prompt == seen.start.prompt
