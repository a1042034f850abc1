"""What is learned of a template's prompts, and what happens when its formats cannot be learned."""

from dataclasses import replace

import pytest

from support.template_kinds import KINDS, arguments, calls, template, thought
from support.tool_models import write_family
from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.prompt.template import TemplateOptions
from tercet_gateway.text.tools import JsonSchema, ToolDefinition
from tercet_gateway.types.errors import RequestError

ASK = ChatMessage("user", ("Go.",))
TOOLS = [ToolDefinition("get", "about get", JsonSchema({"properties": {"key": {"type": "string"}}}, ""))]
NAME, JSON, TEXT = "{{ c.function.name }}", "{{ c.function.arguments | tojson }}", "{{ m.content }}"
CALL = calls(f"<go>{NAME}<with>{JSON}</go>")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("model"), "wrapped")
    return lambda source: ModelText(folder, "test", source)


def prompt(text, messages=(ASK,), tools=(), **options):
    return text.tokenizer.decode(text.encode_chat(messages, 4096, tools, TemplateOptions(**options)).tokens)


def history(text="", reasoning="", count=1):
    made = tuple(ToolCall(f"call_{'0' * 20}{at}", "get", {"key": f"k{at}"}) for at in range(count))
    results = [ChatMessage("tool", (f"r{at}",), call_id=it.id, name="get") for at, it in enumerate(made)]
    return [ASK, ChatMessage("assistant", (text,), reasoning, made), *results]


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (TEXT, "lists tools, but does not show"),
        (calls(f"<go>{JSON}<to>{NAME}</go>"), "name and then its arguments"),
        (calls(f"<go>{NAME}:{arguments('{{ v }}', ',')}</go>"), "neither as JSON nor one by one"),
        (calls(f"<go>{NAME}{arguments('<k>{{ k }}<v>{{ v | e }}</v>')}</go>"), "notation that is not known"),
        (calls(f"{NAME}<with>{JSON}"), "does not mark the start"),
        (calls(f"<go>{NAME}<|im_end|>{JSON}</go>"), "token that stops the model"),
        (calls(f"<go>{NAME}<with>{JSON}</{NAME}>"), "repeats a call's name"),
        (
            calls(f"<go>{NAME}{{{{ c.function.arguments | tojson | replace('2024', '24') }}}}</go>"),
            "parse back",
        ),
    ],
)
def test_an_unknown_call_format_is_refused_by_its_cause_and_plain_chat_works(load, reply, reason):
    text = load(template(reply if reply == TEXT else TEXT + reply))
    assert text.format.summary.calls == "unknown" and reason in text.format.summary.problem
    assert "Go." in prompt(text)
    for messages, tools, param in (([ASK], TOOLS, "tools"), (history(), (), "messages")):
        with pytest.raises(RequestError, match=reason) as refusal:
            prompt(text, messages, tools)
        assert (refusal.value.status, refusal.value.param) == (400, param)


def test_a_template_that_fails_on_tools_does_not_get_the_built_in_format(load):
    text = load("{{ raise_exception('no tools here') if tools }}" + template(TEXT))
    assert text.format.summary.calls == "unknown" and "no tools here" in text.format.summary.problem


def test_reasoning_without_markers_is_refused_only_when_it_is_asked_for(load):
    text = load(template(thought("", " ") + TEXT + CALL))
    assert text.format.summary[:2] == ("json", "unknown") and "Go." in prompt(text, tools=TOOLS)
    with pytest.raises(RequestError, match="format for reasoning is unknown"):
        prompt(text, thinking=True)


_PARTS = "{% for p in m.content if m.content is not string %}"
_THINKING_PART = _PARTS + "{{ '<t>' + p.thinking + '</t>' if p.type == 'thinking' else p.text }}{% endfor %}"
_ONE_CALL = "{{ raise_exception('one') if m.tool_calls | length > 1 }}"
_NOT_BOTH = "{{ raise_exception('both') if m.thinking and m.content and m.tool_calls }}"


