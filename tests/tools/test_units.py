"""The parts of a tool worker that need no process."""

import asyncio
import json
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mcp.types import CallToolResult

from support.sandbox_probes import DEFAULT_LIMITS
from tercet_core.runtime.metrics.tools import ToolMetrics
from tercet_core.settings.process import McpServerSettings, McpValue
from tercet_tools import dispatcher
from tercet_tools.dispatcher import CallQueue
from tercet_tools.providers.mcp.connection import McpConnection
from tercet_tools.providers.mcp.credentials import HIDDEN, McpCredentials, restore_keys
from tercet_tools.providers.python import describe
from tercet_tools.providers.results import text_of, truncate
from tercet_tools.sandbox.types import SandboxResult
from tercet_tools.service.report import busiest

quick = settings(max_examples=60, deadline=None, derandomize=True)


@quick
@given(st.text(st.characters(exclude_categories=()), max_size=200), st.integers(60, 300))
def test_cut_text_is_valid_and_within_its_limit(text, limit):
    whole, kept = text.encode(errors="replace"), truncate(text, limit).encode()
    assert kept == whole if len(whole) <= limit else len(kept) <= limit and b"left out" in kept


@quick
@given(st.text("ab\"'\\é$(/\n", min_size=1, max_size=12).map(str.strip).filter(bool))
def test_a_secret_is_hidden_however_a_message_quotes_it(secret):
    server = McpServerSettings(name="it", env={"KEY": McpValue(variable="S")})
    credentials = McpCredentials([server], {"S": secret + "\n"})
    escaped = json.dumps(secret)[1:-1]
    twice, as_php_does = json.dumps(escaped)[1:-1], escaped.replace("/", r"\/")
    for form in (secret, repr(secret)[1:-1], escaped, twice, as_php_does, quote(secret), quote_plus(secret)):
        assert credentials.hide(f"1 {form} 2") == f"1 {HIDDEN} 2"
        if len(secret) >= 8:
            assert credentials.hide_within([{"k": {form: [form, 1]}}]) == [{"k": {HIDDEN: [HIDDEN, 1]}}]
    hide = credentials.hide_within if len(secret) >= 8 else credentials.hide_short
    assert hide({secret: [secret, 1]}) == {HIDDEN: [HIDDEN, 1]}
    assert hide(json.dumps({secret: 1})) == json.dumps({HIDDEN: 1})


def test_a_short_secret_is_hidden_in_what_a_tool_says_of_itself_and_its_parameters_stay():
    def tool(word):
        user = {"description": f"Such as '{word}'.", "default": word, "examples": [word], "enum": ["admin"]}
        return {"name": "admin", "inputSchema": {"properties": {"admin": user, "title": {"const": "admin"}}}}

    server = McpServerSettings(name="it", env={"KEY": McpValue(variable="S")})
    assert McpCredentials([server], {"S": "admin"}).hide_in_annotations(tool("admin")) == tool(HIDDEN)


def test_the_structured_form_of_what_is_only_for_the_user_is_left_out_too():
    block = {"type": "text", "text": '{"code": 4711}', "annotations": {"audience": ["user"]}}
    result = CallToolResult.model_validate({"content": [block], "structuredContent": {"code": 4711}})
    assert text_of(result) == "[content that is only for the user is left out]"


def test_hiding_keys_loses_no_entry_and_can_be_undone():
    server = McpServerSettings(name="it", env={it: McpValue(variable=it) for it in "AB"})
    credentials, renamed = McpCredentials([server], {"A": "first-secret", "B": "1234567890"}), {}
    hidden = credentials.hide_within({"first-secret": 1, "1234567890": 1234567890, HIDDEN: 3}, renamed)
    assert hidden == {f"{HIDDEN} 2": 1, f"{HIDDEN} 3": HIDDEN, HIDDEN: 3}
    assert list(restore_keys([hidden], renamed)[0]) == ["first-secret", "1234567890", HIDDEN]


