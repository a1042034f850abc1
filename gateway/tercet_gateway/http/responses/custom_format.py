"""Offers a custom tool to the model as a function of one string, which must match the tool's grammar."""

from typing import Any, Literal

from tercet_gateway.http.common.body import Json, StrictModel
from tercet_gateway.text.grammar.lark_pattern import lark_to_regex
from tercet_gateway.text.tools import JsonSchema, ToolDefinition
from tercet_gateway.types.errors import invalid, unsupported

MAX_LARK_CHARACTERS = 1 << 16
"""For all the Lark grammars of a request, since they are translated on the event loop."""


def _one_string(**keywords: str) -> Json:
    return {"type": "object", "properties": {"input": {"type": "string", **keywords}}, "required": ["input"]}


class _GrammarTool(ToolDefinition):
    """A tool whose description has its grammar, so the model is not shown the pattern as well."""

    def for_template(self) -> dict[str, Any]:
        return ToolDefinition(self.name, self.description, JsonSchema(_one_string(), "")).for_template()


class CustomFormat(StrictModel):
    """The `format` of a custom tool."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @property
    def lark_characters(self) -> int:
        return len(self.definition or "") if self.syntax == "lark" else 0

    def tool(self, name: str, description: str, param: str) -> ToolDefinition:
        if self.type == "text" and self.definition is None:
            return ToolDefinition(name, description, JsonSchema(_one_string(), param, strict=True))
        if self.type == "text" or self.syntax is None or self.definition is None:
            raise invalid(f'{param} needs "type": "grammar", a syntax and a definition', param)
        try:
            pattern = lark_to_regex(self.definition) if self.syntax == "lark" else self.definition
        except ValueError as error:
            raise unsupported(f"{param} cannot be enforced: {error}", f"{param}.definition") from None
        schema = JsonSchema(_one_string(pattern=f"^(?:{pattern})$"), param, strict=True)
        description += f"\nThe input must fit this grammar:\n{self.definition}"
        return _GrammarTool(name, description, schema)
