"""Checks the gateway's prompt, grammar and parser for one chat template against `reference.py`."""

import json
import random
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from llguidance import LLMatcher

from templates.model_files import Markers, write_model
from templates.reference import Call, Reference, Turn, call_id
from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.serving.model_registry import ResolvedModel
from tercet_gateway.serving.preprocessing import PreprocessedRequest, preprocess
from tercet_gateway.text.conversation import ChatMessage, ToolCall
from tercet_gateway.text.model import ModelText
from tercet_gateway.text.prompt.template import TemplateOptions
from tercet_gateway.text.tools import JsonSchema, ToolChoice, ToolDefinition
from tercet_gateway.types.request import ModelRevision, SamplingParams


def _tool(name: str, required: Sequence[str] = (), **properties: dict[str, Any]) -> ToolDefinition:
    described = {key: {**it, "description": f"The {key}"} for key, it in properties.items()}
    schema = {"type": "object", "properties": described, "required": [*required]}
    return ToolDefinition(name, f"About {name}.", JsonSchema(schema, name))


_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_ROW = {
    "type": "object",
    "properties": {"label": _STRING, "size": _INTEGER, "seen": {"type": "boolean"}},
    "additionalProperties": _STRING,
}
TOOLS = [
    _tool("note", ["text"], text=_STRING, year=_STRING, unit={"type": "string", "enum": ["cm", "in"]}),
    _tool(
        "store.rows-2",
        rows={"type": "array", "items": _ROW},
        best=_ROW,
        count=_INTEGER,
        ratio={"type": "number"},
        force={"type": "boolean"},
    ),
    _tool("ping"),
]
_KEYS = ("text", "year", "unit", "rows", "best", "count", "ratio", "force", "label", "size", "seen", "other")
_NOTE = Call("note", {"text": "Oslo"})
_NESTED = Call(
    "store.rows-2",
    {
        "rows": [{"label": "2024", "size": 7, "seen": True}, {"label": 'it\'s "é"\n日本'}],
        "best": {"size": -1, "other": "12"},
        "ratio": 0.25,
        "force": False,
        "count": 2024,
    },
)
_THOUGHT, _TEXT = "One thing.\n\nThen a < b.", "It is «so»:\n- a <b>\n- 日本 🦜"
TURNS = {
    "text": Turn("", _TEXT),
    "reasoning and text": Turn(_THOUGHT, _TEXT),
    "a call": Turn(calls=(_NOTE,)),
    "reasoning and a call": Turn(_THOUGHT, "", (_NOTE,)),
    "text and a call": Turn("", "Let me look.", (_NOTE,)),
    "everything": Turn(_THOUGHT, "Let me look.", (_NOTE, _NESTED, Call("ping", {}))),
    "several calls": Turn(calls=(Call("ping", {}), _NESTED, _NOTE)),
    "no arguments": Turn(calls=(Call("ping", {}),)),
    "nested values": Turn(calls=(_NESTED,)),
    "digits as a string": Turn(calls=(Call("note", {"year": "2024", "text": "true", "unit": "cm"}),)),
    "lines": Turn(calls=(Call("note", {"text": 'def f():\n\treturn {"a": "\\n"} < 1 & 2\n\n# 日本 🦜'}),)),
    "blanks": Turn(calls=(Call("note", {"text": "\n  padded \n", "year": ""}),)),
}
_ON = {"enable_thinking": True, "thinking": True, "thinking_mode": "enabled"}
_SWITCH = re.compile(
    r"enable_thinking|thinking_(budget|mode|effort)|reasoning_(effort|strength)|/no_think|elif thinking\b"
)
_LEVEL = re.compile(r"thinking_(budget|effort)|reasoning_(effort|strength)|(low|medium)_effort")


