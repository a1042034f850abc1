"""What a chat template renders according to transformers, and what its model would therefore write."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]

BOS, EOS = "<|bos|>", "<|eos|>"
ENDS = (
    *(
        "<|im_end|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|end_of_text|>",
        "<|eot|>",
        "<end_of_turn>",
        "<turn|>",
        "[e~[",
    ),
    *("<|tool_response>", "<|user|>", "<|observation|>", "<|return|>", "<|call|>", "<|END_OF_TURN_TOKEN|>"),
    *(
        "<\uff5cend\u2581of\u2581sentence\uff5c>",
        "<\uff5chy_eos:opensource\uff5c>",
        "<seed:eos>",
        "<SPECIAL_12>",
    ),
    *(
        "<|assistant_end|>",
        "<|tools_suffix|>",
        "<|ifm|im_end|>",
        "<|end_of_msg|>",
        "<end_of_sentence>",
        "<sep>",
    ),
    *(
        "<|role_end|>",
        "</s>",
        "</assistant>",
        "<|content_model_end_sampling|>",
        "<|calls|>",
        "<end_of_utterance>",
    ),
)
"""Tokens that end turns in these families. A model's generation config would list them."""
_ENDS_WHERE_ALONE = ("<|end|>", "<|message_sep|>")
"""These end turns too, except in a template that also puts them between a turn's parts."""
_BETWEEN_PARTS = ("<|channel|>", "<|think|>", "assistant<|role_sep|>\n<|message_sep|>")
_THINK_TAG = re.compile(r"</?[\w|:]*think[\w:]*>|<\|(?:START|END)_THINKING\|>|<\|channel>thought|<channel\|>")
_NEXT_ROLE = re.compile(
    r"(<\|end\|><\|start\|>user|<\|begin\|>user|(?<=<\|message_sep\|>)\s*(user|function result)"
    r"|<\|START_OF_TURN_TOKEN\|>|<\uff5ctool\u2581outputs\u2581begin|\s*User:).*",
    re.DOTALL,
)
"""Where history goes on to the next message with no end token."""
_TEXT_AS_REASONING = ("{}<|END_THINKING|>", "analysis<|message|>{}<")
_LONG_PROMPT = 400
_QUESTION = "What should I do?"


class Call(NamedTuple):
    """One tool call."""

    name: str
    arguments: Mapping[str, object]


class Turn(NamedTuple):
    """What the assistant says in one turn."""

    reasoning: str = ""
    text: str = ""
    calls: tuple[Call, ...] = ()


class Shape(NamedTuple):
    """One way to give messages to a template."""

    reasoning: str = "fields"
    parts: bool = False
    null_content: bool = False
    string_arguments: bool = False


def call_id(number: int) -> str:
    return f"abcdefgh{number}"


