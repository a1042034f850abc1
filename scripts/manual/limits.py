"""The largest inputs, from the constants that enforce them."""

from typing import Any

from crd_schemas import crds
from manual.markdown import table
from tercet.common.traces import reader
from tercet.common.traces import rows as trace_rows
from tercet_core.resources import documents
from tercet_core.settings import process
from tercet_gateway.http import embeddings
from tercet_gateway.http.common import body, parameters, tools
from tercet_gateway.http.completions import tokenize
from tercet_gateway.http.completions.request import MAX_CHOICES
from tercet_gateway.http.responses import active_tools, tool_definitions
from tercet_gateway.http.responses.request import MAX_METADATA_PAIRS
from tercet_gateway.serving import preprocessing
from tercet_gateway.serving.embedding import MAX_EMBEDDING_TOKENS
from tercet_gateway.text import images
from tercet_gateway.text.grammar import schema_rules, schemas
from tercet_gateway.text.tools import MAX_PARALLEL_CALLS
from tercet_operator.render import gateway, pods
from tercet_proto import frames, transport
from tercet_tools import dispatcher
from tercet_tools.providers import results
from tercet_tools.providers.mcp import connection, tool_list, transports

Limit = tuple[str, int | str, str]
"""What is limited, the most, and what happens past it."""


def tables() -> dict[str, str]:
    groups: dict[str, list[Limit]] = {
        "A request": _request(),
        "A tool call": _tool_call(),
        "An MCP server": _mcp_server(),
        "A manifest": _manifest(),
        "A trace": [
            ("Requests", reader.MAX_REQUESTS, "Refused"),
            ("Characters in a line", trace_rows.MAX_LINE_CHARACTERS, "Refused"),
        ],
        "Between pods": [
            ("A gRPC message", _size(transport.MAX_MESSAGE_BYTES), "The request fails"),
            ("A KV frame", _size(frames.MAX_FRAME_BYTES), "The handoff fails"),
        ],
    }
    rows = [
        ("" if number else group, what, most if isinstance(most, str) else f"{most:,}", past)
        for group, limits in groups.items()
        for number, (what, most, past) in enumerate(limits)
    ]
    return {"limits": table(("Of", "What", "At most", "Past it"), rows)}


def _request() -> list[Limit]:
    return [
        ("Body, as sent and after gzip or deflate is undone", _size(body.MAX_BODY_BYTES), "413"),
        ("The signs `[` and `{` in the body, its strings included", body.MAX_BRACKETS, "413"),
        ("Colons, likewise", body.MAX_COLONS, "413"),
        ("Commas, likewise", body.MAX_COMMAS, "413"),
        ("Levels of JSON", body.MAX_DEPTH, "400"),
        ("Prompt", "One token less than the model's context", "400"),
        ("Tokens at `/tokenize` and `/detokenize`", f"{tokenize.MAX_TOKENS:,}, or a longer context", "400"),
        ("Messages, or input items", parameters.MAX_MESSAGES, "400"),
        ("Choices: `n` times prompts", MAX_CHOICES, "400"),
        ("Images, in all turns", images.MAX_IMAGES, "400"),
        ("One image's file", _size(images.MAX_IMAGE_BYTES), "400, or a note in an earlier turn or a result"),
        ("Pixels in one image", images.MAX_IMAGE_PIXELS, "Likewise"),
        ("Pixels in all images, times `n`", images.MAX_TOTAL_PIXELS, "400"),
        ("All images as base64, times `n`", _size(images.MAX_TOTAL_BYTES), "400"),
        ("Inputs to embed", embeddings.MAX_INPUTS, "400"),
        ("Tokens in all of them", MAX_EMBEDDING_TOKENS, "400"),
        ("Stop strings", parameters.MAX_STOPS, "400"),
        ("Characters in a stop string", parameters.MAX_STOP_CHARACTERS, "400"),
        ("`logit_bias` entries", parameters.MAX_BIASES, "400"),
        ("`top_logprobs`", parameters.MAX_TOP_LOGPROBS, "400"),
        ("With `echo`, a prompt's tokens times `logprobs` + 1", preprocessing.MAX_PROMPT_LOGPROBS, "400"),
        ("The same, over all choices", preprocessing.MAX_ECHOED_LOGPROBS, "400"),
        ("`chat_template_kwargs` entries", parameters.MAX_TEMPLATE_VARIABLES, "400"),
        ("`metadata` pairs, on Responses", MAX_METADATA_PAIRS, "400"),
        ("Tools", tools.MAX_TOOLS, "400"),
        ("Definitions, additions and removals of tools", active_tools.MAX_TOOL_CHANGES, "400"),
        ("Characters in a tool's name", tools.MAX_NAME_CHARACTERS, "It is left out; 400 if no tool remains"),
        ("One schema", _size(schemas.MAX_SCHEMA_CHARACTERS), "400"),
        ("The grammar made from all schemas", _size(preprocessing.MAX_GRAMMAR_CHARACTERS), "400"),
        ("Levels of JSON in a schema", schemas.MAX_SCHEMA_DEPTH, "400"),
        (
            "Subschemas within each other, through `$ref`",
            schema_rules.MAX_NESTED,
            "Any value fits there; 400 if strict",
        ),
        (
            "`minItems` or `minProperties`",
            schema_rules.MAX_ITEMS,
            "A tool takes any object; 400 if strict or an answer's",
        ),
        ("Characters in all Lark grammars", tool_definitions.MAX_LARK_CHARACTERS, "400"),
    ]


