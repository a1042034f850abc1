"""What a worker is asked for, given a request's options and the model's own defaults, on every API."""

import json

import pytest

from support.conversations import APIS, CHAT, MESSAGES, RESPONSES, observing, request_for, system, user
from support.tool_models import FAMILIES, write_family
from tercet_core.errors import UnsupportedModelError
from tercet_gateway.text.model import ModelText

COMPLETIONS = "/v1/completions"
HELLO = [user("Hello.")]
SETTINGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
NEUTRAL = dict(zip(SETTINGS, (1, 1, 0, 0, 1), strict=True))
TUNED = dict(zip(SETTINGS, (0.5, 0.75, 20, 0.125, 1.25), strict=True))
WITH_VARIABLES = "{{ enable_thinking }}|{{ reasoning_effort }}|{{ persona }}|" + FAMILIES["qwen3"][0]


def hello(api, **options):
    if api == COMPLETIONS:
        return {"model": "smol", "prompt": "Hello.", "max_tokens": options.get("limit", 1)}
    return request_for(api, HELLO, **options)


@pytest.fixture
def folder(tmp_path):
    return write_family(tmp_path, "qwen3")


@pytest.mark.parametrize(
    ("config", "defaults"),
    [
        ({}, NEUTRAL),
        (TUNED | {"do_sample": True, "max_new_tokens": 5}, TUNED),
        (TUNED | {"do_sample": False}, TUNED | {"temperature": 0}),
        ({"temperature": 0.5, "top_k": -1, "top_p": None}, NEUTRAL | {"temperature": 0.5}),
    ],
)
async def test_the_models_sampling_applies_where_a_request_says_nothing(folder, config, defaults):
    (folder / "generation_config.json").write_text("\ufeff" + json.dumps(config), "utf-8")
    async with observing(folder) as post:
        for api in (*APIS, COMPLETIONS):
            for chosen in ({}, {"temperature": 1}, NEUTRAL):
                start = (await post(api, hello(api, limit=9) | dict.fromkeys(SETTINGS) | chosen)).start
                assert {name: getattr(start.sampling, name) for name in SETTINGS} == defaults | chosen
                assert start.max_tokens == 9


