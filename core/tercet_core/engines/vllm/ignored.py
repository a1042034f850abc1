"""The arguments of `vllm serve` that can have no effect behind a gateway, each with what to do instead.

The gateway sends vLLM token ids and sampling parameters, and takes only tokens and numbers from its replies.
"""

from tercet_core.engines.group import WorkerGroup
from tercet_core.engines.vllm.arguments import option_names
from tercet_core.errors import FieldError
from tercet_core.resources.pool import PoolSpec

_INSTEAD = {
    "remove it: the gateway learns the formats of calls and reasoning from models[0].chatTemplate, or else "
    "from the model's own template": (
        "--enable-auto-tool-choice",
        "--tool-call-parser",
        "--tool-parser-plugin",
        "--reasoning-parser-plugin",
        "--reasoning-config",
    ),
    "use models[0].chatTemplate, or chat_template_kwargs in a request": (
        "--anthropic-disabled-thinking-effort",
        "--chat-template-content-format",
        "--cohere-format",
        "--default-chat-template-kwargs",
        "--interleave-mm-strings",
        "--response-role",
        "--trust-request-chat-template",
    ),
    "use tool_choice and strict in a request": (
        "--exclude-tools-when-tool-choice-none",
        "--tool-strict-level",
    ),
    "use tools.builtin or tools.mcpServers": ("--tool-server",),
    "use models[0].adapters": ("--enable-lora", "--lora-modules", "--max-lora-rank", "--default-mm-loras"),
    "use models[0].task": ("--runner", "--convert"),
    "put the tokenizer in models[0].source": ("--tokenizer", "--tokenizer-revision"),
    "put defaults in the model's generation_config.json, and a limit in models[0].maxContext": (
        "--generation-config",
        "--override-generation-config",
    ),
    "use gateway.cors.origins": (
        "--allow-credentials",
        "--allowed-headers",
        "--allowed-methods",
        "--allowed-origins",
    ),
    "use mutualTls": ("--enable-ssl-refresh", "--ssl-ca-certs", "--ssl-cert-reqs", "--ssl-ciphers"),
    "have your ingress strip the prefix": ("--root-path",),
    "use stream_options.include_usage in a request": ("--enable-force-include-usage",),
    "remove it: the gateway always does this itself": (
        "--enable-per-request-metrics",
        "--enable-prompt-tokens-details",
        "--enable-request-id-headers",
        "--enable-tokenizer-info-endpoint",
        "--sse-keep-alive-interval",
    ),
    "remove it, and send images as data: URLs": ("--allowed-local-media-path", "--allowed-media-domains"),
    "remove it: the gateway has no such route or field": (
        "--cohere-is-reasoning-model",
        "--enable-flash-late-interaction",
        "--enable-mm-embeds",
        "--enable-offline-docs",
        "--enable-prompt-embeds",
        "--enable-return-routed-experts",
        "--enable-scale-out",
        "--enable-server-load-tracking",
        "--enable-trace-replay",
        "--fingerprint-mode",
        "--fingerprint-value",
        "--grpc-port",
        "--io-processor-plugin",
        "--per-request-spec-decode-metrics",
        "--return-sampling-mask",
        "--return-tokens-as-token-ids",
        "--tokens-only",
        "--trust-request-mm-kwargs",
    ),
}
IGNORED = {option: fix for fix, options in _INSTEAD.items() for option in options}


def refuse_ignored(pool: PoolSpec, group: WorkerGroup) -> None:
    for path, section in ((("spec", "vllm"), pool.vllm), ((*group.path, "vllm"), group.spec.vllm)):
        for index, name in option_names(section.args if section else ()):
            if option := ignored_option(name):
                message = f"{option} has no effect behind Tercet's gateway"
                raise FieldError((*path, "args", index), message, IGNORED[option])


def ignored_option(name: str) -> str | None:
    """The option that `name` spells: negated, or cut short. vLLM itself refuses a prefix of several."""
    name = name.replace("--no-", "--", 1)
    return min((option for option in IGNORED if option.startswith(name)), key=len, default=None)
