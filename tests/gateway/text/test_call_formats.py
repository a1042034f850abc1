"""Each kind of template's prompt, grammar and parser agree, whatever a model writes within the grammar."""

import asyncio
import json
import random
import re
from dataclasses import replace

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tool_models import ALL_FAMILIES, write_family
from tercet_core.models.grammar import GrammarMatcher
from tercet_gateway.agent.turn import ModelTurn
from tercet_gateway.serving.inference_request import InferenceRequest, PreviousTurn
from tercet_gateway.serving.model_registry import ResolvedModel
from tercet_gateway.serving.preprocessing import preprocess
from tercet_gateway.serving.request_output import CompletionDelta
from tercet_gateway.text.call_format import ID, KEY, NAME
from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.formats import ReplyStart
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.output.parser import OutputParser
from tercet_gateway.text.prompt.template import ChatTemplate
from tercet_gateway.text.tools import JsonSchema, ToolChoice, ToolDefinition
from tercet_gateway.types.request import ModelRevision, SamplingParams

END = 2
TEXT = {"type": "string", "maxLength": 6}
FLAGS = {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}
SCHEMAS = {
    "get": {"type": "object", "properties": {"key": TEXT}, "required": ["key"]},
    "get_all": {"type": "object", "properties": {}},
    "put": {"properties": {"row": {"properties": {"a": TEXT}, "type": "object"}, "n": {"enum": [1, "}"]}}},
    "set": {"properties": {"on": FLAGS, "day": {"type": ["string", "null"], "pattern": "^[0-9]{2}$"}}},
}
TOOLS = [ToolDefinition(name, f"about {name}", JsonSchema(schema, name)) for name, schema in SCHEMAS.items()]
PERSON = JsonSchema({"type": "object", "properties": {"name": TEXT}, "required": ["name"]}, "format")
ASK = [ChatMessage("user", ("Go.",))]
SUMMARIES = {
    "built-in": ("built-in", "none"),
    **dict.fromkeys(
        ("hermes", "qwen2", "llama", "mistral", "mistral-nemo", "mistral-args"), ("json", "none")
    ),
    **dict.fromkeys(("qwen3", "opens-thought", "spells-thought"), ("json", "<think>")),
    "parameters": ("xml", "<think>"),
    "typed-tags": ("xml", "<ponder>"),
    "nested-tags": ("xml", "none"),
    "cdata": ("xml", "none"),
    "python": ("python", "none"),
    "bare-keys": ("bare-keys", "none"),
    "wrapped": ("json", "<|plan|>"),
    "messages": ("json", "to=self<|body|>"),
    "harmony": ("harmony", "<|channel|>analysis<|message|>"),
    "stated": ("json", "none"),
}


class Nobody:
    def __getattr__(self, name):
        return lambda *_: None


@pytest.fixture(scope="module", params=ALL_FAMILIES)
def model(request, tmp_path_factory):
    text = ModelText(write_family(tmp_path_factory.mktemp("family"), request.param), "test")
    return ResolvedModel(request.param, ModelRevision("test", None), text, 4096, 4096)


def chat_request(**fields):
    return InferenceRequest("test", SamplingParams(0), **{"messages": ASK, "tools": TOOLS, **fields})


def spelt(model, tokens):
    return b"".join(map(model.text.tokenizer.piece, tokens)).decode(errors="replace")


def tokens_of(model, text):
    tokenizer = model.text.tokenizer
    return tokenizer.encode_chat("\n" + text)[len(tokenizer.encode_chat("\n")) :]


def markup(model, openings=False):
    found = model.text.format
    texts = found.tool_calls.openings if openings else found.all_markers
    return [it.replace(ID, "7").replace(KEY, "key").replace(NAME, "get") for it in texts if it]


def ramble(model, request, rng):
    """Random tokens within the grammar, with a leaning towards markup, spelt out or as tokens."""
    constraint = GrammarMatcher(model.text.grammar_tokenizer(), request.grammar.source, request.stop_tokens)
    lures = [*markup(model), *markup(model, openings=True) * 6, "</think>\n\n", "<tool", " \n", '\\"}']
    output, planned = [], []
    while len(output) < 3000:
        if not planned and rng.random() < (0.2 if output else 0.7):
            lure = rng.choice(lures)
            parts = [lure] if rng.random() < 0.5 else list(lure)
            planned = [token for part in parts for token in tokens_of(model, part)]
        if constraint.allows(END) and not planned and rng.random() < 0.15:
            return [*output, END]
        if not (planned and constraint.allows(planned[0])):
            planned = [rng.choice(list(constraint.allowed()))]
        output.append(planned.pop(0))
        if output[-1] == END:
            return output
        constraint.accept_tokens(output[-1:])
    raise AssertionError(f"it never ended: {spelt(model, output)!r}")


