"""Turns an `InferenceRequest` into engine requests for one model: renders, tokenises and writes the grammar.

Every check that needs no worker is made here.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.serving.model_registry import ResolvedModel
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.formats import OutputFormat
from tercet_gateway.text.grammar.reply import write_grammar
from tercet_gateway.text.grammar.schemas import CompiledSchema, compile_schema
from tercet_gateway.text.model import ChatPrompt, ModelText, count_characters
from tercet_gateway.text.output.echo import PromptEcho
from tercet_gateway.text.output.processor import OutputProcessor, PromptOnlyProcessor
from tercet_gateway.text.prompt.instructions import schema_instructions, with_instructions
from tercet_gateway.text.threads import run_in_thread
from tercet_gateway.types.errors import ContextLengthError, invalid, quoted, unsupported
from tercet_gateway.types.request import EngineRequest, Grammar

MAX_GRAMMAR_CHARACTERS = 2 << 20
MAX_PROMPT_LOGPROBS = 1 << 18
"""In one prompt, alternatives included. vLLM writes them in one go, and answers no health check meanwhile."""
MAX_ECHOED_LOGPROBS = 1 << 20
"""In all of a reply's choices."""
_INLINE_CHARACTERS = 2000
"""Longer prompts are tokenised in a thread, so that other streams are not held up."""
_MESSAGE_CHARACTERS = 100
"""Rendering one message takes as long as tokenising this many characters."""


class PreprocessedRequest(NamedTuple):
    """An engine request for each prompt, and a factory for the processors that decode their output."""

    engine_requests: Sequence[EngineRequest]
    new_processor: Callable[[], OutputProcessor]
    warnings: Sequence[str] = ()
    echoes: Sequence[PromptEcho] = ()
    """Each request's prompt, if the client asked for `echo`."""


async def preprocess(request: InferenceRequest, model: ResolvedModel) -> PreprocessedRequest:
    model.text.check_token_ids(list(request.sampling.logit_bias), "logit_bias")
    if request.tools or request.schema or _cost(request) > _INLINE_CHARACTERS:
        return await run_in_thread(partial(_preprocess, request, model))
    return _preprocess(request, model)


async def count_tokens(request: InferenceRequest, model: ResolvedModel) -> int:
    """The length of a chat's prompt, however far it exceeds the context."""
    count, rest = model.text.count_chat, (model.flex_context, request.tools, request.template_options)
    padding = sum(it.tokens - 1 for it in request.images)
    return padding + await run_in_thread(lambda: count(_prompt_messages(request), *rest))


def _prompt_messages(request: InferenceRequest) -> Sequence[ChatMessage]:
    if not request.schema:
        return request.messages
    instructions = schema_instructions(request.schema.body, request.schema_description)
    return with_instructions(request.messages, instructions)


def _cost(request: InferenceRequest) -> int:
    size = _MESSAGE_CHARACTERS * len(request.messages) + sum(map(len, request.prompts))
    given = [request.messages, request.template_options.variables]
    return size if size > _INLINE_CHARACTERS else size + count_characters(given)


def _preprocess(request: InferenceRequest, model: ResolvedModel) -> PreprocessedRequest:
    text, context, warnings = model.text, model.flex_context, list(request.warnings)
    output_format = grammar = None
    stop_tokens = text.chat_stop_tokens if request.messages else text.stop_tokens
    schema = request.schema and compile_schema(request.schema)  # First, since the prompt shows it.
    if request.messages:
        chat = _chat_prompt(request, model)
        output_format = text.format.output_format(
            request.tools,
            request.tool_choice,
            has_schema=bool(request.schema),
            start=chat.start,
            continues=request.template_options.continues,
        )
        prompts = iter([chat.tokens])
        if text.renderer and (unused := text.renderer.unused_variables(request.template_options)):
            warnings.append(f"the model's chat template does not use {', '.join(map(quoted, unused))}")
    else:
        prompts = (text.encode_prompt(prompt, context) for prompt in request.prompts)
    limited = [(prompt, _output_limit(request, len(prompt), model)) for prompt in prompts]
    if output_format and (request.tools or request.schema):
        grammar, output_format, schema_warnings = _grammar(request, text, output_format, schema)
        warnings += schema_warnings
    engine_requests = [
        EngineRequest(
            model=model.name,
            model_revision=model.model_revision,
            tenant=request.tenant,
            prompt=prompt,
            sampling=text.with_defaults(request.sampling),
            max_tokens=limit,
            stop_tokens=frozenset() if request.ignore_eos else stop_tokens,
            tpot_seconds=request.tpot_seconds,
            flex=request.flex,
            grammar=grammar,
            images=[it.image for it in request.images],
            prompt_logprobs=request.scores_prompts,
            trace=request.trace,
        )
        for prompt, limit in limited
    ]
    processor = PromptOnlyProcessor if request.max_tokens == 0 else OutputProcessor
    echoes = _echoes(request, text, engine_requests) if request.echo else ()
    new_processor = partial(processor, text.tokenizer, request.stops, output_format, scores_end=request.echo)
    return PreprocessedRequest(engine_requests, new_processor, warnings, echoes)


