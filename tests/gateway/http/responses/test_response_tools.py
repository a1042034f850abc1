"""Which tools and settings hold at the end of a request's input, and the grammars of custom tools."""

import itertools
import json
from types import SimpleNamespace

import pytest
from llguidance import LLMatcher, LLTokenizer

from support.responses import served
from tercet_gateway.http.responses.preparation import prepare
from tercet_gateway.http.responses.request import parse_response_body
from tercet_gateway.http.responses.tool_definitions import CustomFormat
from tercet_gateway.text.grammar.schemas import compile_schema
from tercet_gateway.types.errors import RequestError
from tercet_gateway.types.tools import ToolInfo, ToolListResult

USER = {"role": "user", "content": "Go."}
WIKI = {"type": "mcp", "server_label": "wiki"}
SEARCH = {"type": "tool_search", "execution": "client"}
BYTES = LLTokenizer("byte")


def function(name, **more):
    return {"type": "function", "name": name, **more}


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


def again(*references):
    return [{"reference": it} for it in references]


async def question_of(*items, **fields):
    async def listing(server, tenant):
        return ToolListResult(
            [ToolInfo(name, "", {}) for name in (("read", "erase") if server else ("python",))]
        )

    pool = SimpleNamespace(
        servers={"wiki": None, "": None}, settings=SimpleNamespace(max_calls=64), listing=listing
    )
    body = parse_response_body({"model": "smol", "input": [USER, *items], **fields})
    return (await prepare(body, pool, "", [])).inference


async def names_of(*items, tools):
    return " ".join(tool.name for tool in (await question_of(*items, tools=tools)).tools)


TEAM = {"type": "namespace", "name": "team"}
TOOLS = [function("a"), TEAM | {"tools": [function("b"), function("c")]}, WIKI, {"type": "code_interpreter"}]


@pytest.mark.parametrize(
    ("items", "names"),
    [
        ([], "a b c read erase python"),
        ([update(remove=[function("a"), {"type": "code_interpreter"}])], "b c read erase"),
        ([update(remove=[function("b", namespace="team"), WIKI])], "a c python"),
        ([update(remove=[TEAM, WIKI | {"name": "erase"}])], "a read python"),
        (
            [update(remove=[TEAM]), update(add=again(function("c", namespace="team")))],
            "a c read erase python",
        ),
        ([update(remove=[WIKI]), update(add=again(WIKI | {"name": "read"}))], "a b c read python"),
        ([update(remove=[WIKI | {"name": "erase"}]), update(add=again(WIKI))], "a b c read erase python"),
        (
            [update(remove=[WIKI | {"name": "erase"}]), update(add=[{"definition": WIKI}])],
            "a b c read python",
        ),
        ([update(replace=[])], ""),
        ([update(replace=[{"definition": function("d")}, *again(WIKI | {"name": "read"})])], "d read"),
        ([update(replace=[]), update(add=[{"definition": served("wiki", "erase")}])], "erase"),
        ([update(add=again(WIKI), remove=[WIKI])], "a b c python"),
    ],
)
async def test_updates_add_remove_and_replace_tools(items, names):
    assert await names_of(*items, tools=TOOLS) == names


@pytest.mark.parametrize(
    ("item", "param"),
    [
        (update(remove=[WIKI | {"server_label": "wikki"}]), "input[1].tools.remove[0]"),
        (update(remove=[WIKI | {"tool": "erase"}]), "input[1].tools.remove[0].tool"),
        (update(remove=[function("a"), WIKI | {"name": "erasse"}]), "input[1].tools.remove[1]"),
        (update(add=again(function("z"))), "input[1].tools.add[0].reference"),
        (update(add=[{}]), "input[1].tools.add[0]"),
        (update(delete=[WIKI]), "input[1].tools.delete"),
        (update(replace=[], remove=[WIKI]), "input[1].tools.replace"),
        ({"type": "configuration_update", "temperature": 0}, "input[1].temperature"),
    ],
)
async def test_an_update_that_cannot_be_applied_is_refused(item, param):
    with pytest.raises(RequestError) as refusal:
        await question_of(item, tools=TOOLS)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    "odd",
    [
        function("odd", description=["Odd."]),
        {"type": "custom", "name": "odd", "format": {"type": "grammar", "syntax": "lark", "definition": "?"}},
        {"type": "custom", "name": "odd", "format": {"type": "grammar"}},
    ],
)
async def test_a_tool_that_cannot_be_offered_is_left_out_wherever_it_is_defined(odd):
    assert await names_of(tools=[odd, WIKI]) == "read erase"
    assert await names_of(tools=[TEAM | {"tools": [odd, function("a")]}]) == "a"
    assert await names_of(update(add=[{"definition": odd}]), tools=[function("a")]) == "a"
    removal = update(remove=[{"type": odd["type"], "name": "odd"}])
    assert await names_of(removal, tools=[odd, function("a")]) == "a"