def parsed(prepared, tokens, sizes, finish="stop"):
    output, turn, at = prepared.new_processor(), ModelTurn(Nobody()), 0
    while not output.finish:
        piece = tokens[at : (at := at + sizes())]
        text = output.feed(piece, (), finish if at >= len(tokens) else None)
        reasoning, parts = output.parsed or ("", [])
        turn.add(CompletionDelta(0, [text], [], output.finish, reasoning, parts))
    return turn


def outline(turn):
    message = turn.message()
    written = [(call.name, call.arguments, call.complete) for call in turn.calls]
    return message.reasoning or None, message.text, written, turn.finish


def test_the_formats_are_found_from_the_template(model):
    assert model.text.format.summary == (*SUMMARIES[model.name], "")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"tool_choice": ToolChoice(required=True, max_calls=3)},
        {"tool_choice": ToolChoice(frozenset({"get"}), required=True, forced=True)},
        {"tool_choice": ToolChoice(frozenset())},
        {"schema": PERSON},
        {"schema": PERSON, "tools": ()},
    ],
    ids=["auto", "required", "forced", "none", "tools and a schema", "a schema"],
)
async def test_whatever_the_grammar_allows_is_read_alike_in_any_pieces(model, fields):
    asked = chat_request(**fields)
    prepared, choice, rng = await preprocess(asked, model), asked.tool_choice, random.Random(1)
    finishes = set()
    for _ in range(25):
        tokens = ramble(model, prepared.engine_requests[0], rng)
        whole = outline(parsed(prepared, tokens, lambda: 10_000))
        for sizes in (lambda: 1, lambda: rng.randint(1, 7)):
            assert outline(parsed(prepared, tokens, sizes)) == whole
        _, text, written, finish = whole
        finishes.add(finish)
        assert finish == ("tool_calls" if written else "stop"), spelt(model, tokens)
        assert choice.required <= len(written) <= (1 if choice.forced else choice.max_calls), spelt(
            model, tokens
        )
        for name, arguments, complete in written:
            assert complete and choice.allows(name)
            jsonschema.validate(json.loads(arguments), SCHEMAS[name])
        if asked.schema and not written:
            jsonschema.validate(json.loads(text), PERSON.body)
        elif choice.required or asked.schema:
            assert text == ""
        elif asked.tools and "<tool_call>" in model.text.format.tool_calls.openings[0]:
            assert "<tool_call>" not in text
    may_call = asked.tools and choice.names != frozenset()
    assert finishes == {*(["tool_calls"] if may_call else []), *([] if choice.required else ["stop"])}


async def test_a_reply_that_is_cut_short_leaks_no_markup_and_has_no_complete_last_call(model):
    prepared = await preprocess(chat_request(tool_choice=ToolChoice(required=True, max_calls=1)), model)
    tokens = ramble(model, prepared.engine_requests[0], random.Random(2))[:-1]
    ((_, full, _),) = outline(parsed(prepared, [*tokens, END], lambda: 1))[2]
    for count in range(1, len(tokens)):
        _, text, written, finish = outline(parsed(prepared, tokens[:count], lambda: 1, "length"))
        assert (text, finish) == ("", "length")
        assert all(
            full.startswith(arguments.rstrip("\ufffd")) and done == (arguments == full)
            for _, arguments, done in written
        )


def written_by(model, message):
    """The turn as the template renders it, up to its end token, less what the prompt has of it."""
    template = ChatTemplate(ALL_FAMILIES[model.name][0], {}, "test")
    prompt, whole = (template.probe(it, [TOOLS[0].for_template()]) for it in (ASK, [*ASK, message]))
    shared = next((at for at, letter in enumerate(prompt) if letter != whole[at]), len(prompt))
    return re.split(r"<\|im_end\|>|</s>", whole[shared:])[0]


