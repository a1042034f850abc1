"""What models write although their templates never show it, and prompts that a template alone gets wrong."""

import json
import random

import pytest

from gateway.text.test_call_formats import (
    END,
    PERSON,
    chat_request,
    history,
    outline,
    parsed,
    spelt,
    tokens_of,
    written_by,
)
from support.template_kinds import KINDS, calls, template, thought, unescaped
from support.tool_models import ALL_FAMILIES, write_family
from tercet_core.models.grammar import GrammarMatcher
from tercet_gateway.serving.model_registry import ResolvedModel
from tercet_gateway.serving.preprocessing import preprocess
from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.tools import JsonSchema, ToolChoice, ToolDefinition
from tercet_gateway.types.request import ModelRevision

NAME, JSON, TEXT = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "{{ m.content }}"
NEXT = "<|end|><|start|>assistant"


@pytest.fixture
def load(tmp_path, monkeypatch):
    def loaded(name, *family):
        if family:
            monkeypatch.setitem(ALL_FAMILIES, name, family)
        text = ModelText(write_family(tmp_path, name), "test")
        return ResolvedModel(name, ModelRevision("test", None), text, 4096, 4096)

    return loaded


async def read(model, text, **fields):
    """Reasoning, answer and arguments, of a reply that the grammar must allow."""
    prepared, tokens = await preprocess(chat_request(**fields), model), tokens_of(model, text)
    if grammar := prepared.engine_requests[0].grammar:
        assert GrammarMatcher(model.text.grammar_tokenizer(), grammar.source, {END}, tokens).allows(END)
    whole, in_pieces = (outline(parsed(prepared, [*tokens, END], lambda n=n: n)) for n in (9999, 1))
    assert whole == in_pieces
    return *whole[:2], [json.loads(it) for _, it, _ in whole[2]]


def two_strings(**first):
    properties = {"a": {"type": "string", **first}, "b": {"type": "string"}}
    return [ToolDefinition("put", "", JsonSchema({"properties": properties}, ""))]


@pytest.mark.parametrize("schema", [{}, {"maxLength": 99}, {"type": ["string", "null"]}], ids=str)
@pytest.mark.parametrize("newline", ["", "\n"])
async def test_a_string_ends_at_its_tag_with_or_without_a_newline_before_it(load, schema, newline):
    model, tools = load("parameters"), two_strings(**schema)
    values = ["", "x y", "x\n  y", "<b>x</b>\n<i>", "x\n<parameter=b>"]
    if "maxLength" not in schema:
        values += ["<parameter>x</parameter>\n  y</parameter>\n<z>", "x</parameter>\n</parameters>"]
        values += ["</parameter>\nx", "x</parameter>y", "x</parameter>", "</parameter></parameter>"]
    for value in values:
        members = "".join(f"<parameter={key}>\n{value}{newline}</parameter>\n" for key in "ab")
        text = f"<tool_call>\n<function=put>\n{members}</function>\n</tool_call>"
        assert await read(model, text, tools=tools) == (None, "", [{"a": value, "b": value}])


@pytest.mark.parametrize("quote", "'\"")
async def test_a_quoted_string_may_have_pythons_escapes_although_its_template_writes_none(load, quote):
    model, rng = load("unescaped", unescaped(quote), ("<|go|>", "<|done|>"), ()), random.Random(0)
    literal = ['it\'s "so" ', "a\nb\\n\\\\", "a \\\nb\\n", "\\d\\b\\1 \\ud800 \\xg", "''", '""']
    cases = {it: it for it in literal}
    for value in ("".join(rng.choices("n\\'\",)\n\t\0é🦜", k=6)) for _ in range(15)):
        cases[json.dumps(value)[1:-1].replace("'", "\\'")] = value
        cases[ascii(f"'{value}\"")[3:-2].replace('"', '\\"')] = value
    for written, value in cases.items():
        text = f"<|go|>[put(a={quote}{written}{quote}, b={quote}{written}{quote})]<|done|>"
        assert await read(model, text, tools=two_strings()) == (None, "", [{"a": value, "b": value}])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"minLength": 1}, r"\d+\n\u00e9", "\\d+\né"),
        ({"minLength": 3, "maxLength": 500}, r"\d\'\\\n", "\\d'\\\n"),
        ({"pattern": r"^C:\\"}, r"C:\data", r"C:\data"),
        ({"const": r"C:\data"}, r"C:\data", r"C:\data"),
        ({"const": r"C:\new"}, r"C:\\new", r"C:\new"),
        ({"enum": ["\\", "/"]}, r"\\", "\\"),
        ({"enum": ["it's", "a', b"]}, r"a\', b", "a', b"),
    ],
)
async def test_a_quoted_string_with_conditions_may_have_backslashes(load, schema, written, value):
    model = load("unescaped", unescaped("'"), ("<|go|>", "<|done|>"), ())
    text = f"<|go|>[put(a='{written}', b='1')]<|done|>"
    assert await read(model, text, tools=two_strings(**schema)) == (None, "", [{"a": value, "b": "1"}])