class Reference:
    """One template, with the shape of messages in which it shows the most."""

    def __init__(self, source: str, tools: Sequence[Json]) -> None:
        self.source, self.tools = source, tools
        self._rendered: dict[str, str] = {}
        self.in_transformers = True
        """False once a rendering has needed plain Jinja, as some written for llama.cpp do."""
        shapes = itertools.product(("fields", "part", "block", "always"), *[(False, True)] * 3)
        self.shape = max(itertools.starmap(Shape, shapes), key=self._score)
        text = source + self.render([*self.messages(Turn(text="a")), *self.messages(None)], tools)
        text += self.render(self.messages(Turn(calls=(Call("note", {}),))), tools)
        alone = () if any(it in text for it in _BETWEEN_PARTS) else _ENDS_WHERE_ALONE
        self.ends = [EOS, *(it for it in (*ENDS, *alone) if it in text)]
        if "<|user|>" in self.ends and "<|observation|>" not in self.ends:
            self.ends.remove("<|user|>")

    def messages(self, turn: Turn | None, shape: Shape | None = None) -> list[Json]:
        """The question, the turn, and the results of its calls."""
        shape = shape or self.shape

        def content(text: str) -> object:
            return [{"type": "text", "text": text}] if shape.parts else text

        question = {"role": "user", "content": content(_QUESTION)}
        if turn is None:
            return [question]
        reply: Json = {"role": "assistant", "content": content(turn.text)}
        if turn.calls and not turn.text and shape.null_content:
            reply["content"] = None
        if shape.reasoning == "block":
            blocks = [{"type": "thoughts", "text": turn.reasoning}, {"type": "response", "text": turn.text}]
            reply["content"] = {"blocks": [it for it in blocks if it["text"]]}
        elif turn.reasoning and shape.reasoning == "part":
            parts = [{"type": "thinking", "thinking": turn.reasoning}, {"type": "text", "text": turn.text}]
            reply["content"] = parts[: 1 + bool(turn.text)]
        elif turn.reasoning or shape.reasoning == "always":
            reply |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.reasoning)
        results = []
        for number, (name, arguments) in enumerate(turn.calls):
            is_kimi = "<|tool_call_argument_begin|>" in self.source
            own_id = f"functions.{name}:{number}" if is_kimi else call_id(number)
            given = json.dumps(arguments, ensure_ascii=False) if shape.string_arguments else arguments
            function = {"name": name, "arguments": given}
            reply.setdefault("tool_calls", []).append(
                {"id": own_id, "type": "function", "function": function}
            )
            results.append(
                {"role": "tool", "content": content(f"Result {number}"), "tool_call_id": own_id, "name": name}
            )
        return [question, reply, *results]

    def render(
        self, messages: Sequence[Json], tools: Sequence[Json], prompts: bool = True, **more: Any
    ) -> str:
        """Empty if the template fails."""
        if (key := repr((messages, bool(tools), prompts, more))) not in self._rendered:
            self._rendered[key] = self._render(messages, tools, prompts, more)
        return self._rendered[key]

    def _render(self, messages: Sequence[Json], tools: Sequence[Json], prompts: bool, more: Json) -> str:
        more = {
            "bos_token": BOS,
            "eos_token": EOS,
            "add_generation_prompt": prompts,
            "tools": tools or None,
        } | more
        if "+ functions" in self.source:
            more |= {"functions": json.dumps(tools, indent=2), "datetime": f"{datetime.now():%b %d %Y}"}
        try:
            return str(render_jinja_template([list(messages)], chat_template=self.source, **more)[0][0])
        except Exception as error:
            if not tools and "'NoneType' object is not iterable" in str(error):  # It is only for tools.
                return (
                    self._render(messages, [], prompts, more | {"tools": []}) if more["tools"] is None else ""
                )
            if "'append'" not in str(error) and "generator" not in str(error):
                return ""
        self.in_transformers = False
        try:
            return _in_plain_jinja(self.source).render(messages=messages, **more)
        except Exception:
            return ""

    def written(self, turn: Turn, prompt: str, tools: Sequence[Json], **variables: Any) -> tuple[Turn, str]:
        """How much of the turn the template shows, and what the model writes for it before its end token."""
        messages = self.messages(turn)
        rendering = self.render(messages, tools, False, **variables)
        if turn.calls or not turn.reasoning or turn.reasoning not in rendering:
            follower = json.loads(json.dumps(messages[:1]).replace(_QUESTION, "Result?"))
            rendering = self.render(messages if turn.calls else messages + follower, tools, **variables)
        asked, text = (it.partition(_QUESTION)[2] for it in (prompt, rendering))
        if len(asked) > _LONG_PROMPT:  # A last system message, which history puts elsewhere.
            asked = asked[asked.rindex("<|END_OF_TURN_TOKEN|>") :]
        if not text.startswith("/nothink"):  # GLM adds this to the last question.
            asked = asked.removeprefix("/nothink")
        shared = next((at for at, it in enumerate(asked) if text[at : at + 1] != it), len(asked))
        if shared < len(asked):
            shared = len(re.sub(r"<[^<>]*$", "", asked[:shared]))
        opened, text = asked[shared:].strip(), text[shared:].partition("Result")[0]
        text = text[: min((at for it in self.ends if (at := text.find(it)) >= 0), default=len(text))]
        text = _NEXT_ROLE.sub("", text)
        calls = tuple(it for it in turn.calls if it.name in text)
        shown = Turn(turn.reasoning * (turn.reasoning in text), turn.text * (turn.text in text), calls)
        if turn.text and any(it.format(turn.text) in text for it in _TEXT_AS_REASONING):
            shown = shown._replace(reasoning=turn.text, text="")
        return _after_opened(opened, shown, text) if opened and not shown.reasoning else (shown, text)

    def _score(self, shape: Shape) -> int:
        turns = [
            Turn("Because.", "Hello."),
            Turn("Because.", "", (Call("note", {"text": "Value."}),)),
            Turn("", "Hi."),
        ]
        texts = [
            self.render(
                self.messages(it, shape), self.tools if it.calls else (), bool(it.calls), enable_thinking=True
            )
            for it in turns
        ]
        shown = [word in text for word, text in zip(("Hello.", "Value.", "Hi."), texts, strict=True)]
        printed = any(
            it in "".join(texts)
            for it in (
                "{'text': 'Value.'}",
                "'type': 'text'",
                '"Because."',
                "'Because.'",
                '\\"Value',
                '"Hello."',
            )
        )
        return 2 * sum(shown) + any("Because." in it for it in texts) - 9 * printed


@cache
def _in_plain_jinja(source: str) -> jinja2.Template:
    environment = jinja2.Environment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda it, **how: json.dumps(it, ensure_ascii=False, default=list, **how)
    return environment.from_string(source)


def _after_opened(opened: str, shown: Turn, text: str) -> tuple[Turn, str]:
    """The prompt has opened or closed reasoning, which history leaves out."""
    while match := _THINK_TAG.match(text.lstrip()):
        text = text.lstrip()[match.end() :]
    last = [opened, *_THINK_TAG.findall(opened)][-1]
    closings = {
        "<|START_THINKING|>": "<|END_THINKING|>",
        "<|channel>thought": "<channel|>",
        "Here are my reasoning steps:": "\n[BEGIN FINAL RESPONSE]\n",
    }
    closing = closings.get(last) or (f"</{last[1:]}" if re.fullmatch("<[^/]*think.*>", last) else "")
    return (
        (shown._replace(reasoning="Let me see."), f"Let me see.{closing}{text}") if closing else (shown, text)
    )
