"""Each family's prompt, grammar and parser agree, whatever a model writes within the grammar."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from support.tool_models import FAMILIES, write_family
from tercet_core.models.grammar import GrammarMatcher
from tercet_gateway.agent.turn import ModelTurn
from tercet_gateway.serving.inference_request import InferenceRequest, PreviousTurn
from tercet_gateway.serving.model_registry import ResolvedModel
from tercet_gateway.serving.preprocessing import preprocess
from tercet_gateway.serving.request_output import CompletionDelta
from tercet_gateway.text import formats
from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.formats import OutputFormat
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.output.parser import OutputParser
from tercet_gateway.text.tools import JsonSchema, ToolChoice, ToolDefinition
from tercet_gateway.types.request import ModelRevision, SamplingParams

END = 2
TEXT = {"type": "string", "maxLength": 6}
SCHEMAS = {
    "get": {"type": "object", "properties": {"key": TEXT}, "required": ["key"]},
    "get_all": {"type": "object", "properties": {}},
    "put": {"properties": {"row": {"properties": {"a": TEXT}, "type": "object"}, "n": {"enum": [1, "}"]}}},
}
TOOLS = [ToolDefinition(name, f"about {name}", JsonSchema(schema, name)) for name, schema in SCHEMAS.items()]
PERSON = JsonSchema({"type": "object", "properties": {"name": TEXT}, "required": ["name"]}, "format")
ASK = [ChatMessage("user", ("Go.",))]
FORMS = {
    "built-in": formats.BUILT_IN,
    "llama": formats.LLAMA,
    "mistral": formats.MISTRAL,
    "mistral-nemo": formats.MISTRAL_NEMO,
    "mistral-args": formats.MISTRAL_ARGS,
}


class Nobody:
    def __getattr__(self, name):
        return lambda *_: None


@pytest.fixture(scope="module", params=FAMILIES)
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


def ramble(model, request, rng):
    """Random tokens within the grammar, with a leaning towards markup, spelt out or as tokens."""
    call_format = model.text.format.tool_calls
    constraint = GrammarMatcher(model.text.grammar_tokenizer(), request.grammar.source, request.stop_tokens)
    lures = [
        *call_format.openings,
        *call_format.openings,
        "<think>",
        "</think>",
        "</think>\n\n",
        "<tool",
        " \n",
        '\\"}',
    ]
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


def test_the_call_format_is_found_from_the_template(model):
    assert model.text.format.tool_calls is FORMS.get(model.name, formats.HERMES)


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
        elif model.text.format.tool_calls.allows_text_before:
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


async def test_reasoning_is_set_apart_and_stop_strings_leave_it_and_the_calls_alone(model):
    call_format = model.text.format.tool_calls
    opening, lead = next(iter(call_format.openings.items()))
    thought = {"opens-thought": "a, b\n</think>\n\n"}.get(model.name, "<think>\na, b\n</think>\n\n")
    call = f'{opening}{lead}get{call_format.after_name}{{"key": "x, y"}}{call_format.closing}'
    prepared = await preprocess(chat_request(tools=(), stops=[","]), model)
    tokens = [*tokens_of(model, thought + "One, two"), END]
    assert outline(parsed(prepared, tokens, lambda: 1)) == ("a, b", "One", [], "stop")
    prepared = await preprocess(chat_request(stops=[","]), model)
    tokens = [*tokens_of(model, thought * model.text.format.has_reasoning + call), END]
    assert outline(parsed(prepared, tokens, lambda: 1))[1:] == (
        "",
        [("get", '{"key": "x, y"}', True)],
        "tool_calls",
    )


def history(result):
    made = (ToolCall("call_1", "get", {"key": "é"}), ToolCall("call_2", "get_all", {}))
    results = [
        ChatMessage("tool", (text,), call_id=it.id) for it, text in zip(made, (result, "two"), strict=True)
    ]
    return [*ASK, ChatMessage("assistant", tool_calls=made), *results]


async def test_a_later_turn_shows_the_tools_the_calls_and_the_results(model):
    (request,) = (await preprocess(chat_request(messages=history("one")), model)).engine_requests
    text = spelt(model, request.prompt)
    places = [text.index(part) for part in ("about put", '{"key": "é"}', "one", "two")]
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
    added = appended.prompt[len(own) :]
    assert appended.prompt[: len(own) + 1] == [*own, END]
    assert whole.prompt[-len(added) :] == added and "one" in spelt(model, added)
    other = replace(asked, previous_turn=PreviousTurn(ModelRevision("another", None), own, 2))
    assert (await preprocess(other, model)).engine_requests[0].prompt == whole.prompt


@pytest.mark.parametrize("earlier", [False, True])
async def test_no_text_of_a_tool_becomes_a_control_token_or_a_tag(model, earlier):
    _, special, added = FAMILIES[model.name]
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


@pytest.mark.parametrize("call_format", FORMS.values(), ids=list(FORMS))
def test_any_text_at_all_is_parsed_alike_in_any_pieces(call_format):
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
    words = [
        *call_format.literals,
        *call_format.openings,
        call_format.after_name,
        formats.THINK,
        formats.END_THINK,
        *'{{}}"\\ \nx',
    ]
    for _ in range(1500):
        thought, where = (
            chance.choice(["never", "maybe", "begun"]),
            chance.choice(["anywhere", "first", "only"]),
        )
        output_format = OutputFormat(thought, call_format, call_format.openings, where)
        text = "".join(
            word[: chance.choice([2, 99, 99])] for word in chance.choices(words, k=chance.randrange(14))
        )
        assert split(output_format, [text]) == split(output_format, list(text)), (output_format, text)