@pytest.mark.parametrize(
    ("reply", "messages", "expected"),
    [
        (
            TEXT + calls(f"<go>{NAME}{{{{ '<with>' + c.function.arguments }}}}"),
            history(),
            '<with>{"key": "k0"}',
        ),
        (f"{{% if m.content is none %}}{CALL}{{% else %}}{TEXT}{{% endif %}}", history(), "<go>get<with>"),
        (
            _THINKING_PART + "{{ m.content if m.content is string }}" + CALL,
            history("a", "b"),
            "<t>b</t>a<go>",
        ),
        ("<t>{{ m.reasoning_content + '' }}</t>" + TEXT + CALL, history(), "<t></t><go>"),
        (
            TEXT + calls(f"{{{{ c.id }}}}<|tool_call_argument_begin|>{JSON}<end>", before="<go>"),
            history(count=2),
            "<end>functions.get:1<|tool_call_argument_begin|>",
        ),
        (
            _ONE_CALL + TEXT + CALL,
            history(count=2),
            'r0<|im_end|><|im_start|>assistant\n<go>get<with>{"key": "k1"}',
        ),
        (
            "{{ m.content if not m.tool_calls }}" + CALL,
            history("a"),
            "a<|im_end|><|im_start|>assistant\n<go>",
        ),
        (
            _NOT_BOTH
            + "<t>{{ m.thinking or m.content if m.tool_calls }}</t>{{ m.content if not m.tool_calls }}"
            + CALL,
            history("a", "b"),
            "<t>b\n\na</t><go>",
        ),
    ],
    ids=["string", "null", "part", "required", "counted ids", "one call", "text apart", "text as reasoning"],
)
def test_history_is_given_in_the_shape_that_the_template_wants(load, reply, messages, expected):
    assert expected in prompt(load(template(reply)), messages, TOOLS)


def test_arguments_that_were_cut_short_stay_in_a_history_of_tags(load):
    text = load(KINDS["parameters"][0])
    ask, made, result = history()
    cut = replace(made, tool_calls=(made.tool_calls[0]._replace(arguments='{"key": "cu'),))
    assert '{"key": "cu\n</parameter>' in prompt(text, [ask, cut, result], TOOLS)


def test_a_template_that_refuses_an_empty_reply_gets_a_blank_one(load):
    text = load(
        template("{{ raise_exception('empty') if not m.content and not m.tool_calls }}" + TEXT + CALL)
    )
    assert "assistant\n <|im_end|>" in prompt(text, [ASK, ChatMessage("assistant"), ASK])


def test_text_is_kept_if_the_template_shows_it_only_beside_the_first_calls(load):
    text = load(template("{{ m.content if loop.index < 3 or not m.tool_calls }}" + CALL))
    rendered = prompt(text, [*history("one"), *history("two")[1:]], TOOLS)
    assert "one<go>" in rendered and "two<|im_end|>" in rendered


def test_a_template_that_lists_no_tools_has_them_listed_with_its_own_format(load):
    text = load(template(TEXT + CALL).replace("{{ tools | tojson }}", ""))
    rendered = prompt(text, tools=TOOLS)
    assert "about get" in rendered and '<go>tool_name<with>{"argument": "value"}</go>' in rendered


def test_the_next_roles_token_ends_a_chat_reply_but_no_completion(load):
    source = (
        template(TEXT + CALL)
        .replace("<|im_end|>", "")
        .replace("<|im_start|>{{ m.role }}", "<|say|>{{ m.role }}")
    )
    text = load(source.replace("<|im_start|>", "<|say|>"))
    assert text.chat_stop_tokens - text.stop_tokens == {text.tokenizer.token_id("<|say|>")}


_ONLY = "{{ raise_exception('no') if thinking_effort and thinking_effort not in ['low', 'high', 'max'] }}"


@pytest.mark.parametrize(
    ("switch", "none", "low", "medium", "most"),
    [
        ("{{ thinking }}", "False", "True", "True", "True"),
        ("{{ disable_reasoning }}", "True", "False", "False", "False"),
        ("{{ thinking_mode }}", "disabled", "enabled", "enabled", "enabled"),
        ("{{ thinking_budget }}", "0", "1024", "4096", "-1"),
        ("{{ reasoning_effort }}", "low", "low", "medium", "high"),
        ("{{ 'brief' if low_effort }}", "brief", "brief", "", ""),
        (_ONLY + "{{ thinking_effort }}", "low", "low", "high", "max"),
        ("{{ 'off' if reasoning_effort == 'none' else 'on' }}", "off", "on", "on", "on"),
        ("{{ 'long' if reasoning_effort == 'max' }}", "", "", "", "long"),
        ("{{ 'high' if reasoning_effort == 'high' else 'max' }}", "high", "high", "high", "max"),
        ("{{ '/no_think' in messages[0].content }}", "True", "False", "False", "False"),
    ],
)
def test_an_effort_reaches_whichever_switch_the_template_has(load, switch, none, low, medium, most):
    text = load(f"{template(TEXT + CALL)}[{switch}]")
    for effort, expected in ((None, none), ("low", low), ("medium", medium), ("max", most)):
        assert prompt(text, thinking=bool(effort), effort=effort).endswith(f"[{expected}]"), effort
        assert not text.renderer.unused_variables(TemplateOptions(thinking=bool(effort), effort=effort))


def test_an_effort_that_reaches_no_switch_is_reported(load):
    renderer = load(template(TEXT + CALL)).renderer
    assert renderer.unused_variables(TemplateOptions(thinking=True, effort="low")) == ["reasoning_effort"]
    assert renderer.unused_variables(TemplateOptions(thinking=False)) == []
