"""Anthropic's official client, and checks of what it receives against its own types."""

import json

import anthropic
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

_EVENT = TypeAdapter(RawMessageStreamEvent)


def anthropic_client(url, **credentials):
    transport = anthropic.DefaultHttpxClient(trust_env=False, verify=False)
    credentials = credentials or {"api_key": "unused"}
    return anthropic.Anthropic(base_url=url, max_retries=0, http_client=transport, **credentials)


def valid_message(text):
    return _without_extras(Message.model_validate_json(text, strict=True))


def named_events(text):
    """Each event's name must be its type."""
    found = []
    for chunk in filter(None, text.split("\n\n")):
        name, data = chunk.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def valid_events(text):
    """Those of a whole stream, apart from pings. Its blocks must open and close in order."""
    events = [
        _without_extras(_EVENT.validate_json(json.dumps(event), strict=True))
        for event in named_events(text)
        if event["type"] != "ping"
    ]
    first, *blocks, delta, last = events
    assert (first.type, delta.type, last.type) == ("message_start", "message_delta", "message_stop")
    index, is_open = 0, False
    for event in blocks:
        assert event.index == index and is_open == (event.type != "content_block_start")
        is_open = event.type != "content_block_stop"
        index += not is_open
    assert not is_open
    return events


def _without_extras(value):
    if isinstance(value, BaseModel):
        assert set(value.model_extra or ()) <= {"timings"}
        for _, child in value:
            _without_extras(child)
    elif isinstance(value, list):
        for item in value:
            _without_extras(item)
    return value