class TemplateCheck:
    """One template, with its markers as one kind of token."""

    def __init__(self, reference: Reference, folder: Path, markers: Markers) -> None:
        self.reference, self.checked = reference, set[object]()
        rendered = "".join(reference.render(reference.messages(it), reference.tools) for it in TURNS.values())
        write_model(folder, reference.source, rendered, reference.ends, _KEYS, markers)
        self.text = ModelText(folder, "the model")
        self._model = ResolvedModel("check", ModelRevision("check", None), self.text, 1 << 16, 1 << 16)
        self._prepared: dict[str, PreprocessedRequest] = {}
        self.renders_calls = "Oslo" in rendered
        self.lists_tools = "About note." in reference.render(reference.messages(None), reference.tools)

    async def faults(self) -> list[str]:
        label, found = self.text.format.summary.calls, []
        if not self.reference.render(self.reference.messages(None), self.reference.tools):
            found.append("the template fails on the script's tools")
        if label == "built-in" and (self.renders_calls or self.lists_tools):
            found.append("the template knows tools, but got the built-in format")
        for thinking in (None, True, False):
            for name, turn in TURNS.items():
                for tools in (TOOLS, ()) if not turn.calls else (TOOLS,) if self.renders_calls else ():
                    where = f"{name}{'' if tools else ' without tools'}, thinking {thinking}"
                    found += [f"{where}: {it}" for it in await self._turn_faults(turn, tools, thinking)]
        return (
            found
            + await self._effort_faults()
            + await self._text_call_faults()
            + await self._session_faults()
        )

    async def prepare(self, messages: Sequence[ChatMessage] = (), **fields: Any) -> PreprocessedRequest:
        asked = [ChatMessage("user", ("What should I do?",)), *messages]
        if (key := repr((asked, fields))) not in self._prepared:
            request = InferenceRequest("check", SamplingParams(0), asked, **fields)
            self._prepared[key] = await preprocess(request, self._model)
        return self._prepared[key]

    def _prompt(self, prepared: PreprocessedRequest) -> str:
        return self.text.tokenizer.decode(prepared.engine_requests[0].prompt)

    async def _turn_faults(
        self, turn: Turn, tools: Sequence[ToolDefinition], thinking: bool | None
    ) -> list[str]:
        reference, described = self.reference, [it.for_template() for it in tools]
        variables = (
            {} if thinking is None else _ON if thinking else {"enable_thinking": False, "thinking": False}
        )
        fields: dict[str, Any] = {"tools": tools, "template_options": TemplateOptions(variables)}
        prepared = await self.prepare(**fields)
        prompt = self._prompt(prepared)
        is_own = not tools or self.lists_tools  # Otherwise the gateway lists the tools itself.
        if is_own and prompt != (own := reference.render(reference.messages(None), described, **variables)):
            return [f"the prompt differs: {_difference(own, prompt)}"]
        shown, text = reference.written(turn, prompt, described, **variables)
        if not (shown.text or shown.calls):
            # Some templates refuse several calls, or text beside one. None may refuse a simpler turn.
            is_simple = len(turn.calls) + bool(turn.text) == 1
            return ["the script cannot find this turn in the rendering"] * is_simple
        if shown.reasoning and _is_closed(prompt):
            return []
        found = list(self._reply_faults(prepared, shown, text))
        if shown.calls and not shown.text:
            required = await self.prepare(tool_choice=ToolChoice(required=True), **fields)
            found += [f"required: {it}" for it in self._reply_faults(required, shown, text)]
        if shown.text and not shown.calls:
            found += await self._constrained_text_faults(shown, text, fields)
        if is_own and shown.calls == turn.calls and shown.text == turn.text:
            found += await self._history_faults(turn, fields, variables)
        return found

    async def _constrained_text_faults(self, shown: Turn, text: str, fields: dict[str, Any]) -> list[str]:
        answer = '{"text": "Oslo"}'
        with_schema = await self.prepare(schema=TOOLS[0].parameters, **fields)
        faults = self._reply_faults(
            with_schema, shown._replace(text=answer), text.replace(shown.text, answer)
        )
        found = [f"with a schema: {it}" for it in faults]
        banned = await self.prepare(tool_choice=ToolChoice(frozenset()), **fields)
        return found + [f"with tool_choice none: {it}" for it in self._reply_faults(banned, shown, text)]

    def _reply_faults(self, prepared: PreprocessedRequest, expected: Turn, text: str) -> Iterator[str]:
        (request,), rng = prepared.engine_requests, random.Random(0)
        case = (request.grammar and request.grammar.source, tuple(request.prompt[-8:]), text)
        if case in self.checked:
            return
        self.checked.add(case)
        tokens, end = self.text.tokenizer.encode_chat(text), min(request.stop_tokens)
        if not request.stop_tokens.isdisjoint(tokens):
            tokens = tokens[: next(at for at, it in enumerate(tokens) if it in request.stop_tokens)]
        for sizes in ([len(tokens) + 1], [1], [1, 2, 3, 7]):
            if (parsed := _parsed(prepared, [*tokens, end], lambda it=sizes: rng.choice(it))) != expected:
                yield f"{text!r} parses as {parsed}"
                break
        if request.grammar:
            matcher = LLMatcher(self.text.grammar_tokenizer().tokenizer, request.grammar.source, log_level=0)
            at = _accepted(matcher, tokens, self.text.tokenizer.added)
            if at < len(tokens) or not matcher.is_accepting():
                before, after = map(self.text.tokenizer.decode, (tokens[:at], tokens[at:]))
                yield f"the grammar refuses {after[:40]!r} after {before[-60:]!r} {matcher.get_error()[:200]}"

    async def _history_faults(
        self, turn: Turn, fields: dict[str, Any], variables: dict[str, Any]
    ) -> list[str]:
        messages, history = self.reference.messages(turn), _history(turn)
        if not turn.calls:
            messages.append(messages[0])
            history.append(ChatMessage("user", ("What should I do?",)))
        own = self.reference.render(messages, [it.for_template() for it in fields["tools"]], **variables)
        prompt = self._prompt(await self.prepare(history, **fields))
        return [] if prompt == own else [f"the next prompt differs: {_difference(own, prompt)}"]

    async def _text_call_faults(self) -> list[str]:
        """Where the gateway writes calls into history itself, or changes a turn, nothing may be lost."""
        turn = TURNS["everything"]
        prompt = self._prompt(await self.prepare(_history(turn), tools=TOOLS))
        words = ("About note.", turn.text, "Oslo", "0.25", "Result 0", "Result 1", "Result 2")
        found = [f"the next prompt lacks {it!r}" for it in words if it not in prompt]
        if not self.renders_calls and (calls := self.text.format.tool_calls):
            text = prompt[prompt.rindex(calls.openings[0]) : prompt.index("Result 0")]
            text = text[: text.rindex(calls.closings[0]) + len(calls.closings[0])]
            prepared = await self.prepare(tools=TOOLS, tool_choice=ToolChoice(required=True))
            start = self.text.format.reply_start(self._prompt(prepared), _history(turn)[:1]).within
            text = (start.closing if start in self.text.format.thoughts else "") + text.removeprefix(
                start.opening if start else ""
            )
            found += self._reply_faults(prepared, Turn(calls=turn.calls), text)
        return found

    async def _session_faults(self) -> list[str]:
        """An agent's session, with instructions, a call that was cut short, and an interruption."""
        cut = ToolCall("call_" + "0" * 24, "note", '{"text": "Word3')
        session = [
            ChatMessage("system", ("Word0",)),
            ChatMessage("user", ("Word1",)),
            ChatMessage("assistant", (), "Hm.", (cut,)),
            ChatMessage("tool", ("Word4",), call_id=cut.id, name=cut.name),
            ChatMessage("user", ("Word5",)),
            *_history(Turn("", "", (Call("note", {"text": "Word6"}), _NESTED))),
            ChatMessage("assistant", ("Word7",), "Hm."),
            ChatMessage("user", ("Word8",)),
            *_history(Turn("Hm.", "Word2", (_NOTE,))),
        ]
        request = InferenceRequest("check", SamplingParams(0), session, tools=TOOLS)
        prompt = self._prompt(await preprocess(request, self._model))
        return [f"a long session's prompt lacks Word{it}" for it in range(9) if f"Word{it}" not in prompt]

    async def _effort_faults(self) -> list[str]:
        prompts = {}
        for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
            options = TemplateOptions(thinking=effort != "none", effort=None if effort == "none" else effort)
            prompts[effort] = self._prompt(await self.prepare(template_options=options))
        source, found = self.reference.source, []
        if _SWITCH.search(source) and prompts["none"] == prompts["high"]:
            found.append("the efforts none and high give the same prompt")
        has_levels = _LEVEL.search(source) and "skip_thinking" not in source
        if has_levels and prompts["low"] == prompts["max"]:
            found.append("the efforts low and max give the same prompt")
        return found