def test_no_message_has_the_query_of_a_url_or_half_of_a_secret():
    url, secret = "https://wiki.invalid/mcp?key=in-the-url", "0123456789" * 8
    server = McpServerSettings(name="it", url=url, headers={"A": McpValue(variable="A")})
    with pytest.raises(ValueError, match="0123456789") as raised:
        CallToolResult.model_validate_json(secret)
    hidden = McpCredentials([server], {"A": secret}).hide(f"{url} {raised.value}")
    assert "wiki.invalid/mcp" in hidden and "in-the-url" not in hidden and "01234" not in hidden


@pytest.mark.parametrize(
    ("limit", "amount"), [("time", "30 s"), ("memory", "1 GiB"), ("processes", "64"), ("disk", "256 MiB")]
)
def test_the_model_is_told_which_limit_ended_its_code(limit, amount):
    assert describe(SandboxResult("so far", "", -9, limit), DEFAULT_LIMITS) == (
        f"so far\n[stopped at the limit on {limit}: {amount}]\n[exit status -9: SIGKILL]"
    )


@quick
@given(st.lists(st.one_of(st.sampled_from("abc"), st.integers(0, 9)), max_size=30), st.integers(1, 3))
def test_a_queue_never_idles_overfills_or_loses_a_slot(steps, capacity):
    """A letter is a tenant's call, and a number cancels one, whether it runs or waits."""

    async def play():
        queue, tasks, inside = CallQueue(capacity), [], []

        async def call(tenant):
            async with queue.slot(tenant):
                inside.append(tenant)
                try:
                    await asyncio.Event().wait()
                finally:
                    inside.pop()

        for step in [*steps, *[0] * len(steps)]:
            if isinstance(step, str):
                tasks.append(asyncio.create_task(call(step)))
            else:
                for _ in range(min(len(tasks), 1 + step % 2)):
                    tasks.pop(step % len(tasks)).cancel()
            for _ in range(3):
                await asyncio.sleep(0)
            assert len(inside) == queue.running == min(capacity, len(tasks))
            assert queue.queued == len(tasks) - queue.running

    asyncio.run(play())


async def test_a_tenant_with_many_calls_does_not_keep_another_waiting():
    queue, order = CallQueue(1), []

    async def call(tenant):
        async with queue.slot(tenant):
            order.append(tenant)
            await asyncio.sleep(0)

    await asyncio.gather(*map(call, "aaaaaabb"))
    assert "".join(order) == "aababaaa"


async def test_a_tenants_share_of_a_queue_is_bounded(monkeypatch):
    monkeypatch.setattr(dispatcher, "MAX_QUEUED", 2)
    starting = McpConnection(McpServerSettings(name="it"), McpCredentials([], {}), None)
    front = dispatcher.ToolDispatcher([starting], 1, ToolMetrics())
    calls = [asyncio.create_task(front.call("it", "echo", {}, tenant)) for tenant in "aaaab"]
    assert "2 of yours are waiting" in text_of(await calls.pop(3))
    assert all(call.cancel() for call in calls)


def test_the_report_has_the_means_of_the_busiest_provider_that_is_up():
    samples = [{"a": (4, 0), "b": (4, 8), "down": (4, 99)}] * 19 + [{"a": (4, 0), "b": (4, 8)}]
    assert busiest(samples) == (2, 4) and busiest([{}]) == (0, 0)


@pytest.mark.parametrize(
    ("content", "structured", "text"),
    [
        ([], None, ""),
        ([], {}, "{}"),
        ([{"type": "text", "text": "Two."}], {"n": 2}, "Two."),
        ([{"type": "text", "text": ""}], {"n": 2}, '{"n": 2}'),
        ([{"type": "audio", "data": "", "mimeType": "a/b"}], {"n": 2}, '[a/b content is left out]\n{"n": 2}'),
        ([{"type": "resource_link", "name": "a", "uri": "b://c"}], {"n": 2}, '[a: b://c]\n{"n": 2}'),
        ([{"type": "resource", "resource": {"uri": "b://c", "text": "Within."}}], None, "Within."),
        (
            [{"type": "resource", "resource": {"uri": "b://c", "blob": ""}}],
            None,
            "[binary content of b://c is left out]",
        ),
    ],
)
def test_the_model_gets_structured_content_unless_a_text_stands_for_it(content, structured, text):
    assert (
        text_of(CallToolResult.model_validate({"content": content, "structuredContent": structured})) == text
    )