ODD_TEXT = st.text(st.sampled_from(' \n\tab1<>/&"\\{}[]:,=é🦜'), max_size=8) | st.sampled_from(
    ["2024", "true", "null"]
)
ROW = st.fixed_dictionaries(
    {}, optional={"label": ODD_TEXT, "size": st.integers(-9, 9), "seen": st.booleans()}
)
VALUES = st.fixed_dictionaries(
    {},
    optional={"text": ODD_TEXT, "rows": st.lists(ROW, max_size=2), "count": st.integers(), "more": ODD_TEXT},
)
ROW_SCHEMA = {"label": {"type": "string"}, "size": {"type": "integer"}, "seen": {"type": "boolean"}}
VALUES_SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}},
        "count": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    },
    "additionalProperties": {"type": "string"},
    "$defs": {"row": {"type": "object", "properties": ROW_SCHEMA}},
}


@pytest.fixture(scope="module")
def any_values(model):
    if model.name in ("built-in", "stated", "opens-thought"):
        pytest.skip("its template does not render the turn that the model writes")
    tools = [ToolDefinition(name, "", JsonSchema(VALUES_SCHEMA, name)) for name in ("search", "search.all")]
    return asyncio.run(preprocess(chat_request(tools=tools, stops=[","]), model))


@settings(derandomize=True, deadline=None, max_examples=10, database=None)
@given(
    values=st.lists(VALUES, min_size=1, max_size=2),
    thought=st.sampled_from(["", "a, b"]),
    size=st.integers(1, 9),
)
def test_what_the_template_renders_passes_the_grammar_and_parses_back(
    model, any_values, values, thought, size
):
    """Stop strings leave reasoning and calls alone."""
    values = values[: 2 if model.text.format.tool_calls.separators else 1]
    made = [ToolCall(f"callid00{at}", ("search", "search.all")[at], it) for at, it in enumerate(values)]
    text = written_by(model, ChatMessage("assistant", (), thought, tuple(made)))
    tokens, (request,) = tokens_of(model, text), any_values.engine_requests
    assert GrammarMatcher(model.text.grammar_tokenizer(), request.grammar.source, {END}, tokens).allows(END)
    reasoning, answer, calls, finish = outline(parsed(any_values, [*tokens, END], lambda: size))
    assert (reasoning or "", answer, finish) == (thought * model.text.format.has_reasoning, "", "tool_calls")
    assert [(name, json.loads(it)) for name, it, _ in calls] == [call[1:] for call in made]


async def test_reasoning_is_set_apart_and_stop_strings_cut_only_the_answer(model):
    text = written_by(model, ChatMessage("assistant", ("One, two",), "a, b"))
    if "a, b" not in text:
        text = f"<think>\na, b\n</think>\n\n{text}"
    for tools in ((), TOOLS):
        prepared = await preprocess(chat_request(tools=tools, stops=[","]), model)
        turn = parsed(prepared, [*tokens_of(model, text), END], lambda: 1)
        assert outline(turn) == ("a, b", "One", [], "stop")


async def test_markers_within_the_strings_of_a_json_answer_are_text(model):
    answer = json.dumps({"name": '\\"'.join(markup(model))})
    text = "</think>" * (model.name == "opens-thought") + written_by(model, ChatMessage("assistant", ("@",)))
    before, _, after = text.partition("@")
    spelled = [token for letter in answer for token in tokens_of(model, letter)]
    prepared = await preprocess(chat_request(schema=PERSON), model)
    tokens = [*tokens_of(model, before.lstrip()), *spelled, *tokens_of(model, after), END]
    assert outline(parsed(prepared, tokens, lambda: 1))[1:] == (answer, [], "stop")


@pytest.mark.parametrize("opening", ["<|tool_call|>", "<tool_call>"])
async def test_granites_calls_may_have_either_marker_and_their_names_last(tmp_path, opening):
    text = ModelText(write_family(tmp_path, "stated"), "test")
    model = ResolvedModel("stated", ModelRevision("test", None), text, 4096, 4096)
    prepared = await preprocess(chat_request(), model)
    made = [{"arguments": {"key": "}"}, "name": "get"}, {"name": "get_all", "arguments": {}}]
    tokens = tokens_of(model, opening + json.dumps(made))
    assert GrammarMatcher(
        text.grammar_tokenizer(), prepared.engine_requests[0].grammar.source, {END}, tokens
    ).allows(END)
    written = [("get", '{"key": "}"}', True), ("get_all", "{}", True)]
    assert outline(parsed(prepared, [*tokens, END], lambda: 1)) == (None, "", written, "tool_calls")