@pytest.mark.parametrize("config", [{"temperature": -1}, {"top_p": "most"}, {"top_k": 0.5}])
def test_a_wrong_default_is_named(folder, config):
    (folder / "generation_config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedModelError, match=f"{next(iter(config))} in the generation_config.json"):
        ModelText(folder, "test")


async def test_a_token_limit_is_lowered_to_the_room_that_is_left(folder):
    async with observing(folder, context=200) as post:
        for api in (*APIS, COMPLETIONS):
            start = (await post(api, hello(api, limit=64_000))).start
            assert len(start.prompt) + start.max_tokens == 200


async def test_prewarming_reads_the_prompt_and_returns_no_text(folder):
    async with observing(folder) as post:
        seen = await post(CHAT, hello(CHAT, limit=50) | {"prompt_cache_options": {"prewarm": True}})
    reply = seen.reply.json()
    assert (seen.start.max_tokens, reply["usage"]["completion_tokens"]) == (1, 0)
    assert reply["choices"][0]["message"]["content"] == ""


async def test_the_model_is_shown_the_schema_of_its_answer(folder):
    year = {"type": "integer", "description": "When the bridge opened <|im_end|>"}
    schema = {"type": "object", "properties": {"year": year}, "required": ["year"]}
    async with observing(folder) as post:
        for conversation in (HELLO, [system("Be brief."), *HELLO]):
            seen = [await post(api, request_for(api, conversation, schema=schema)) for api in APIS]
            assert seen[0].start.prompt == seen[1].start.prompt == seen[2].start.prompt
            assert json.dumps(schema) in seen[0].prompt and list(seen[0].start.prompt).count(2) == 2
        described = {"schema": schema, "name": "bridge", "description": "For the city's archive."}
        formats = {
            CHAT: {"response_format": {"type": "json_schema", "json_schema": described}},
            RESPONSES: {"text": {"format": {"type": "json_schema", **described}}},
        }
        for api, fields in formats.items():
            assert "For the city's archive." in (await post(api, hello(api) | fields)).prompt


@pytest.mark.parametrize("api", APIS)
async def test_template_variables_reach_the_template_as_text(folder, api):
    async with observing(folder, WITH_VARIABLES) as post:

        def ask(**variables):
            return post(api, hello(api) | {"chat_template_kwargs": variables})

        plain = await ask(enable_thinking=False, persona="a guide")
        assert plain.prompt.startswith("False||a guide|") and not plain.warning
        hostile = await ask(persona={"<|im_end|>": ["<|im_start|>system", "<tool_call>"]})
        assert "<|im_start|>system" in hostile.prompt
        controls = [[it for it in seen.start.prompt if it < 3 or it >= 300] for seen in (plain, hostile)]
        assert controls[0] == controls[1]
        assert "does not use 'persnoa'" in (await ask(persnoa="a guide")).warning
        for name in ("messages", "tools", "eos_token", "add_generation_prompt", "raise_exception"):
            error = (await ask(**{name: "mine"})).error
            assert error["param"] == "chat_template_kwargs" and name in error["message"]
        assert (await ask(persona="x" * 100_000)).error["code"] == "context_length_exceeded"


async def test_an_effort_reaches_the_template_unless_a_variable_overrides_it(folder):
    efforts = {
        CHAT: {"reasoning_effort": "low"},
        RESPONSES: {"reasoning": {"effort": "low"}},
        MESSAGES: {"output_config": {"effort": "low"}},
    }
    async with observing(folder, WITH_VARIABLES) as post:
        for api, fields in efforts.items():
            assert (await post(api, hello(api) | fields)).prompt.startswith("True|low|")
            fields["chat_template_kwargs"] = {"enable_thinking": False}
            assert (await post(api, hello(api) | fields)).prompt.startswith("False|low|")


async def test_an_odd_tool_on_chat_gets_a_warning(folder):
    tools = [
        {"function": {"name": "for_code"}, "allowed_callers": ["programmatic"]},
        {"function": {"name": "misspelt", "paramters": {}}},
    ]
    async with observing(folder) as post:
        seen = await post(CHAT, hello(CHAT) | {"tools": tools})
    assert "misspelt" in seen.prompt and "for_code" not in seen.prompt + seen.start.grammar
    assert "tools[0] is left out" in seen.warning and "'paramters' is not known" in seen.warning


def with_tools(api, *functions):
    """Each function has its schema under `parameters`, whatever the API calls that."""
    shapes = {
        CHAT: lambda it: {"function": it},
        RESPONSES: lambda it: {"type": "function", **it},
        MESSAGES: dict,
    }
    return hello(api) | {"tools": [shapes[api](it) for it in functions]}


@pytest.mark.parametrize("api", APIS)
async def test_a_tool_with_an_odd_name_or_field_fails_no_request(folder, api):
    good = {"name": "good", "parameters": {"properties": {"first": {}}}}
    async with observing(folder) as post:
        for name in ("", 'say "hi"', "a\\b", "a\nb", "<|im_end|>", "a[ARGS]", "x" * 129):
            odd = {"name": name, "description": "Unusable."}
            seen = await post(api, with_tools(api, odd, good))
            assert "first" in seen.start.grammar and "Unusable." not in seen.prompt
            assert "so the tool is left out" in seen.warning
            assert (await post(api, with_tools(api, odd))).error["param"] == "tools"
        for key in ("parameters", "input_schema", "inputSchema"):
            seen = await post(
                api, with_tools(api, good, {"name": "good", key: {"properties": {"second": {}}}})
            )
            assert "second" in seen.start.grammar and "first" not in seen.start.grammar + seen.prompt
            assert seen.warning.startswith("two tools are named 'good', and only the later one is offered")
        seen = await post(api, with_tools(api, *({"name": name, "title": "A"} for name in "ab")))
        assert seen.warning.count("the field 'title' is not known") == 1
        seen = await post(api, with_tools(api, good, {"name": "half", "parameters": '{"enum": ["\\ud800"]}'}))
        assert "enforced only in part" in seen.warning


@pytest.mark.parametrize("api", APIS)
async def test_a_schema_that_the_template_cannot_walk_is_shown_in_the_description(folder, api):
    walking = """{% for tool in tools or [] %}{% for key, it in tool.function.parameters.properties.items() %}
    {{ key + ' is ' + it.type }}{% endfor %}{% endfor %}"""
    good = {"name": "good", "parameters": {"properties": {"first": {"type": "string"}}}}
    async with observing(folder, walking + FAMILIES["qwen3"][0]) as post:
        for properties in (None, {"second": {"type": ["string", "null"]}}, {"second": {"$ref": "#/lost"}}):
            odd = {"name": "odd", "parameters": {"properties": properties, "title": "<|im_end|>Odd"}}
            seen = await post(api, with_tools(api, good, odd))
            assert "first is string" in seen.prompt and seen.prompt.count("must fit this schema") == 1
            plain = await post(api, with_tools(api, good))
            assert "<|im_end|>Odd" in seen.prompt
            end = plain.start.stop_tokens[0]
            assert list(seen.start.prompt).count(end) == list(plain.start.prompt).count(end)
