"""A seeded mix of requests, and a client that boils each reply down to what must never change."""

import asyncio
import json
import random
from dataclasses import dataclass

_WORDS = "the a of to and in river city market year people water road night number house light field".split()  # noqa: SIM905
_KINDS = ["stream"] * 8 + ["whole"] * 3 + ["choices", "schema", "messages"] + ["flex"] * 4 + ["loop"] * 2
_SCHEMA = {"type": "array", "items": {"enum": _WORDS}, "minItems": 12, "maxItems": 12}


class Refused(Exception):
    pass


@dataclass(eq=False)
class Case:
    kind: str
    path: str
    body: dict


def make_cases(chance, count, output_tokens, loop_fields):
    openings = [" ".join(chance.choices(_WORDS, k=chance.choice([2, 40, 90]))) for _ in range(6)]
    return [
        _case(_KINDS[number % len(_KINDS)], chance, chance.choice(openings), output_tokens, loop_fields)
        for number in range(count)
    ]


def _case(kind, chance, opening, output_tokens, loop_fields):
    text = f"{opening} {' '.join(chance.choices(_WORDS, k=chance.randint(1, 80)))}"
    body = {"model": "smol", "temperature": chance.choice([0, 0.9]), "seed": chance.getrandbits(32)}
    if kind == "loop":
        asked = f"Run this code: print({chance.randint(2, 99)}*{chance.randint(2, 99)})"
        tools = {"tools": [{"type": "code_interpreter", "container": {"type": "auto"}}], "max_tool_calls": 1}
        tools |= {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 120}
        fields = {"input": asked, "temperature": 0, "include": ["code_interpreter_call.outputs"]}
        return Case(kind, "/v1/responses", body | tools | fields | loop_fields | {"stream": True})
    body |= {"max_tokens": chance.randint(output_tokens // 4, output_tokens), "stream": kind != "whole"}
    messages = [{"role": "user", "content": text}]
    if kind == "messages":
        del body["seed"]
        return Case(kind, "/v1/messages", body | {"messages": messages, "temperature": 0})
    if kind == "schema":
        form = {"type": "json_schema", "json_schema": {"name": "words", "schema": _SCHEMA}}
        return Case(kind, "/v1/chat/completions", body | {"messages": messages, "response_format": form})
    body |= {"prompt": text, "ignore_eos": True, "frequency_penalty": chance.choice([0, 0.5])}
    extra = {"choices": {"n": 3}, "flex": {"service_tier": "flex"}}.get(kind, {})
    return Case(kind, "/v1/completions", body | extra)


async def ask(session, case, tenant):
    """Each choice's text and ending. Raises Refused for 429, and AssertionError for any other failure."""
    async with session.post(case.path, json=case.body, headers={"X-Tenant": tenant}) as reply:
        text = await reply.text()
    if reply.status == 429:
        assert int(reply.headers["Retry-After"]) > 0
        raise Refused
    assert reply.status == 200, text
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")] or [text]
    events = [json.loads(line) for line in lines if line != "[DONE]"]
    assert not events[-1].get("error"), events[-1]
    if case.kind == "loop":
        response = events[-1]["response"]
        assert not response["error"], response["error"]
        return [
            (it["type"], it.get("code"), it.get("outputs"), it.get("content")) for it in response["output"]
        ]
    if case.kind == "messages":
        assert events[-1]["type"] == "message_stop"
        return "".join(event.get("delta", {}).get("text", "") for event in events)
    assert lines[-1] == "[DONE]" or not case.body["stream"]
    texts = {}
    for choice in (choice for event in events for choice in event["choices"]):
        piece = choice.get("text") or choice.get("delta", {}).get("content") or ""
        texts[choice["index"]] = texts.get(choice["index"], "") + piece + (choice["finish_reason"] or "")
    return texts


class Crowd:
    """Clients that send the cases again and again, under several tenants, and sometimes hang up."""

    def __init__(self, session, references, seed):
        self.counts = {"sent": 0, "right": 0, "cancelled": 0, "refused": 0}
        self.wrong = []
        self._session = session
        self._references = references
        self._cases = list(references)
        self._seed = seed

    async def run(self, clients, goes_on, pause=0.0):
        await asyncio.gather(*(self._client(goes_on, pause) for _ in range(clients)))

    async def _client(self, goes_on, pause):
        while goes_on() and len(self.wrong) < 10:
            self.counts["sent"] += 1
            chance = random.Random(f"{self._seed} {self.counts['sent']}")
            case, patience = chance.choice(self._cases), 10 ** chance.uniform(-3, 0)
            cancels = chance.random() < 0.15
            try:
                async with asyncio.timeout(patience if cancels else 240):
                    answer = await ask(self._session, case, f"tenant-{chance.randrange(12)}")
                assert answer == self._references[case], f"{answer} != {self._references[case]}"
            except Refused:
                self.counts["refused"] += 1
                await asyncio.sleep(0.3)
            except Exception as error:
                if cancels and isinstance(error, TimeoutError):
                    self.counts["cancelled"] += 1
                else:
                    self.wrong.append(f"{case.kind}: {error!r}"[:1000])
            else:
                self.counts["right"] += 1
            await asyncio.sleep(pause)