async def test_the_last_update_of_a_setting_holds():
    def settings(**fields):
        return {"type": "configuration_update", **fields}

    shaped = {"format": {"type": "json_schema", "name": "n", "schema": {"type": "integer"}}}
    items = [settings(text=shaped, reasoning={"effort": "low"}), settings(reasoning={"effort": "none"})]
    question = await question_of(*items, reasoning={"effort": "high"})
    assert (question.schema.body, question.schema.param) == (
        {"type": "integer"},
        "input[1].text.format.schema",
    )
    assert question.template_options.thinking is False
    assert not (await question_of(settings(text={"format": {"type": "text"}}), text=shaped)).schema


async def test_a_deferred_tool_waits_until_it_is_loaded():
    later = function("later", defer_loading=True)
    tools = [later, WIKI | {"defer_loading": True}]
    found = {"type": "tool_search_output", "call_id": "s", "execution": "client", "tools": tools[1:]}
    assert await names_of(tools=[*tools, SEARCH]) == "tool_search"
    assert await names_of(found, tools=[*tools, SEARCH]) == "tool_search read erase"
    assert await names_of(update(add=again(function("later"))), tools=tools) == "later"
    assert await names_of(tools=[*tools, {"type": "tool_search"}]) == "later read erase"


async def test_a_tool_that_only_programs_may_call_is_not_offered():
    def called_by(*callers):
        marked = {"allowed_callers": list(callers)}
        return [it | marked for it in (function("a"), WIKI, {"type": "code_interpreter"})] + [
            TEAM | {"tools": [function("b") | marked]}
        ]

    assert await names_of(tools=called_by("programmatic")) == await names_of(tools=called_by()) == ""
    assert await names_of(tools=called_by("programmatic", "direct")) == "a b read erase python"


async def test_a_server_is_described_once_and_earlier_reasoning_can_be_left_out():
    question = await question_of(tools=[WIKI | {"server_description": "Our pages."}])
    assert ["Our pages." in tool.description for tool in question.tools] == [True, False]
    thought, said = {"type": "reasoning", "summary": "Hm."}, {"role": "assistant", "content": "So."}
    for context, kept in (("all_turns", 2), ("current_turn", 1)):
        question = await question_of(thought, said, USER, thought, said, reasoning={"context": context})
        assert sum(bool(message.reasoning) for message in question.messages) == kept


def accepts(matcher, text):
    copy, tokens = matcher.deep_copy(), BYTES.tokenize_str(text)
    return copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()


def held_to(definition):
    tool = CustomFormat(type="grammar", syntax="lark", definition=definition).tool("t", "", "format")
    assert "pattern" not in json.dumps(tool.for_template())
    matcher = LLMatcher(BYTES, f"start: {compile_schema(tool.parameters, arguments=True).text}")
    return lambda text: accepts(matcher, json.dumps({"input": text}, ensure_ascii=False))


@pytest.mark.parametrize(
    ("grammar", "letters"),
    [
        ('start: line+ "." LF?\nline: ("+" | "-") /(.*)/ LF -> change\n%import common.LF', "+-.\n"),
        ('?start: A ["\\"" "\\\\"] // Why.\n  | "b"i{2,3} # So.\nA: "a".."b"', 'abB"\\'),
        ('start: N ("," N)*\n%import common.SIGNED_NUMBER -> N', "1.e-,"),
        ("start: ESCAPED_STRING | C_COMMENT\n%import common (ESCAPED_STRING, C_COMMENT)", '"\\/*'),
        ('start: "a" pair{1,2}\npair: PAIR\nPAIR: "b" "é"\n%ignore " "', "abé "),
        ('start: /a|b/ /\\// "|"* "\\x61"', "ab/|"),
    ],
)
def test_a_custom_tool_takes_the_texts_that_llguidance_finds_in_its_grammar(grammar, letters):
    reference, fits, found = LLMatcher(BYTES, grammar), held_to(grammar), 0
    for length in range(6):
        for text in map("".join, itertools.product(letters, repeat=length)):
            # Lark skips what is ignored at either end too, and llguidance does not.
            expected = accepts(reference, text.strip(" "))
            assert fits(text) == expected, text
            found += expected
    assert found


@pytest.mark.parametrize(
    ("grammar", "reason"),
    [
        ('start: "(" start ")" | "a"', "start refers to itself"),
        ("start: other", "other is not defined"),
        ('start: "a") | ("b"', "brackets"),
        ('start: "a', "not closed"),
        ("start: /(?=a)a/", "cannot be enforced"),
        ("start: A\n%import secrets.A", "cannot be read"),
        ('start: r0\nr40: "a"\n' + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(40)), "written out"),
    ],
    ids=range(7),
)
def test_a_grammar_that_cannot_be_enforced_is_refused(grammar, reason):
    with pytest.raises(RequestError, match=reason):
        held_to(grammar)
