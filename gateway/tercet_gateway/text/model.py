"""Loads what the gateway needs of a model's files, which is never its weights, and encodes prompts."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from tercet_core.errors import UnsupportedModelError
from tercet_core.models.config import ModelConfig, read_optional_json
from tercet_core.models.grammar import GrammarTokenizer
from tercet_core.models.task import checkpoint_task
from tercet_core.models.tokenizer import end_tokens, named_tokens, require_vocabulary
from tercet_gateway.text.conversation import ChatMessage, Messages, ToolCall
from tercet_gateway.text.formats import ModelFormat, ReplyStart
from tercet_gateway.text.grammar.notation import JSON, Syntax
from tercet_gateway.text.learning.model_format import learn_format
from tercet_gateway.text.learning.style import with_its_style
from tercet_gateway.text.learning.turns import Vocabulary
from tercet_gateway.text.prompt.image_placeholder import ImagePlaceholder
from tercet_gateway.text.prompt.renderer import ChatRenderer, TemplateTools
from tercet_gateway.text.prompt.template import DEFAULT_OPTIONS, ChatTemplate, TemplateOptions
from tercet_gateway.text.tokenizer import ModelTokenizer
from tercet_gateway.text.tools import ToolDefinition
from tercet_gateway.types.errors import RequestError, invalid, too_long
from tercet_gateway.types.request import SamplingParams

Prompt = str | Sequence[int]
_Tools = Sequence[ToolDefinition]


class ChatPrompt(NamedTuple):
    """A conversation, rendered and encoded."""

    tokens: Sequence[int]
    start: ReplyStart


class ModelText:
    """One model's tokenizer, chat template, output format, stop tokens and sampling defaults."""

    def __init__(self, folder: Path, owner: str, chat_template: str | None = None) -> None:
        """`owner` names the model in errors. `chat_template` replaces the model's own."""
        self.config = config = ModelConfig.read(folder, f"the config.json of {owner}")
        settings = read_optional_json(folder / "tokenizer_config.json")
        special = named_tokens(folder)
        sources = [chat_template] if chat_template else _own_templates(folder, settings)
        templates = [with_its_style(ChatTemplate(it, special, owner)) for it in sources]
        self.vocabulary_size = size = config.vocabulary_size
        self.tokenizer = tokenizer = ModelTokenizer(require_vocabulary(folder, owner), size)
        self.special_tokens, self.chat_template = special, next(iter(sources), None)
        self.grammar_tokenizer = cache(partial(GrammarTokenizer, folder, size))

        generation = read_optional_json(folder / "generation_config.json")
        ends = [tokenizer.token_id(special.get("eos_token", "")), *end_tokens(folder)]
        ends += tokenizer.special.intersection(config.eos_tokens)
        self.stop_tokens = frozenset(token for token in ends if isinstance(token, int) and 0 <= token < size)
        self.task = checkpoint_task(folder)
        encoder = read_optional_json(folder / "sentence_bert_config.json")
        self.lower_cases = bool(encoder.get("do_lower_case"))
        """Whether an input is put into lower case before it is embedded."""
        encoder_config = ModelConfig(encoder, f"the sentence_bert_config.json of {owner}")
        self.max_context = encoder_config.count("max_seq_length", config.default_context())
        self.sampling_defaults = _sampling_defaults(generation, owner)

        self.format = ModelFormat(calls_problem="the model has no chat template")
        self.renderer: ChatRenderer | None = None
        if templates:
            vocabulary = Vocabulary(*map(self._texts, (self.stop_tokens, tokenizer.special, tokenizer.added)))
            self.format = learn_format(templates[0], templates[-1], vocabulary)
            self.renderer = ChatRenderer(templates[0], templates[-1], self.format)
            tokenizer.reserve(self.renderer.is_control)
        self.image_placeholder = ImagePlaceholder.learn(self.renderer, tokenizer) if self.renderer else None
        calls = self.format.tool_calls
        self.argument_syntax = (
            Syntax.of(calls, tokenizer.split_at_markers, tokenizer.piece) if calls else JSON
        )
        turn_ends = map(tokenizer.token_id, self.format.ends)
        self.chat_stop_tokens = self.stop_tokens.union(it for it in turn_ends if it is not None)

    def with_defaults(self, sampling: SamplingParams) -> SamplingParams:
        """Fills in the model's defaults for the fields that the client did not set."""
        defaults = {name: it for name, it in self.sampling_defaults.items() if name not in sampling.chosen}
        return replace(sampling, **defaults)

    def encode_chat(
        self, messages: Messages, context: int, tools: _Tools = (), options: TemplateOptions = DEFAULT_OPTIONS
    ) -> ChatPrompt:
        text = self._require_renderer().render(*self._inputs(messages, tools, options, context))
        prompt = self._encode(text, context, messages)
        if options.continues and messages[-1].text.strip():
            return prompt._replace(start=self.format.continued_start(messages[-1]))
        return prompt

    def count_chat(self, messages: Messages, context: int, tools: _Tools, options: TemplateOptions) -> int:
        """The prompt's token count. Far past the context it is counted in slices, and may be a bit high."""
        text = self._require_renderer().render(*self._inputs(messages, tools, options, sys.maxsize))
        if self.tokenizer.surely_exceeds(text, context):
            return self.tokenizer.count_in_slices(text)
        return len(self.tokenizer.encode_chat(text))

    def encode_after_calls(
        self, turn: Messages, context: int, tools: _Tools, options: TemplateOptions
    ) -> ChatPrompt | None:
        """The tokens that follow the model's own for `turn[0]`, from its end token on, or None if unknown."""
        ends = self._texts(self.chat_stop_tokens)
        text = self._require_renderer().render_after_calls(*self._inputs(turn, tools, options, context), ends)
        return None if text is None else self._encode(text, context, turn)

    def encode_prompt(self, prompt: Prompt, context: int) -> Sequence[int]:
        if isinstance(prompt, str):
            if self.tokenizer.surely_exceeds(prompt, context):
                raise _overlong(len(prompt), context, "prompt")
            return self.tokenizer.encode_prompt(prompt)
        if len(prompt) <= context:  # A longer one is refused for its length, without this scan.
            self.check_token_ids(prompt, "prompt")
        return prompt

    def check_token_ids(self, tokens: Sequence[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocabulary_size:
                raise invalid(f"{param}: token ids must be from 0 to {self.vocabulary_size - 1}", param)

    def _texts(self, tokens: Iterable[int]) -> set[str]:
        return {self.tokenizer.piece(token).decode(errors="ignore") for token in tokens} - {""}

    def _require_renderer(self) -> ChatRenderer:
        if self.renderer is None:
            message = "this model has no chat template; use /v1/completions, or set chatTemplate"
            raise invalid(message, "model")
        return self.renderer

    def _inputs(
        self, messages: Messages, tools: _Tools, options: TemplateOptions, context: int
    ) -> tuple[list[ChatMessage], TemplateTools, TemplateOptions]:
        """The template's arguments, marked so that none of the client's text can become a control token."""
        described, variables = [tool.for_template() for tool in tools], dict(options.variables)
        size = count_characters([messages, described, variables])
        if size > context * self.tokenizer.longest_token:
            raise _overlong(size, context, "messages")
        options = options._replace(variables=self._protected(variables, untrusted=True))
        described = self._protected(described, untrusted=True)
        return list(map(self._protected_message, messages)), described, options

    def _protected_message(self, message: ChatMessage) -> ChatMessage:
        protected = partial(self._protected, untrusted=message.role == "tool")
        text, placeholder = protected(message.text), self.image_placeholder
        return ChatMessage(
            message.role,
            (placeholder.place(message.role, text) if placeholder else text,),
            protected(message.reasoning),
            tuple(ToolCall(*map(protected, call)) for call in message.tool_calls),
            protected(message.call_id),
            protected(message.name),
        )

    def _encode(self, text: str, context: int, messages: Messages) -> ChatPrompt:
        if self.tokenizer.surely_exceeds(text, context):
            raise _overlong(len(text), context, "messages")
        return ChatPrompt(self.tokenizer.encode_chat(text), self.format.reply_start(text, messages))

    def _protected(self, value: Any, untrusted: bool) -> Any:
        if isinstance(value, str):
            text = self.tokenizer.protect(value, untrusted=untrusted)
            return self.image_placeholder.protect(text) if self.image_placeholder else text
        if isinstance(value, dict):
            return {
                self._protected(key, untrusted): self._protected(it, untrusted) for key, it in value.items()
            }
        return [self._protected(item, untrusted) for item in value] if isinstance(value, list) else value


def _overlong(size: int, context: int, param: str) -> RequestError:
    message = f"this model's maximum context length is {context} tokens"
    return too_long(f"{message}, but the prompt has {size} characters", param)


def count_characters(value: Any) -> int:
    """The size of messages, whatever fields hold their text."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, ChatMessage):
        return count_characters([value.parts, value.reasoning, value.tool_calls, value.call_id, value.name])
    if isinstance(value, dict):
        return sum(len(key) + count_characters(item) for key, item in value.items())
    return sum(map(count_characters, value)) if isinstance(value, list | tuple) else 1


class _GenerationConfig(BaseModel):
    """The fields of `generation_config.json` that bear on sampling."""

    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)


def _sampling_defaults(config: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """Keyed by the fields of `SamplingParams`. `do_sample: false` means greedy, as in transformers."""
    try:
        defaults = _GenerationConfig.model_validate(config).model_dump(exclude_none=True)
    except ValidationError as error:
        first = error.errors()[0]
        message = f"{first['loc'][0]} in the generation_config.json of {owner} is wrong: {first['msg']}"
        raise UnsupportedModelError(message) from None
    if not defaults.pop("do_sample", True):
        defaults["temperature"] = 0.0
    if "top_k" in defaults:
        defaults["top_k"] = max(defaults["top_k"], 0)
    return defaults


def _own_templates(folder: Path, settings: Mapping[str, Any]) -> list[str]:
    """The model's default chat template, and then its template for tools if it has one."""
    source = settings.get("chat_template")
    source = source or read_optional_json(folder / "chat_template.json").get("chat_template")
    named = {"default": source}
    if isinstance(source, list):
        named = {str(item.get("name")): item.get("template") for item in source if isinstance(item, dict)}
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    for name, path in files.items():
        if (file := folder / path).is_file():
            try:
                named[name] = file.read_text("utf-8-sig")
            except (OSError, ValueError) as error:
                raise UnsupportedModelError(f"cannot read {file}: {error}") from None
    return [text for name in files if (text := named.get(name)) and isinstance(text, str)]