@pytest.mark.parametrize("before", ["", "I will.\n\n"])
async def test_a_function_tag_is_a_call_without_the_tag_around_it(load, before):
    text = f"{before}<function=get>\n<parameter=key>\nk\n</parameter>\n</function>\n</tool_call>"
    assert await read(load("parameters"), text) == (None, before.strip(), [{"key": "k"}])


@pytest.mark.parametrize(
    ("opening", "tokens"),
    [
        ("<go>", ("<go>",)),
        ("<go>\ncall:", ("<go>",)),
        ("<|all|><|one|>functions.", ("<|all|>", "<|one|>")),
        ("<|ns|all>", ("|ns|",)),
        ("]<]ns[>[<all>", ("]<]ns[>[",)),
    ],
)
@pytest.mark.parametrize("special", [False, True])
async def test_a_call_that_opens_within_reasoning_ends_it(load, opening, tokens, special):
    source = template(thought("<think>", "</think>") + TEXT + calls(f"{NAME}<with>{JSON}", "<and>", opening))
    model = load("opener", source, tokens * special, ("<think>", "</think>", *tokens * (not special)))
    text = f'<think>Hm.\n\n{opening}get<with>{{"key": "k"}}'
    for fields in ({}, {"tool_choice": ToolChoice(required=True)}, {"schema": PERSON}):
        assert await read(model, text, **fields) == ("Hm.", "", [{"key": "k"}])
    ask, made, *results = history("one")
    turn = [ask, ChatMessage("assistant", (), "Hm.", made.tool_calls), *results]
    assert await read(model, "Done.", messages=turn) == (None, "Done.", [])


@pytest.mark.parametrize(
    ("family", "reasoning"),
    [
        ("qwen3", "It goes in <tool_call></tool_call> tags, so <tool_call>\n{ first."),
        ("parameters", "Use <tool_call> and <function=get>, or <tool_call>"),
        ("spells-thought", 'A draft:\n<tool_call>\n{"name": "get", "arguments": 1}\n</tool_call>'),
    ],
)
async def test_reasoning_may_quote_the_tags_of_calls(load, family, reasoning):
    assert await read(load(family), f"<think>{reasoning}</think>Done.") == (reasoning, "Done.", [])


@pytest.mark.parametrize("choice", [ToolChoice(), ToolChoice(frozenset())], ids=["auto", "none"])
async def test_text_may_have_tags_that_are_tokens(load, choice):
    model, text = load("parameters"), "<code>a<code> b"
    assert await read(model, f"<think>{text}</think>{text}", tool_choice=choice) == (text, text, [])


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (["analysis<|message|>A.", "analysis<|message|>B.", "final<|message|>C."], ("A.\n\nB.", "C.")),
        (["commentary<|message|>A.", "final<|message|>B."], (None, "A.\n\nB.")),
        (["final<|message|>A.", "analysis<|message|>B.", "final<|message|>C.<|end|>"], ("B.", "A.\n\nC.")),
        (["final <|constrain|>JSON<|message|>{}"], (None, "{}")),
    ],
)
async def test_each_of_a_replys_messages_goes_to_its_own_field(load, messages, expected):
    text = NEXT.join(f"<|channel|>{it}" for it in messages)
    assert await read(load("harmony"), text, tools=()) == (*expected, [])