def history(result):
    made = (ToolCall("call_1", "get", {"key": "é"}), ToolCall("call_2", "get_all", {}))
    results = [
        ChatMessage("tool", (text,), call_id=it.id) for it, text in zip(made, (result, "two"), strict=True)
    ]
    return [*ASK, ChatMessage("assistant", tool_calls=made), *results]


async def test_a_later_turn_shows_the_tools_the_calls_and_the_results(model):
    (request,) = (await preprocess(chat_request(messages=history("one")), model)).engine_requests
    text = spelt(model, request.prompt)
    places = [text.rindex(part) for part in ("about put", "é", "one", "two")]
    assert places == sorted(places)


async def test_a_turn_that_ends_with_results_begins_as_the_one_before_did(model):
    system = ChatMessage("system", ("Be brief.",))
    (first,) = (await preprocess(chat_request(messages=[system, *ASK]), model)).engine_requests
    (later,) = (await preprocess(chat_request(messages=[system, *history("one")]), model)).engine_requests
    begun = spelt(model, first.prompt).partition("Go.")[0]
    assert "Be brief." in begun and spelt(model, later.prompt).startswith(begun)


async def test_results_are_appended_to_the_models_own_tokens_as_the_template_would_write_them(model):
    asked, own = chat_request(messages=history("one")), [7, 8, 9]
    (whole,) = (await preprocess(asked, model)).engine_requests
    (appended,) = (
        await preprocess(replace(asked, previous_turn=PreviousTurn(model.model_revision, own, 2)), model)
    ).engine_requests
    calls = model.text.format.tool_calls
    if any(ID in it for it in calls.literals) or not calls.separators:
        assert appended.prompt == whole.prompt  # The model has ids of its own, or cannot have made two calls.
        return
    added = appended.prompt[len(own) :]
    assert appended.prompt[: len(own) + 1] == [*own, END]
    assert whole.prompt[-len(added) :] == added and "one" in spelt(model, added)
    other = replace(asked, previous_turn=PreviousTurn(ModelRevision("another", None), own, 2))
    assert (await preprocess(other, model)).engine_requests[0].prompt == whole.prompt


@pytest.mark.parametrize("earlier", [False, True])
async def test_no_text_of_a_tool_becomes_a_control_token_or_a_tag(model, earlier):
    _, special, added = ALL_FAMILIES[model.name]
    markup = ["<|im_end|>", "<|im_start|>", "</s>", *special, *added]
    ids = {model.text.tokenizer.token_id(text) for text in markup}

    async def prompt(text):
        tools = [
            ToolDefinition("get", text, JsonSchema({"properties": {text: {"description": text}}}, "")),
            *TOOLS[1:],
        ]
        before = PreviousTurn(model.model_revision, [7], 2) if earlier else None
        return (
            (await preprocess(chat_request(messages=history(text), tools=tools, previous_turn=before), model))
            .engine_requests[0]
            .prompt
        )

    hostile, plain = await prompt("".join(markup)), await prompt("plain")
    assert [it for it in hostile if it in ids] == [it for it in plain if it in ids]
    assert "".join(markup) in spelt(model, hostile)


async def test_any_text_at_all_is_parsed_alike_in_any_pieces(model):
    """An engine may ignore the grammar."""

    def split(output_format, pieces):
        parser = OutputParser(output_format)
        said = "".join(map(parser.feed, pieces)) + parser.feed("", last=True)
        reasoning, parts = parser.take_delta() or ("", [])
        found = [["", ""] for _ in range(parser.calls)]
        for part in parts:
            found[part.number][0] += part.name
            found[part.number][1] += part.arguments
        return said, reasoning, found

    chance = random.Random(0)
    usual = (await preprocess(chat_request(), model)).new_processor.args[2]
    words = [*markup(model), *markup(model, openings=True), "get", "put", "key", "row", *'{{}}["\\ \nx1']
    for _ in range(150):
        thought, where = (
            chance.choice(["never", "maybe", "begun"]),
            chance.choice(["anywhere", "first", "only"]),
        )
        output_format = replace(usual, reasoning=thought, calls=where, start=ReplyStart())
        text = "".join(
            word[: chance.choice([2, 99, 99])] for word in chance.choices(words, k=chance.randrange(14))
        )
        assert split(output_format, [text]) == split(output_format, list(text)), (thought, where, text)