def _accepted(matcher: LLMatcher, tokens: Sequence[int], markers: Collection[int]) -> int:
    """How many tokens the grammar takes. Its mask has only one split of fixed text, but every marker."""
    for at, token in enumerate(tokens):
        if (token in markers and not matcher.compute_logit_bias()[token]) or not matcher.try_consume_tokens(
            [token]
        ):
            return at
    return len(tokens)


def _is_closed(prompt: str) -> bool:
    return bool(re.search(r"(</think[\w:]*>|<\|END_THINKING\|>|<channel\|>|response<\|sep\|>)\s*$", prompt))


def _history(turn: Turn) -> list[ChatMessage]:
    calls = tuple(ToolCall(call_id(at), *it) for at, it in enumerate(turn.calls))
    results = [
        ChatMessage("tool", (f"Result {at}",), call_id=it.id, name=it.name) for at, it in enumerate(calls)
    ]
    return [ChatMessage("assistant", (turn.text,), turn.reasoning, calls), *results]


def _parsed(prepared: PreprocessedRequest, tokens: Sequence[int], size: Any) -> Turn | str:
    output, at, reasoning, text, calls = prepared.new_processor(), 0, "", "", list[list[str]]()
    while not output.finish:
        piece = tokens[at : (at := at + size())]
        text += output.feed(piece, (), "stop" if at >= len(tokens) else None)
        reasoning += output.parsed.reasoning if output.parsed else ""
        for delta in output.parsed.calls if output.parsed else ():
            calls += [[delta.name, ""]] if delta.name else []
            calls[delta.number][1] += delta.arguments
    if output.finish != ("tool_calls" if calls else "stop"):
        return f"an incomplete reply: {calls}"
    return Turn(reasoning, text, tuple(Call(name, json.loads(arguments)) for name, arguments in calls))


def _difference(own: str, ours: str) -> str:
    at = next(
        (at for at, (a, b) in enumerate(zip(own, ours, strict=False)) if a != b), min(len(own), len(ours))
    )
    return f"after {own[max(at - 30, 0) : at]!r} it has {ours[at : at + 60]!r}, not {own[at : at + 60]!r}"