def _tool_call() -> list[Limit]:
    return [
        ("Calls in one turn", MAX_PARALLEL_CALLS, "The turn ends"),
        ("Arguments, or a body at `/mcp`", _size(transport.MAX_ARGUMENT_BYTES), "It does not run"),
        ("A result's text for a model", _size(results.MAX_TEXT_BYTES), "Its middle is left out"),
        ("A result at `/mcp`", _size(results.MAX_RESULT_BYTES), "It becomes that text"),
        ("One tenant's queued calls for a server, on one worker", dispatcher.MAX_QUEUED, "It does not run"),
    ]


def _mcp_server() -> list[Limit]:
    down = "The server is down"
    tenants = f"{process.DEFAULT_MAX_PROCESSES} for a `command`, {process.DEFAULT_MAX_SESSIONS} for a `url`"
    return [
        ("One message from a `url`", _size(transports.MAX_MESSAGE_BYTES), "The call fails"),
        ("Its list of tools", f"{_size(tool_list.MAX_LIST_BYTES)}, in {tool_list.MAX_PAGES} pages", down),
        ("Time to connect to a `url`", f"{connection.ANSWER_SECONDS:g} s", down),
        ("Time to start a `command`", f"{connection.COMMAND_START_SECONDS:g} s", down),
        ("Tenants on one worker, unless `maxTenants` is set", tenants, "A new tenant is refused"),
    ]


def _manifest() -> list[Limit]:
    lists = ("models", "tools.mcpServers", "gateway.tenants")
    return [
        ("Size, also with its YAML aliases expanded", _size(documents.MAX_BYTES), "Refused"),
        ("Levels", documents.MAX_DEPTH, "Refused"),
        *((f"Items in `{path}`", _field(path)["maxItems"], "Refused") for path in lists),
        ("A worker's settings, as JSON", f"{pods.MAX_VARIABLE_BYTES:,} bytes", "Refused"),
        ("The gateway's, with the chat templates", _size(gateway.MAX_CONFIG_MAP_BYTES), "Refused"),
    ]


def _field(path: str) -> dict[str, Any]:
    (pool,) = (crd for crd in crds() if crd["spec"]["names"]["kind"] == "InferencePool")
    schema: dict[str, Any] = pool["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    for name in ("spec", *path.split(".")):
        schema = schema["properties"][name]
    return schema


def _size(size: int) -> str:
    return f"{size / 2**20:g} MiB"