def _echoes(request: InferenceRequest, text: ModelText, encoded: Sequence[EngineRequest]) -> list[PromptEcho]:
    if (alternatives := request.sampling.top_logprobs) is not None:
        counts = [len(it.prompt) * (1 + alternatives) for it in encoded]
        for what, count, most in (
            ("a prompt's tokens", max(counts), MAX_PROMPT_LOGPROBS),
            ("the tokens of all prompts, times n,", sum(counts) * request.n, MAX_ECHOED_LOGPROBS),
        ):
            if count > most:
                message = f"with echo, {what} times logprobs + 1 must be at most {most:,}, not {count:,}"
                raise invalid(message, "logprobs")
    echo = partial(PromptEcho.of, text.tokenizer, with_offsets=request.scores_prompts)
    return [echo(prompt, it.prompt) for prompt, it in zip(request.prompts, encoded, strict=True)]


def _chat_prompt(request: InferenceRequest, model: ResolvedModel) -> ChatPrompt:
    """After tool calls, the results are appended to the previous turn's tokens, so that its KV is reused."""
    text, previous, context = model.text, request.previous_turn, model.flex_context
    if previous and previous.model_revision == model.model_revision:
        turn = request.messages[previous.messages - 1 :]
        if added := text.encode_after_calls(turn, context, request.tools, request.template_options):
            return added._replace(tokens=[*previous.tokens, *added.tokens])
    if request.images and not text.image_placeholder:  # A rollout has replaced the model meanwhile.
        raise invalid("this model reads only text", "model")
    prompt = text.encode_chat(_prompt_messages(request), context, request.tools, request.template_options)
    if request.images and text.image_placeholder:
        return prompt._replace(tokens=text.image_placeholder.pad(prompt.tokens, request.images))
    return prompt


def _grammar(
    request: InferenceRequest, text: ModelText, output_format: OutputFormat, schema: CompiledSchema | None
) -> tuple[Grammar, OutputFormat, list[str]]:
    """The format that it returns has the tools, whose schemas the parser needs too."""
    if request.ignore_eos:
        raise unsupported("ignore_eos cannot be used with tools or a schema", "ignore_eos")
    if not text.chat_stop_tokens:
        raise unsupported("this model has no end token, which tools and schemas need", "model")
    choice = request.tool_choice
    allowed = (it for it in request.tools if choice.allows(it.name))
    tools = {
        it.name: compile_schema(it.parameters, arguments=True, syntax=text.argument_syntax) for it in allowed
    }
    output_format = replace(output_format, tools={name: it.types for name, it in tools.items()})
    warnings = [it.warning for it in (*tools.values(), schema) if it and it.warning]
    source = write_grammar(
        output_format,
        text.tokenizer,
        text.chat_stop_tokens,
        tools={name: it.text for name, it in tools.items()},
        max_calls=1 if choice.forced else choice.max_calls,
        answer=schema.text if schema else None,
    )
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        message = f"the grammar made from all schemas is over {MAX_GRAMMAR_CHARACTERS >> 20} MiB"
        raise invalid(message, "tools")
    return Grammar(source, text.grammar_tokenizer), output_format, warnings


def _output_limit(request: InferenceRequest, prompt_tokens: int, model: ResolvedModel) -> int | None:
    param = "messages" if request.messages else "prompt"
    if not prompt_tokens:
        raise invalid("the prompt is empty", param)
    context = model.flex_context if request.flex else model.context
    room = context - prompt_tokens
    needed = 0 if request.echo and request.max_tokens == 0 else request.min_output_tokens
    if room < needed:
        fits_as_flex = prompt_tokens + needed <= model.flex_context
        advice = '; it would fit with service_tier "flex"' if fits_as_flex else ""
        if request.flex and model.lacks_overflow and prompt_tokens + needed <= model.text.max_context:
            advice = "; its workers have no KV overflow, which needs the fused back end and a lower tier"
        raise ContextLengthError(context, prompt_tokens, f"the output needs at least {needed}{advice}", param)
    if request.max_tokens is None:
        return None
    return min(max(request.max_tokens, 1), room)  # Workers write a token, if there is room for one.
