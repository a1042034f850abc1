"""A generation request, independent of the HTTP API that it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tercet_core.runtime.metrics.gateway import Operation
from tercet_core.runtime.tracing import RequestTrace
from tercet_gateway.text.conversation import ChatMessage
from tercet_gateway.text.model import Prompt
from tercet_gateway.text.prompt.template import DEFAULT_OPTIONS, TemplateOptions
from tercet_gateway.text.tools import JsonSchema, ToolChoice, ToolDefinition
from tercet_gateway.types.errors import unsupported
from tercet_gateway.types.images import PromptImage
from tercet_gateway.types.request import ModelRevision, SamplingParams


class PreviousTurn(NamedTuple):
    """The previous turn of an agent loop, in which the model called tools."""

    model_revision: ModelRevision
    tokens: Sequence[int]
    """Its prompt and its output, up to the token that ended it."""
    messages: int
    """How many of the request's messages those tokens cover."""


@dataclass(frozen=True, slots=True)
class InferenceRequest:
    """What a client asks of a model, before tokenising. It has either `messages` or `prompts`."""

    model: str
    sampling: SamplingParams
    messages: Sequence[ChatMessage] = ()
    """As `normalise` returns them."""
    prompts: Sequence[Prompt] = ()
    n: int = 1
    echo: bool = False
    """Each choice's text begins with its prompt's, and so do its log probabilities."""
    max_tokens: int | None = None
    """It is lowered to what the context has left. With 0, the prompt is only prefilled and cached."""
    stops: Sequence[str] = ()
    ignore_eos: bool = False
    flex: bool = False
    tools: Sequence[ToolDefinition] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    schema: JsonSchema | None = None
    """The JSON schema that the output must match."""
    schema_description: str = ""
    """What the client says that the schema is for."""
    template_options: TemplateOptions = DEFAULT_OPTIONS
    previous_turn: PreviousTurn | None = None
    min_output_tokens: int = 1
    """The prompt is too long if it leaves room for fewer tokens."""
    # The gateway sets the rest.
    images: Sequence[PromptImage] = ()
    """One for each `IMAGE_MARK` in the messages."""
    warnings: Sequence[str] = ()
    """About the attachments that were left out."""
    tenant: str = ""
    tpot_seconds: float | None = None
    trace: RequestTrace = RequestTrace()  # noqa: RUF009

    @property
    def operation(self) -> Operation:
        return "chat" if self.messages else "text_completion"

    @property
    def scores_prompts(self) -> bool:
        return self.echo and self.sampling.top_logprobs is not None

    def continuing(self, param: str) -> "InferenceRequest":
        """Continue the assistant's last message. `param` is the field that asks for that."""
        *before, last = self.messages
        if last.role != "assistant":
            message = "only a last message of the assistant's, without tool calls, can be continued"
            raise unsupported(f"{param}: {message}", param)
        if before and not (any(last.parts) or last.reasoning):
            return replace(self, messages=before)
        if self.schema or self.tool_choice.required:
            message = "the assistant's message cannot be continued with a schema or a required tool call"
            raise unsupported(f"{param}: {message}", param)
        return replace(self, template_options=self.template_options._replace(continues=True))
