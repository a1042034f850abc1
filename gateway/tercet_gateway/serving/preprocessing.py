"""From a question to the requests for one model: their tokens, their grammar, and the way back to text.

What can be refused without a worker is refused here.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from tercet_gateway.serving.inference_request import InferenceRequest
from tercet_gateway.serving.model_registry import ResolvedModel
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.formats import OutputFormat
from tercet_gateway.text.grammar.reply import write_grammar
from tercet_gateway.text.grammar.schemas import CompiledSchema, compile_schema
from tercet_gateway.text.model import ChatPrompt, ModelText, count_characters
from tercet_gateway.text.output.processor import OutputProcessor, PromptOnlyProcessor
from tercet_gateway.text.prompt.instructions import schema_instructions, with_instructions
from tercet_gateway.text.threads import run_in_thread
from tercet_gateway.types.errors import ContextLengthError, invalid, quoted, unsupported
from tercet_gateway.types.request import EngineRequest, Grammar

MAX_GRAMMAR_CHARACTERS = 2 << 20
_INLINE_CHARACTERS = 2000
"""Longer prompts are tokenised in a thread, so that streams flow on."""
_MESSAGE_CHARACTERS = 100
"""What rendering one message costs, in the same measure."""


class PreprocessedRequest(NamedTuple):
    requests: Sequence[EngineRequest]
    new_output: Callable[[], OutputProcessor]
    warnings: Sequence[str] = ()
    echoes: Sequence[str] = ()
    """The text of each request's prompt, if the question wants it back."""


Preprocessor = Callable[[ResolvedModel], Awaitable[PreprocessedRequest]]
"""`tokenise` with all but the model given, so that a question can begin again on another."""


async def preprocess(
    question: InferenceRequest, tenant: str, tpot: float | None, model: ResolvedModel
) -> PreprocessedRequest:
    model.text.check_token_ids(list(question.sampling.logit_bias), "logit_bias")
    if question.tools or question.schema or _size(question) > _INLINE_CHARACTERS:
        return await run_in_thread(partial(_preprocess, question, tenant, tpot, model))
    return _preprocess(question, tenant, tpot, model)


async def count_tokens(question: InferenceRequest, model: ResolvedModel) -> int:
    """Of a chat's prompt, however far it exceeds the context."""
    count, rest = model.text.count_chat, (model.flex_context, question.tools, question.template_options)
    return await run_in_thread(lambda: count(_shown_messages(question), *rest))


def _shown_messages(question: InferenceRequest) -> Sequence[ChatMessage]:
    if not question.schema:
        return question.messages
    instructions = schema_instructions(question.schema.body, question.schema_description)
    return with_instructions(question.messages, instructions)


def _size(question: InferenceRequest) -> int:
    size = _MESSAGE_CHARACTERS * len(question.messages) + sum(map(len, question.prompts))
    given = [question.messages, question.template_options.variables]
    return size if size > _INLINE_CHARACTERS else size + count_characters(given)


def _preprocess(
    question: InferenceRequest, tenant: str, tpot: float | None, model: ResolvedModel
) -> PreprocessedRequest:
    text, context, warnings = model.text, model.flex_context, list[str]()
    layout = grammar = None
    answer = question.schema and compile_schema(question.schema)  # First, since the prompt shows it.
    if question.messages:
        chat = _chat_prompt(question, model)
        layout = text.format.output_format(
            question.tools,
            question.tool_choice,
            has_schema=bool(question.schema),
            in_reasoning=chat.in_reasoning,
            continues=question.template_options.continues,
        )
        prompts = iter([chat.tokens])
        if text.renderer and (unread := text.renderer.unused_variables(question.template_options.variables)):
            warnings.append(f"the model's chat template does not use {', '.join(map(quoted, unread))}")
    else:
        prompts = (text.encode_prompt(prompt, context) for prompt in question.prompts)
    limited = [(prompt, _output_limit(question, len(prompt), model)) for prompt in prompts]
    if layout and (question.tools or question.schema):
        grammar = _grammar(question, text, layout, answer, warnings)
    requests = [
        EngineRequest(
            model=model.name,
            model_revision=model.model_revision,
            tenant=tenant,
            prompt=prompt,
            sampling=text.with_defaults(question.sampling),
            max_tokens=limit,
            stop_tokens=frozenset() if question.ignore_eos else text.stop_tokens,
            tpot_seconds=tpot,
            flex=question.flex,
            grammar=grammar,
            trace=question.trace,
        )
        for prompt, limit in limited
    ]
    output = PromptOnlyProcessor if question.max_tokens == 0 else OutputProcessor
    echoed = question.prompts if question.echo else ()
    echoes = [it if isinstance(it, str) else text.tokenizer.decode(it) for it in echoed]
    return PreprocessedRequest(
        requests, partial(output, text.tokenizer, question.stops, layout), warnings, echoes
    )


def _chat_prompt(question: InferenceRequest, model: ResolvedModel) -> ChatPrompt:
    """After a tool call, the model's own tokens stay as they were, and the results' are added."""
    text, earlier, context = model.text, question.previous_turn, model.flex_context
    if earlier and earlier.model_revision == model.model_revision:
        turn = question.messages[earlier.messages - 1 :]
        if added := text.encode_after_calls(turn, context, question.tools, question.template_options):
            return added._replace(tokens=[*earlier.tokens, *added.tokens])
    return text.encode_chat(_shown_messages(question), context, question.tools, question.template_options)


def _grammar(
    question: InferenceRequest,
    text: ModelText,
    layout: OutputFormat,
    answer: CompiledSchema | None,
    warnings: list[str],
) -> Grammar:
    if question.ignore_eos:
        raise unsupported("ignore_eos cannot be used with tools or a schema", "ignore_eos")
    if not text.stop_tokens:
        raise unsupported("this model has no end token, which tools and schemas need", "model")
    choice = question.tool_choice
    tools = {
        it.name: compile_schema(it.parameters, arguments=True)
        for it in question.tools
        if choice.allows(it.name)
    }
    warnings += [it.warning for it in (*tools.values(), answer) if it and it.warning]
    source = write_grammar(
        layout,
        text.tokenizer,
        text.stop_tokens,
        tools={name: schema.text for name, schema in tools.items()},
        max_calls=1 if choice.forced else choice.max_calls,
        answer=answer.text if answer else None,
    )
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise invalid(
            f"the grammar made from all schemas is over {MAX_GRAMMAR_CHARACTERS >> 20} MiB", "tools"
        )
    return Grammar(source, text.grammar_tokenizer)


def _output_limit(question: InferenceRequest, prompt_tokens: int, model: ResolvedModel) -> int | None:
    param = "messages" if question.messages else "prompt"
    if not prompt_tokens:
        raise invalid("the prompt is empty", param)
    context = model.flex_context if question.flex else model.context
    room, needed = context - prompt_tokens, question.min_output_tokens
    if room < needed:
        advice = (
            '; it would fit with service_tier "flex"' if prompt_tokens + needed <= model.flex_context else ""
        )
        raise ContextLengthError(context, prompt_tokens, f"the output needs at least {needed}{advice}", param)
    if question.max_tokens is None:
        return None
    return min(max(question.max_tokens, 1), room)  # Workers write at least one.
