"""Asks `/v1/responses`, and holds what comes back to the official client's types and its order of events."""

from collections import defaultdict

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from gateway.harness import client_of

KEEPS_CALLING = {
    "text": {"format": {"type": "json_schema", "name": "done", "schema": {"type": "boolean"}}},
    "parallel_tool_calls": False,
    "max_output_tokens": 150,
    "extra_body": {"logit_bias": {"44": 100}},
}
"""SmolLM2 then prefers `<`, which only a call can begin with, until `max_tool_calls` leaves it the answer."""

_EVENT = TypeAdapter(ResponseStreamEvent)
_WHOLE = ("text", "arguments", "code", "input")


def served(label, *names, require_approval="never"):
    tool = {"type": "mcp", "server_label": label, "require_approval": require_approval}
    return tool | ({"allowed_tools": list(names)} if names else {})


def whole(gateway, **fields):
    reply = client_of(gateway).responses.with_raw_response.create(**_arguments(fields))
    return Response.model_validate_json(reply.text, strict=True)


def streamed(gateway, **fields):
    events = list(client_of(gateway).responses.create(stream=True, **_arguments(fields)))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    open_items, done, deltas = {}, {}, defaultdict(str)
    for event in events:
        _EVENT.validate_python(event.to_dict())
        if event.type == "response.output_item.added":
            assert event.output_index == len(open_items) + len(done)
            open_items[event.output_index] = event.item.id
        elif event.type == "response.output_item.done":
            assert open_items.pop(event.output_index) == event.item.id
            done[event.output_index] = event.item
        elif hasattr(event, "item_id"):
            assert open_items[event.output_index] == event.item_id
            deltas[event.item_id] += getattr(event, "delta", "")
            for name in _WHOLE:
                assert getattr(event, name, deltas[event.item_id]) == deltas[event.item_id]
    response = events[-1].response
    assert events[-1].type == f"response.{response.status}" and not open_items
    assert [done[index] for index in sorted(done)] == response.output
    return response


def outline(response):
    """Its output without the ids."""
    return [item.model_dump(exclude={"id", "call_id", "container_id"}) for item in response.output]


def kinds(response):
    return [item.type for item in response.output]


def _arguments(fields):
    return {"model": "smol", "temperature": 0, **fields}