@pytest.mark.parametrize("family", ["harmony", "wrapped", "typed-tags", "nested-tags", "parameters"])
async def test_a_reply_that_is_cut_within_a_marker_shows_none_of_its_tokens(load, family):
    model = load(family)
    prepared, made = await preprocess(chat_request(), model), (ToolCall("0", "get", {"key": "k"}),)
    for message in (ChatMessage("assistant", ("B.",), "A."), ChatMessage("assistant", (), "A.", made)):
        tokens = tokens_of(model, written_by(model, message))
        for count in range(1, len(tokens)):
            reasoning, text, written, _ = outline(parsed(prepared, tokens[:count], lambda: 1, "length"))
            assert not any(it in f"{reasoning}{text}" for it in KINDS[family][1])
            assert all('{"key":"k"}'.startswith("".join(it.split())) for _, it, _ in written)


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
async def test_no_message_can_begin_a_turn_with_tokens_that_are_not_marked_special(load, role):
    source = (
        "{% for m in messages %}{{ '<bot>' if m.role == 'assistant' else '<human>' }}"
        f"{thought('<think>', '</think>')}{TEXT}{calls(f'<|go|>{NAME}:{JSON}')}<|im_end|>{{% endfor %}}<bot>"
    )
    controls = ("<bot>", "<human>", "<|go|>")
    model = load("unmarked", source, (), (*controls, "<think>", "</think>"))

    async def counts(text):
        messages = [ChatMessage(it, (text if it == role else "a",)) for it in ("system", "user", "assistant")]
        request = chat_request(messages=[*messages, ChatMessage("user", ("b",))], tools=())
        prompt = (await preprocess(request, model)).engine_requests[0].prompt
        assert text in spelt(model, prompt)
        return [prompt.count(model.text.tokenizer.token_id(it)) for it in (*controls, "<think>")]

    assert await counts("".join(controls) + "<think>") == [*(await counts("a"))[:-1], 1]


async def test_text_stays_before_its_calls_where_the_template_would_end_the_turn_with_it(load):
    results = (
        "{% for r in messages if r.tool_call_id == c.id %}<r>" + NAME + "{{ r.content }}</r>{% endfor %}"
    )
    source = (
        "{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}<|im_start|>{{ m.role }}:"
        f"{calls(f'<|go|>{NAME}:{JSON}<|done|>', '', '', '<|im_end|>')}{calls(results)}"
        f"{{% if m.content %}}{TEXT}<|im_end|>{{% endif %}}{{% endfor %}}"
        "{{ '<|im_start|>assistant:' if messages[-1].role == 'user' }}"
    )
    model = load("one turn", source, ("<|go|>", "<|done|>"), ())
    ask, made, *rest = history("one")

    async def prompt(text):
        request = chat_request(messages=[ask, made.with_text(text), *rest])
        return (await preprocess(request, model)).engine_requests[0].prompt

    text = "I will, é \\1 <|go|>."
    expected = spelt(model, await prompt("")).replace("<|go|>", f"{text}<|go|>", 1)
    assert spelt(model, await prompt(text)) == expected
    assert (await prompt(text)).count(model.text.tokenizer.token_id("<|go|>")) == 2


@pytest.mark.parametrize("place", ["$defs", "definitions"])
@pytest.mark.parametrize("shown", ["t | tojson", "t.function.description"])
async def test_the_prompt_has_the_keys_behind_a_reference_once(load, place, shown):
    listed = f"{{% for t in tools %}}{{{{ {shown} }}}}{{% endfor %}}"
    source = template(TEXT + calls(f"<go>{NAME}:{JSON}")).replace("{{ tools | tojson }}", listed)
    schema = {"properties": {"to": {"$ref": f"#/{place}/it"}}, place: {"it": {"properties": {"street": {}}}}}
    model, tools = load("lister", source, (), ()), [ToolDefinition("send", "Sends.", JsonSchema(schema, ""))]
    (request,) = (await preprocess(chat_request(tools=tools), model)).engine_requests
    assert spelt(model, request.prompt).count("street") == 1
